"""Which controls are fit to set limits. One that is too far away would let faults pass."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

import numpy as np

from parity_cli.checks.noise.measuring import Control, worst_curves, worst_tensors
from parity_cli.model.calibration import (
    Calibration,
    ControlRun,
    CurveNoise,
    TensorNoise,
    relative_to,
)
from parity_cli.model.place import Moment, Place
from parity_cli.model.run_curves import LOSS, LR
from parity_cli.policy.calibration import NoisePolicy
from parity_cli.policy.noise_bands import curve_limit
from parity_cli.policy.noise_context import ONLY_NOISE

_WIDE_LOSS_BAND = 0.02  # relative; rounding alone stays well below it at a run's first step
_OUTLIER = 100  # times the noise of every other control
_FLOAT32_STEP = 2.0**-23


def screened(baseline: str, controls: Sequence[Control]) -> Calibration:
    """The noise of the fit controls, with the reason for each one that is left out."""
    reasons = [next(_objections(control), None) for control in controls]
    fit = [control for control, reason in zip(controls, reasons, strict=True) if reason is None]
    distances = [_distances(control) for control in fit]
    runs, used = [], []
    for control, reason in zip(controls, reasons, strict=True):
        warnings = [f"has a defect: {found.message}" for found in control.findings[:1]]
        if reason is None and (outlier := _first_outlying(fit.index(control), distances)):
            reason = outlier
        runs.append(ControlRun(path=control.path, rejected=reason, warnings=warnings))
        if reason is None:
            used.append(control)
    return Calibration(
        baseline=baseline,
        controls=runs,
        fingerprints={file: mark for each in used for file, mark in each.fingerprints.items()},
        curves=worst_curves(used),
        tensors=worst_tensors(used),
    )


def _objections(control: Control) -> Iterator[str]:
    if control.inputs_part_at is not None:
        yield f"it saw other inputs, from step {control.inputs_part_at}"
    for found in control.findings:
        if found.code == "non_finite":
            yield f"it is not finite ({found.message})"
        if found.code == "out_of_tolerance" and (found.name or "").startswith(LR):
            yield f"its learning rate differs, from step {found.step}"
    if not control.curves and not control.tensors:
        defect = f" ({control.findings[0].message})" if control.findings else ""
        yield f"it shares no curve or tensor with the baseline{defect}"
    if not _distances(control):
        yield "it has no spread: it equals the baseline, so it says nothing about rounding"
    if start := _unrelated_start(control):
        yield f"it has so much spread that unrelated data would pass ({start})"


def _time(step: int | None) -> float:
    return math.inf if step is None else step


def _unrelated_start(control: Control) -> str | None:
    """Rounding errors may grow to any size, so only the earliest evidence can tell."""
    loss = next((curve for curve in control.curves if curve.name == LOSS), None)
    first = min((_time(noise.step) for noise in control.tensors), default=math.inf)
    if loss is not None:
        first = min(first, loss.points[0][0])
    earliest = [n for n in control.tensors if _time(n.step) == first and n.norm and n.error]
    if _mostly_noise(earliest):
        return f"its first tensors differ by {_weighted_median(earliest):.0%}"
    if loss is not None and not earliest and (width := _unrelated_band(loss)):
        return f"its loss would allow a gap of {width:.1%} from the first step"
    return None


def _mostly_noise(tensors: Sequence[TensorNoise]) -> bool:
    return bool(tensors) and _weighted_median(tensors) >= ONLY_NOISE


def _weighted_median(tensors: Sequence[TensorNoise]) -> float:
    ordered = sorted(tensors, key=lambda noise: noise.relative)
    elements = np.cumsum([noise.elements for noise in ordered])
    return ordered[int(np.searchsorted(elements, elements[-1] / 2))].relative


def _unrelated_band(loss: CurveNoise) -> float | None:
    """The first step's band, where it is as wide as the change that another batch makes."""
    limit = curve_limit(loss, controls=3, policy=NoisePolicy())
    change = np.median(np.abs(np.diff(limit.baseline))) if len(limit.steps) > 1 else 0.0
    width = float(limit.relative[0])
    return width if width > _WIDE_LOSS_BAND and limit.allowed[0] >= change else None


def _distances(control: Control) -> dict[Moment, float]:
    """The typical relative error at each moment at which the control differs at all."""
    errors = defaultdict(list)
    for noise in control.tensors:
        if noise.error:
            errors[Place(step=noise.step, stage=noise.stage).moment].append(noise.relative)
    for curve in control.curves:
        for step, value, gap in curve.points:
            if gap:
                errors[Place(step=step).moment].append(relative_to(gap, abs(value)))
    return {moment: median(relative) for moment, relative in errors.items()}


def _first_outlying(index: int, distances: Sequence[dict[Moment, float]]) -> str | None:
    """Whether this control starts far further away than all the others, of which two agree."""
    others = [*distances[:index], *distances[index + 1 :]]
    if len(others) < 2:
        return None
    start = min(distances[index])
    usual = max(_FLOAT32_STEP, *(other[min(other)] for other in others))
    if (times := distances[index][start] / usual) < _OUTLIER:
        return None
    return f"it starts {times:,.0f} times as far from the baseline as any other control"
