"""One factor or one offset on a curve: scaled and offset."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from parity_cli.diagnose.evidence import Evidence
from parity_cli.diagnose.values import run_sizes
from parity_cli.diagnose.values.fit import (
    LEFT_ON_A_CURVE,
    Fit,
    fit_factor,
    fit_offset,
    norm,
)
from parity_cli.diagnose.values.run_sizes import Size
from parity_cli.model.report import Cause
from parity_cli.model.run_curves import LOSS, LR, AlignedCurve


def affine(window: AlignedCurve, sizes: list[Size]) -> list[tuple[float, Cause]]:
    """On a flat curve a factor and an offset fit alike. A round number then decides."""
    factor = fit_factor(window.baseline, window.candidate)
    offset = fit_offset(window.baseline, window.candidate)
    if factor.gap < run_sizes.SMALLEST_FACTOR * norm(window.baseline):
        return []
    found = []
    if _holds(replace(factor, numbers=len(window.steps))) and factor.value:
        usual = run_sizes.is_usual_factor(factor.value, sizes)
        found.append((factor.left / (10 if usual else 1), _scaled(window, factor.value, sizes)))
    if _holds(offset):
        usual = run_sizes.is_usual_offset(offset.value, sizes)
        found.append((offset.left / (10 if usual else 1), _offset(window, offset.value, sizes)))
    return found


def _holds(fit: Fit) -> bool:
    return fit.holds and fit.left <= LEFT_ON_A_CURVE


def at_first_step(curve: AlignedCurve, sizes: list[Size]) -> Iterator[Cause]:
    """Without Adam or clipping to hide it, a wrong factor changes every later step."""
    point = curve.where(curve.steps == curve.steps[0])
    baseline, candidate = float(point.baseline[0]), float(point.candidate[0])
    if baseline and run_sizes.is_usual_factor(candidate / baseline, sizes):
        yield _scaled(point, candidate / baseline, sizes)
    elif curve.name == LOSS and run_sizes.is_usual_offset(candidate - baseline, sizes):
        yield _offset(point, candidate - baseline, sizes)


def _extent(window: AlignedCurve) -> str:
    first, last = window.steps[0], window.steps[-1]
    return f"at step {first}" if first == last else f"from step {first} to {last}"


def _scaled(window: AlignedCurve, factor: float, sizes: list[Size]) -> Cause:
    message = f"{window.name} is {run_sizes.times(factor)} the baseline's {_extent(window)}"
    question = "another base rate, or scaled with the batch size?" if window.name == LR else None
    message += run_sizes.about_factor(factor, sizes, question)
    return _cause("scaled", window, message, factor=factor, points=len(window.steps))


def _offset(window: AlignedCurve, offset: float, sizes: list[Size]) -> Cause:
    message = f"{_extent(window)}, {window.name} is the baseline's {run_sizes.moved_by(offset)}"
    message += run_sizes.about_offset(offset, sizes) if window.name == LOSS else ""
    return _cause("offset", window, message, offset=offset, points=len(window.steps))


def _cause(code: str, curve: AlignedCurve, message: str, **data: float) -> Cause:
    return Cause(code=code, name=curve.name, step=int(curve.steps[0]), message=message, data=data)


def stuck(curve: AlignedCurve, evidence: Evidence) -> Iterator[Cause]:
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
        for size in run_sizes.configured(evidence, "vocabulary", 1)
    }
    start = float(evidence.curves.aligned[LOSS].baseline[0])
    for words, loss in (guesses or {"where the baseline started": start}).items():
        if math.isclose(level, loss, rel_tol=0.03):
            message = f"loss stays near {level:.4g}, which is {words}: is the model only guessing?"
            yield _cause("offset", curve, message, level=level)
            return
