"""What diagnosis asks of probes."""

from collections.abc import Iterable

from parity_cli.diagnose.advice import ABOUT_VALUES, after_tensors
from parity_cli.diagnose.examiner import Examiner
from parity_cli.diagnose.probes.causes import error_at, probe_causes
from parity_cli.diagnose.values.fit import FAINT
from parity_cli.model.finding import Finding
from parity_cli.model.place import Place
from parity_cli.model.probes import (
    ACTIVATION,
    ACTIVATION_GRAD,
    GRAD_BEFORE_CLIP,
    ProbeEvidence,
    place_of,
)
from parity_cli.model.report import Cause, Divergence
from parity_cli.model.verdict import Verdict


class ProbeExaminer(Examiner):
    def causes(self, found: Finding) -> Iterable[Cause]:
        result = self.evidence.result_on(ProbeEvidence)
        return probe_causes(found, result, self.evidence) if result else ()

    def is_faint(self, found: Finding) -> bool:
        runs = self.evidence.probes
        return (
            found.code == "out_of_tolerance" and runs is not None and error_at(found, runs) < FAINT
        )

    def agreements(self, first: Place) -> Iterable[Place]:
        """Those of the last two steps. Before the first difference, all that was judged agrees."""
        result = self.evidence.result_on(ProbeEvidence)
        if result is None or self.evidence.probes is None:
            return
        baseline, candidate = self.evidence.probes
        judged = {(row.probe, row.name) for row in result.tensors if row.verdict is not None}
        judged -= {(f.probe, f.name) for f in result.findings if f.moment < first.moment}
        steps = sorted(s for s in baseline.steps & candidate.steps if s <= first.moment[0])[-2:]
        for key in baseline.probes:
            if key[0] in steps and key[1:] in judged and self.evidence.probes_line_up(key):
                yield place_of(key, baseline, candidate)

    def reading(self, first: Place) -> str | None:
        result = self.evidence.result_on(ProbeEvidence)
        if result is None or first.probe != GRAD_BEFORE_CLIP:
            return None
        at_step = [f for f in result.findings if f.step == first.step and f.verdict is Verdict.FAIL]
        all_listed = len(at_step) < len(result.findings) or len(at_step) == result.findings_total
        judged = all_listed and self.evidence.probed(first.step, ACTIVATION_GRAD)
        if judged and all(found.probe != ACTIVATION_GRAD for found in at_step):
            return "activation gradients agree, so check how weight gradients are made and reduced"
        return None

    def record_next(self, first: Divergence, code: str, *, explained: bool) -> str | None:
        if code not in ABOUT_VALUES:
            return None
        probed = self.evidence.probed(first.step, ACTIVATION)
        return after_tensors(first, self.evidence, explained=explained, has_activations=probed)
