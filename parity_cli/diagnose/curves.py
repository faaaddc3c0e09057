"""Causes that one curve shows: step_shift, scaled and offset."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from parity_cli.diagnose import numbers
from parity_cli.diagnose.evidence import Evidence
from parity_cli.diagnose.fit import FAINT, FAINT_ON_A_CURVE, Fit, fit_factor, fit_offset, norm
from parity_cli.model.report import Cause
from parity_cli.model.run_curves import LOSS, LR, AlignedCurve, CurveEvidence, Steps, Values
from parity_cli.model.wording import count

# A fault changes the training that follows it, so its shape is clearest where it starts.
_WINDOWS = (200, 20, 6)
_MOST_LEFT = 0.05  # the points of a curve are far from independent
_JUMP = 30
_TRIED_SHIFTS = 32
_FEWEST_SHIFTED = 3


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
    sizes = numbers.sizes_of(evidence)
    for length in _WINDOWS:
        window = curve.where(np.arange(len(curve.steps)) < length)
        found = [*_shifts(window, evidence.curves)]
        found += [] if only_shift else _affine(window, sizes)
        if found:
            yield min(found, key=lambda item: max(item[0], 1e-6))[1]
            return
    if not only_shift:
        yield from list(_stuck(curve, evidence)) or _at_first_step(curve, sizes)


def _shifts(window: AlignedCurve, curves: CurveEvidence) -> Iterator[tuple[float, Cause]]:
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
        if changes and gap > 2 * norm(window.rounding[shared]) and rest <= _MOST_LEFT * gap:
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


def _affine(window: AlignedCurve, sizes: list[numbers.Size]) -> list[tuple[float, Cause]]:
    """On a flat curve a factor and an offset fit alike. A round number then decides."""
    factor = fit_factor(window.baseline, window.candidate)
    offset = fit_offset(window.baseline, window.candidate)
    if factor.gap < numbers.SMALLEST_FACTOR * norm(window.baseline):
        return []
    found = []
    if _holds(replace(factor, numbers=len(window.steps))) and factor.value:
        usual = numbers.is_usual_factor(factor.value, sizes)
        found.append((factor.left / (10 if usual else 1), _scaled(window, factor.value, sizes)))
    if _holds(offset):
        usual = numbers.is_usual_offset(offset.value, sizes)
        found.append((offset.left / (10 if usual else 1), _offset(window, offset.value, sizes)))
    return found


def _holds(fit: Fit) -> bool:
    return fit.holds and fit.left <= _MOST_LEFT


def _at_first_step(curve: AlignedCurve, sizes: list[numbers.Size]) -> Iterator[Cause]:
    """Without Adam or clipping to hide it, a wrong factor changes every later step."""
    point = curve.where(curve.steps == curve.steps[0])
    baseline, candidate = float(point.baseline[0]), float(point.candidate[0])
    if baseline and numbers.is_usual_factor(candidate / baseline, sizes):
        yield _scaled(point, candidate / baseline, sizes)
    elif curve.name == LOSS and numbers.is_usual_offset(candidate - baseline, sizes):
        yield _offset(point, candidate - baseline, sizes)


def _extent(window: AlignedCurve) -> str:
    first, last = window.steps[0], window.steps[-1]
    return f"at step {first}" if first == last else f"from step {first} to {last}"


def _scaled(window: AlignedCurve, factor: float, sizes: list[numbers.Size]) -> Cause:
    message = f"{window.name} is {numbers.times(factor)} the baseline's {_extent(window)}"
    question = "another base rate, or scaled with the batch size?" if window.name == LR else None
    return Cause(
        code="scaled",
        name=window.name,
        step=int(window.steps[0]),
        message=message + numbers.about_factor(factor, sizes, question),
        data={"factor": factor, "points": len(window.steps)},
    )


def _offset(window: AlignedCurve, offset: float, sizes: list[numbers.Size]) -> Cause:
    message = f"{_extent(window)}, {window.name} is the baseline's {numbers.moved_by(offset)}"
    return Cause(
        code="offset",
        name=window.name,
        step=int(window.steps[0]),
        message=message + (numbers.about_offset(offset, sizes) if window.name == LOSS else ""),
        data={"offset": offset, "points": len(window.steps)},
    )


def _stuck(curve: AlignedCurve, evidence: Evidence) -> Iterator[Cause]:
    """A model that guesses has a loss of ln(vocabulary), as an untrained one has."""
    assert evidence.curves is not None
    late = slice(len(curve.steps) // 2, None)
    level = float(curve.candidate[late].mean())
    flat = np.abs(curve.candidate - level).max() < 0.03 * level
    if curve.name != LOSS or len(curve.steps) < 5 or not flat:
        return
    if curve.baseline[late].mean() > 0.9 * level:
        return
    guesses = {
        f"ln({size:,}), the logarithm of the vocabulary size": math.log(size)
        for size in numbers.configured(evidence, "vocabulary", 1)
    }
    start = float(evidence.curves.aligned[LOSS].baseline[0])
    for words, loss in (guesses or {"where the baseline started": start}).items():
        if math.isclose(level, loss, rel_tol=0.03):
            message = f"loss stays near {level:.4g}, which is {words}: is the model only guessing?"
            step = int(curve.steps[0])
            yield Cause(code="offset", name=LOSS, step=step, message=message, data={"level": level})
            return
