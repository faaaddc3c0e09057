"""What diagnosis asks of whole tensors."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from parity_cli.diagnose.advice import ABOUT_VALUES, after_tensors
from parity_cli.diagnose.evidence import SAVED, Evidence
from parity_cli.diagnose.examiner import Difference, Examiner
from parity_cli.diagnose.tensors.causes import saved_state_causes, tensor_causes
from parity_cli.diagnose.tensors.fetch_limit import with_fetch_limit
from parity_cli.diagnose.values.fit import FAINT
from parity_cli.model.finding import Finding
from parity_cli.model.place import Place
from parity_cli.model.report import Cause, Divergence
from parity_cli.model.verdict import Verdict


class TensorExaminer(Examiner):
    has_whole_tensors = True

    @cached_property
    def _limited(self) -> Evidence:
        return replace(self.evidence, tensors=with_fetch_limit(self.evidence.tensors))

    def causes(self, found: Finding) -> Iterable[Cause]:
        return tensor_causes(found, self._limited)

    def lasting_causes(self, first: Difference) -> Iterable[Cause]:
        asked = first.examiner is self and first.finding.stage in SAVED
        return () if asked else saved_state_causes(self._limited)

    def is_faint(self, found: Finding) -> bool:
        place = found.name, found.moment
        rows = (item.row for item in self.evidence.tensors if item.row.verdict is Verdict.FAIL)
        error = next((row.rel_l2 for row in rows if (row.name, row.moment) == place), None)
        return error is not None and error < FAINT

    def agreements(self, first: Place) -> Iterable[Place]:
        tensors = self.evidence.tensors
        return (item.pair.place for item in tensors if item.row.verdict is Verdict.PASS)

    def record_next(self, first: Divergence, code: str, *, explained: bool) -> str | None:
        if code not in ABOUT_VALUES:
            return None
        return after_tensors(first, self.evidence, explained=explained)
