"""A curve that is the baseline's of other steps: step_shift."""

from collections.abc import Iterator

import numpy as np

from parity_cli.diagnose.values.fit import (
    LEFT_ON_A_CURVE,
    norm,
)
from parity_cli.model.report import Cause
from parity_cli.model.run_curves import LR, AlignedCurve, CurveEvidence, Steps, Values
from parity_cli.model.wording import count

_TRIED_SHIFTS = 32
_FEWEST_SHIFTED = 3


def shifts(window: AlignedCurve, curves: CurveEvidence) -> Iterator[tuple[float, Cause]]:
    """Tries the shifts that bring a baseline's value close to the window's first."""
    scalars = curves.baseline.scalars
    source = scalars.curves.get(scalars.roles.get(window.name, window.name))
    if source is None:
        return
    nearest = np.argsort(np.abs(source.values - window.candidate[0]), kind="stable")
    shifts = {1, -1, *(source.steps[nearest[:_TRIED_SHIFTS]] - window.steps[0]).tolist()} - {0}
    for shift in sorted(shifts, key=abs):
        shared, moved = _values_at(source.steps, source.values, window.steps + shift)
        candidate = window.candidate[shared]
        if len(moved) < max(_FEWEST_SHIFTED, len(window.steps) // 3):
            continue
        gap = norm(candidate - window.baseline[shared])
        rest = norm(candidate - moved)
        changes = np.ptp(moved) > 0 or np.ptp(window.baseline[shared]) > 0
        if changes and gap > 2 * norm(window.rounding[shared]) and rest <= LEFT_ON_A_CURVE * gap:
            start = int(window.steps[0])
            restarts = shift < 0 and start > source.steps[0] >= start + shift
            yield rest / gap, _shifted(window, shift, len(moved), restarts=bool(restarts))


def _values_at(steps: Steps, values: Values, wanted: Steps) -> tuple[Steps, Values]:
    """The positions of the wanted steps that the curve has, and its values there."""
    at = np.searchsorted(steps, wanted).clip(max=len(steps) - 1)
    shared = np.flatnonzero(steps[at] == wanted)
    return shared, values[at[shared]]


def _shifted(window: AlignedCurve, shift: int, points: int, *, restarts: bool) -> Cause:
    step = int(window.steps[0])
    question = f"if only the numbering differs, add --step-offset {shift}"
    if restarts:
        question = "did it restart at a resume?"
    elif window.name == LR:
        question = "is the scheduler stepped at another point of the loop?"
    message = (
        f"from step {step}, {window.name} is the baseline's of {count(abs(shift), 'step')} "
        f"{'later' if shift > 0 else 'earlier'}, at {count(points, 'point')}: {question}"
    )
    data = {"shift": shift, "points": points}
    return Cause(code="step_shift", name=window.name, step=step, message=message, data=data)
