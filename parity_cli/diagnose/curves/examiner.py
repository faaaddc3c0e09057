"""What diagnosis asks of curves, and which stretch of one it examines."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from parity_cli.diagnose.advice import ABOUT_VALUES, RECORDER, step_list
from parity_cli.diagnose.curves.flat_loss import flat_loss
from parity_cli.diagnose.curves.normalisation import mean_of_means, token_scaled
from parity_cli.diagnose.curves.scaled_or_offset import affine, at_first_step, stuck
from parity_cli.diagnose.curves.step_shift import shifts
from parity_cli.diagnose.evidence import Evidence
from parity_cli.diagnose.examiner import Difference, Examiner
from parity_cli.diagnose.values import run_sizes
from parity_cli.diagnose.values.fit import (
    FAINT,
    FAINT_ON_A_CURVE,
)
from parity_cli.model.finding import Finding
from parity_cli.model.place import Place, Stage
from parity_cli.model.probes import ACTIVATION
from parity_cli.model.report import Cause, Divergence
from parity_cli.model.run_curves import (
    LOSS,
    LR,
    STAGE_OF_ROLE,
    AlignedCurve,
    CurveEvidence,
    role_of,
)

# A fault changes the training that follows it, so its shape is clearest where it starts.
_WINDOWS = (200, 20, 6)
_JUMP = 30


class CurveExaminer(Examiner):
    def opens_its_stage(self, found: Finding) -> bool:
        """The optimizer reads its rate before it changes anything."""
        return role_of(found.name or "") == LR

    def causes(self, found: Finding) -> Iterable[Cause]:
        if found.name is None:
            return
        if causes := list(token_scaled(found, self.evidence)):
            yield from causes
            return
        causes += flat_loss(self.evidence) if found.name == LOSS else ()
        causes += curve_causes(found.name, found.step, self.evidence)
        yield from causes or mean_of_means(found, self.evidence)

    def lasting_causes(self, first: Difference) -> Iterable[Cause]:
        return flat_loss(self.evidence)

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


def curve_causes(
    name: str, since: int | None, evidence: Evidence, *, only_shift: bool = False
) -> Iterator[Cause]:
    if evidence.curves is None or name not in evidence.curves.aligned:
        return
    whole = evidence.curves.aligned[name]
    curve = whole.where(np.isfinite(whole.baseline) & np.isfinite(whole.candidate))
    curve = curve.where(curve.steps >= (-math.inf if since is None else since))
    if not len(curve.steps) or (since is not None and curve.steps[0] != since):
        return
    causes = list(_from_start(curve, evidence, only_shift=only_shift))
    if not causes and (jump := _first_jump(curve)) is not None:
        causes += _from_start(curve.where(curve.steps >= jump), evidence, only_shift=only_shift)
    yield from causes


def _first_jump(curve: AlignedCurve) -> int | None:
    """The step at which a gap that was only rounding leaps."""
    gaps = np.nan_to_num(np.abs(curve.candidate / curve.baseline - 1))
    before = np.maximum.accumulate(gaps)[:-1]
    jumps = (gaps[1:] > np.maximum(_JUMP * before, FAINT_ON_A_CURVE)) & (before < FAINT)
    return int(curve.steps[1:][jumps][0]) if jumps.any() else None


def _from_start(curve: AlignedCurve, evidence: Evidence, *, only_shift: bool) -> Iterator[Cause]:
    assert evidence.curves is not None
    sizes = run_sizes.sizes_of(evidence)
    for length in _WINDOWS:
        window = curve.where(np.arange(len(curve.steps)) < length)
        found = [*shifts(window, evidence.curves)]
        found += [] if only_shift else affine(window, sizes)
        if found:
            yield min(found, key=lambda item: max(item[0], 1e-6))[1]
            return
    if not only_shift:
        yield from list(stuck(curve, evidence)) or at_first_step(curve, sizes)
