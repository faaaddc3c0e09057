"""Which limit applies to a probe, and whether a gap is within it."""

import math

from parity_cli.checks.probes.measure import Gap, Mode
from parity_cli.model.numbers import relative_to
from parity_cli.model.probes import Summary
from parity_cli.terms.limits import GapLimit, Limits
from parity_cli.terms.tolerance import SMALLEST_SCALE, Tolerance


def limit_on(limits: Limits, stage: str, names: tuple[str, ...], mode: Mode) -> GapLimit:
    """A rule for an earlier one of `names` comes first."""
    terms = limits.terms
    table = terms.policy.acceptance.values if mode == "values" else terms.policy.acceptance.summary
    accepted = table(terms.topology, terms.source)
    return limits.on_gaps(*([name] for name in names), accepted=accepted, stage=stage)


def held_against(
    limit: GapLimit, gap: Gap, baseline: Summary, candidate: Summary
) -> tuple[bool, float]:
    """Whether the gap is allowed, and its size as a multiple of the limit."""
    within, over_limit = True, 0.0
    for tolerance in limit.tolerances if gap.absolute else ():
        if tolerance.combination != "sum":
            relative = gap.relative
            allowed = tolerance.allows_errors(gap.absolute, relative)
            ratio = _ratio_of_errors(tolerance, gap.absolute, relative)
        elif gap.mode == "values":
            allowed, ratio = _each_element(tolerance, baseline, candidate)
        else:
            allowance = tolerance.allowance(gap.scale)
            allowed, ratio = gap.distance <= allowance, relative_to(gap.distance, allowance)
        within = within and allowed
        if ratio > over_limit:
            over_limit = ratio
    return within, over_limit


def _ratio_of_errors(tolerance: Tolerance, absolute: float, relative: float) -> float:
    if tolerance.rtol is None:
        return relative_to(absolute, tolerance.atol or 0.0)
    if tolerance.atol is None:
        return relative_to(relative, tolerance.rtol)
    first, second = relative_to(absolute, tolerance.atol), relative_to(relative, tolerance.rtol)
    decides = second < first if tolerance.combination == "any" else second > first
    return second if decides else first


def _each_element(
    tolerance: Tolerance, baseline: Summary, candidate: Summary
) -> tuple[bool, float]:
    if tolerance.exact:
        return False, math.inf
    import numpy as np

    ours = np.asarray(baseline.values)
    gaps, scales = abs(np.asarray(candidate.values) - ours), abs(ours)
    ratios = gaps / (tolerance.allowance(scales) + SMALLEST_SCALE)
    return bool(tolerance.allows(gaps, scales).all()), float(ratios.max())
