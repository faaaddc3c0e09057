"""The limit on one curve, from the first source that sets one."""

from dataclasses import dataclass

import numpy as np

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
from parity_cli.terms.terms import Terms
from parity_cli.terms.tolerance import EXACT, AllOf, Tolerance

_SCHEDULE = Tolerance(source="both runs must follow one schedule")


@dataclass(frozen=True)
class Limit:
    """How each step of a curve stands against its limit."""

    text: str
    allowed: Values
    within: Mask
    declared: bool = True  # False: exact, for want of any tolerance
    measured: bool = False


def limit_on(curve: AlignedCurve, pair: Pair, terms: Terms, *, strict: bool) -> Limit | None:
    """None where measured noise says that the curve holds nothing else."""
    gap = np.abs(curve.candidate - curve.baseline)
    tolerances = _declared(pair, terms, strict=strict)
    if not tolerances and terms.noise is not None:
        band = terms.noise.curve(curve.name, curve.steps, curve.baseline, curve.candidate)
        if band is not None:
            if band.allowed is None:
                return None
            allowed = band.allowed + curve.rounding
            return Limit(band.limit, allowed, gap <= allowed, measured=True)
    bounds, scale = AllOf(tolerances or (_accepted(pair, terms),)), np.abs(curve.baseline)
    return Limit(
        str(bounds),
        np.maximum(bounds.allowance(scale), curve.rounding),
        bounds.allows(gap, scale) | (gap <= curve.rounding),
        declared=bounds.tolerances[0] is not EXACT,
    )


def _declared(pair: Pair, terms: Terms, *, strict: bool) -> tuple[Tolerance, ...]:
    """What the flags or a rule say, if anything."""
    # Case evidence stores its rates in full, so a bound meant for noisy values is not for them.
    by_name_only = strict and pair.role == LR
    if terms.quick is not None and not by_name_only:
        return (terms.quick,)
    for rule in terms.policy.rules:
        if any(rule.applies("curves", name) for name in pair.names) and (
            rule.match.startswith(LR) or not by_name_only
        ):
            return rule.tolerances(terms.rule_source(rule))
    return (_SCHEDULE,) if by_name_only else ()


def _accepted(pair: Pair, terms: Terms) -> Tolerance:
    if pair.role == LOSS:
        return terms.policy.acceptance.scalar("loss", terms.topology, terms.source)
    if pair.role in (GRAD_NORM, POST_CLIP_NORM):
        return terms.policy.acceptance.scalar("norm", terms.topology, terms.source)
    return EXACT
