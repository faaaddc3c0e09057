"""One factor or one offset on a whole tensor: scaled and offset."""

import math
from functools import partial

import numpy as np

from parity_cli.diagnose.values import run_sizes
from parity_cli.diagnose.values.cast import rounding_error
from parity_cli.diagnose.values.fit import Fit, fit_factor, fit_offset, norm
from parity_cli.diagnose.values.run_sizes import Size
from parity_cli.diagnose.values.suspect import Explanation, Suspect
from parity_cli.model.run_curves import Values

_CLOSE_FIT = 0.03
_NOISE_LEFT = 4  # times the error of the tensors before it


def scaled_by(
    factor: float, rest: float | None, sizes: list[Size], question: str | None = None
) -> Explanation:
    """`rest` is the relative L2 error that the factor leaves, where that is known."""
    within = f" (to within {rest:.1g})" if rest and rest > 1e-12 else ""
    statement = f"is {run_sizes.times(factor)} the baseline's{within}"
    return Explanation(
        "scaled",
        statement + run_sizes.about_factor(factor, sizes, question),
        factor=factor,
        data={"residual": rest},
        also_fits=partial(_has_factor, factor),
    )


def offset_by(offset: float) -> Explanation:
    statement = f"is the baseline's {run_sizes.moved_by(offset)} in every element"
    return Explanation(
        "offset", statement, data={"offset": offset}, also_fits=partial(_has_offset, offset)
    )


def is_same_factor(factor: float, other: float) -> bool:
    return abs(other - factor) <= 0.1 * min(abs(factor - 1), abs(factor))


def _has_factor(factor: float, other: Suspect) -> bool:
    whole = other.whole
    return whole is not None and abs(whole.cosine) > 0.99 and is_same_factor(factor, whole.slope)


def _has_offset(offset: float, other: Suspect) -> bool:
    if other.whole is None:
        return False
    fit = fit_offset(*other.values)
    return fit.holds and math.isclose(fit.value, offset, rel_tol=0.05)


def affine(suspect: Suspect) -> Explanation | None:
    """On a constant tensor both fit, and the factor is the likelier."""
    whole = suspect.measured
    if whole.rel_l2 < max(run_sizes.SMALLEST_FACTOR, rounding_error(suspect)):
        return None
    baseline, candidate = suspect.values
    factor, offset = fit_factor(baseline, candidate), fit_offset(baseline, candidate)
    mean_gap = whole.baseline.step_to(whole.candidate)
    shifted = _counts(offset, suspect) and math.isclose(offset.value, mean_gap, rel_tol=0.1)
    if _is_factor(factor, suspect) and not (shifted and offset.left < factor.left - 1e-6):
        rest = factor.rest / norm(candidate)
        return scaled_by(whole.slope, rest, suspect.sizes, _question(suspect, whole.slope))
    return offset_by(mean_gap) if shifted else None


def _question(suspect: Suspect, factor: float) -> str | None:
    if not suspect.is_saved:
        return None
    return "another weight decay?" if abs(factor - 1) < 0.05 else "is a scale folded into it?"


def _counts(fit: Fit, suspect: Suspect) -> bool:
    """Where every tensor has drifted, some drift mostly along one direction."""
    return fit.holds and (
        fit.left <= _CLOSE_FIT or suspect.measured.rel_l2 > 3 * suspect.background
    )


def _is_factor(fit: Fit, suspect: Suspect) -> bool:
    baseline, candidate = suspect.values
    if not fit.rest < 0.25 * norm(candidate) or not is_same_factor(
        fit.value, suspect.measured.slope
    ):
        return False
    if fit.left < 1e-3 and run_sizes.is_usual_factor(fit.value, suspect.sizes):
        return True
    noise = _NOISE_LEFT * max(suspect.background, rounding_error(suspect) / 2)
    if suspect.kind != "tensor" and fit.left > _CLOSE_FIT and fit.rest > noise * norm(candidate):
        return False  # mostly a factor, as label smoothing is, but more than that
    return _counts(fit, suspect) and not _varies_by_row(baseline, candidate, fit)


def _varies_by_row(baseline: Values, candidate: Values, fit: Fit) -> bool:
    """As after a norm with another epsilon: each row has a factor, but not the same one."""
    if baseline.shape[-1] < 8 or fit.left < 1e-3:
        return False
    dots, squares = ((baseline * side).sum(-1, keepdims=True) for side in (candidate, baseline))
    factors = np.nan_to_num(dots / squares)
    return norm(candidate - factors * baseline) < 0.7 * fit.rest
