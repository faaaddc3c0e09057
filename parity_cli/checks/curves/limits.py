"""The limit on one curve, step by step."""

import numpy as np
from msgspec import Struct

from parity_cli.checks.curves.request import Pair
from parity_cli.model.run_curves import (
    GRAD_NORM,
    LOSS,
    LR,
    POST_CLIP_NORM,
    AlignedCurve,
    Mask,
    Values,
)
from parity_cli.terms.limits import Limits
from parity_cli.terms.terms import Terms
from parity_cli.terms.tolerance import EXACT, Tolerance


class Limit(Struct, frozen=True):
    """How each step of a curve stands against its limit."""

    text: str
    allowed: Values
    within: Mask
    declared: bool = True  # False: exact, for want of any tolerance
    measured: bool = False


def limit_on(curve: AlignedCurve, pair: Pair, terms: Terms, *, strict: bool) -> Limit | None:
    """None where measured noise says that the curve holds nothing else."""
    limits = Limits(terms, "curves")
    if strict and pair.role == LR:  # case evidence stores its rates in full
        bounds = limits.on_schedule(pair.names, LR)
    else:
        bounds = limits.on_gaps(pair.names, accepted=_accepted(pair, terms))
    gap, scale = np.abs(curve.candidate - curve.baseline), np.abs(curve.baseline)
    bounds.use.scalar = True
    if terms.policy.rules:
        bounds.use.passed(*largest_gaps(curve))
    if bounds.noise is not None:
        band = bounds.noise.curve(curve.name, curve.steps, curve.baseline, curve.candidate)
        if band is not None:
            if band.allowed is None:
                return None
            allowed = band.allowed + curve.rounding
            return Limit(band.limit, allowed, gap <= allowed, measured=True)
    return Limit(
        str(bounds),
        np.maximum(bounds.allowance(scale), curve.rounding),
        bounds.allows(gap, scale) | (gap <= curve.rounding),
        declared=bounds.declared,
    )


def largest_gaps(curve: AlignedCurve) -> tuple[float, float]:
    """The largest absolute and relative gaps that storage does not explain."""
    gap = np.abs(curve.candidate - curve.baseline)
    real = gap > curve.rounding
    relative = gap[real] / np.abs(curve.baseline[real])
    return float(gap[real].max(initial=0)), float(relative.max(initial=0))


def gap_sizes(curve: AlignedCurve) -> Values:
    """Relative gaps, in which a value near zero counts as one of the curve's usual magnitude."""
    gap, scale = np.abs(curve.candidate - curve.baseline), np.abs(curve.baseline)
    return np.where(gap > curve.rounding, gap / np.maximum(scale, np.median(scale)), 0.0)


def _accepted(pair: Pair, terms: Terms) -> Tolerance:
    if pair.role == LOSS:
        return terms.policy.acceptance.scalar("loss", terms.topology, terms.source)
    if pair.role in (GRAD_NORM, POST_CLIP_NORM):
        return terms.policy.acceptance.scalar("norm", terms.topology, terms.source)
    return EXACT
