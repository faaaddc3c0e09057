"""A loss that never moves while the baseline's falls: flat_loss."""

from collections.abc import Iterator

import numpy as np

from parity_cli.diagnose.evidence import Evidence
from parity_cli.model.report import Cause
from parity_cli.model.run_curves import GRAD_NORM, LOSS, LR, Values

_FEWEST = 4
_QUESTIONS = {
    LR: "its learning rate is 0 throughout",
    GRAD_NORM: "its gradient norm is 0 throughout, so is the loss detached, or every label masked?",
}


def flat_loss(evidence: Evidence) -> Iterator[Cause]:
    aligned = evidence.curves.aligned if evidence.curves else {}
    if LOSS not in aligned:
        return
    curve = aligned[LOSS]
    ours, theirs = curve.baseline, curve.candidate
    if len(ours) < _FEWEST or not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
        return
    (start, end), levels = _thirds(ours)[[0, -1]], _thirds(theirs)
    # Batches make a loss vary although the model stands still.
    chance = np.diff(theirs).std() / np.sqrt(len(theirs) // 3)
    fall = start - end
    if fall <= max(0.02 * abs(start), 4 * chance, 2 * curve.rounding.max()):
        return
    if np.ptp(levels) > min(0.25 * fall, 0.02 * fall + 3 * chance):
        return
    if abs(levels[0] - theirs[0]) > 0.25 * fall + 3 * np.median(np.abs(np.diff(theirs))):
        return  # it did move, and then settled
    zero = (
        why
        for name, why in _QUESTIONS.items()
        if name in aligned and not aligned[name].candidate.any()
    )
    why = next(zero, "is the optimizer never stepped, or does it hold other parameters?")
    level = float(theirs.mean())
    message = (
        f"the candidate's loss stays near {level:.4g} from step {curve.steps[0]} to "
        f"{curve.steps[-1]}, while the baseline's falls to {end:.4g}: {why}"
    )
    step = int(curve.steps[0])
    yield Cause(code="flat_loss", name=LOSS, step=step, message=message, data={"level": level})


def _thirds(values: Values) -> Values:
    return np.array([part.mean() for part in np.array_split(values, 3)])
