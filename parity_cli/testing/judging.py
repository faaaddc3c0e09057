"""The terms and the report of a comparison in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from parity_cli.api.assembly import diagnosed
from parity_cli.checks.job import Job, Outcome, Side
from parity_cli.checks.tensors.engine import compare_sets
from parity_cli.checks.tensors.evidence import SetPair
from parity_cli.checks.tensors.limits import LimitOf
from parity_cli.model.errors import UsageError, suggest
from parity_cli.model.report import Report
from parity_cli.model.source import Location
from parity_cli.readers.stores.local import MemoryLocation
from parity_cli.terms.options import Options
from parity_cli.terms.terms import Terms, load_terms
from parity_cli.testing.sides import unreadable_set

OPTIONS = (
    "policy",
    "ignore",
    "rename",
    "map",
    "preset",
    "allow_cast",
    "equal_nan",
    "topology",
    "threads",
)


@dataclass(frozen=True)
class Judge:
    """No policy applies unless one is given: a test must not depend on its working directory."""

    options: Options
    terms: Terms

    @classmethod
    def of(cls, given: dict[str, Any], also_known: tuple[str, ...] = ()) -> "Judge":
        for key in given.keys() - set(OPTIONS):
            raise UsageError(f"There is no option {key!r}. {suggest(key, OPTIONS + also_known)}")
        given = given | {"policy": given.get("policy") or {}}
        options = Options(**given)
        return cls(options, load_terms(options))

    def compare(self, sets: SetPair, limit_of: LimitOf, files: Sequence[Location] = ()) -> Outcome:
        """BLOCKED where one of the `files` behind the sets changed meanwhile."""
        outcome = compare_sets([sets], self.terms, self.options, limit_of=limit_of)
        if failures := [failure for file in files for failure in file.failures()]:
            lost = unreadable_set(failures[0])
            return self.compare(SetPair(lost, replace(lost, problems=[])), limit_of)
        return outcome

    def report(self, outcome: Outcome, baseline: str = "", candidate: str = "") -> Report:
        """The labels are of files. A side in memory has none."""
        job = Job(
            baseline=Side(MemoryLocation("baseline", b"")),
            candidate=Side(MemoryLocation("candidate", b"")),
            options=self.options,
            terms=self.terms,
            alone=True,
        )
        return diagnosed(
            job, {outcome.result.name: outcome}, baseline=baseline, candidate=candidate
        )
