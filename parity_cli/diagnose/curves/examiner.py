"""What diagnosis asks of curves."""

from collections.abc import Iterable

from parity_cli.diagnose.advice import ABOUT_VALUES, RECORDER, step_list
from parity_cli.diagnose.curves.causes import curve_causes
from parity_cli.diagnose.evidence import Evidence
from parity_cli.diagnose.examiner import Difference, Examiner
from parity_cli.diagnose.values.fit import FAINT_ON_A_CURVE
from parity_cli.model.finding import Finding
from parity_cli.model.place import Place, Stage
from parity_cli.model.probes import ACTIVATION
from parity_cli.model.report import Cause, Divergence
from parity_cli.model.run_curves import LR, STAGE_OF_ROLE, CurveEvidence, role_of


class CurveExaminer(Examiner):
    def opens_its_stage(self, found: Finding) -> bool:
        """The optimizer reads its rate before it changes anything."""
        return role_of(found.name or "") == LR

    def causes(self, found: Finding) -> Iterable[Cause]:
        return () if found.name is None else curve_causes(found.name, found.step, self.evidence)

    def is_faint(self, found: Finding) -> bool:
        result = self.evidence.result_on(CurveEvidence)
        for plot in result.curves if result and found.code == "out_of_tolerance" else ():
            if plot.name == found.name and found.step in plot.steps:
                at = plot.steps.index(found.step)
                return plot.gap[at] < FAINT_ON_A_CURVE * abs(plot.baseline[at])
        return False

    def is_witness(self, found: Finding, first: Difference, *, faint: bool, leads: bool) -> bool:
        # No difference in the model changes the batches or the schedule.
        if faint or found.stage in (Stage.DATA, Stage.OPTIMIZER):
            return True
        if first.finding.code == "missing_steps":
            return True  # a log that is numbered differently lacks steps at one end
        if first.examiner.has_whole_tensors:
            return False  # a norm cannot show a factor that the gradients themselves do not
        gradients = (first.finding.stage, found.stage) == (Stage.BACKWARD, Stage.REDUCTION)
        return gradients and found.step == first.finding.step

    def agreements(self, first: Place) -> Iterable[Place]:
        curves, result = self.evidence.curves, self.evidence.result_on(CurveEvidence)
        if curves is None or result is None:
            return
        for name in (plot.name for plot in result.curves if plot.name in curves.aligned):
            steps = curves.aligned[name].steps
            doubts = [f.step for f in result.findings if f.name == name and f.step is not None]
            steps = steps[steps <= min([first.moment[0], *(step - 1 for step in doubts)])]
            for step in steps[-2:].tolist():
                yield Place(step=step, stage=STAGE_OF_ROLE.get(name), name=name)

    def record_next(self, first: Divergence, code: str, *, explained: bool) -> str | None:
        if first.stage is Stage.DATA and not explained:
            batches = f"save the batches of step {first.step} in both runs"
            return f"{batches}, and run `parity compare-batches`"
        if code not in ABOUT_VALUES or first.stage in (Stage.DATA, Stage.OPTIMIZER):
            return None
        return _after_curve(first, self.evidence)


def _after_curve(first: Divergence, evidence: Evidence) -> str:
    if first.step is None:
        return f"record both runs with {RECORDER}, to find the first step and module that differ"
    traced = f"{RECORDER}(..., ops=[{first.step}])"
    if first.stage is Stage.LOSS and evidence.probed(first.step, ACTIVATION):
        return f"the activations that were compared agree, so trace the loss: {traced}"
    if evidence.probes and all(first.step in run.steps for run in evidence.probes):
        return f"the probes of this step show nothing earlier, so record every stage: {traced}"
    # A loss also shows what the update before it did, and that update left no other trace.
    last = first.last_agreed
    since = first.step if last is None or last.step is None else last.step
    return (
        f"record both runs with {RECORDER}(..., steps={step_list(since, first.step)}), "
        "to find the first stage and module that differ"
    )
