"""Which limit applies to a probe, and whether a gap is within it."""

import math
from dataclasses import dataclass

from parity_cli.checks.probes.measure import Gap, Mode
from parity_cli.model.numbers import relative_to
from parity_cli.model.probes import Summary
from parity_cli.terms.terms import Terms
from parity_cli.terms.tolerance import SMALLEST_SCALE, AllOf, Tolerance


@dataclass(frozen=True)
class Bounds(AllOf):
    yields_to_noise: bool = False

    def judge(self, gap: Gap, baseline: Summary, candidate: Summary) -> tuple[bool, float]:
        """Whether the gap is allowed, and its size as a multiple of the limit."""
        within, over_limit = True, 0.0
        for tolerance in self.tolerances if gap.absolute else ():
            if tolerance.combination != "sum":
                relative = gap.relative
                allowed = tolerance.allows_errors(gap.absolute, relative)
                ratio = _ratio_of_errors(tolerance, gap.absolute, relative)
            elif gap.mode == "values":
                allowed, ratio = _each_element(tolerance, baseline, candidate)
            else:
                allowed = tolerance.allows(gap.distance, gap.scale)
                ratio = relative_to(gap.distance, tolerance.allowance(gap.scale))
            within, over_limit = within and allowed, max(over_limit, ratio)
        return within, over_limit


def spelt_for(glob: str, stage: str, name: str) -> str:
    """The name as `glob` sees it: a glob such as `update/*.bias` keeps to one stage."""
    return f"{stage}/{name}" if glob.startswith(f"{stage}/") else name


def bounds_for(terms: Terms, stage: str, names: tuple[str, ...], mode: Mode) -> Bounds:
    """A rule for an earlier one of `names` comes first."""
    if terms.quick is not None:
        return Bounds((terms.quick,))
    rules = (
        rule
        for name in names
        for rule in terms.policy.rules
        if rule.applies("probes", spelt_for(rule.match, stage, name))
    )
    if (rule := next(rules, None)) is not None:
        return Bounds(rule.tolerances(terms.rule_source(rule)))
    acceptance = terms.policy.acceptance
    table = acceptance.values if mode == "values" else acceptance.summary
    return Bounds((table(terms.topology, terms.source),), yields_to_noise=True)


def _ratio_of_errors(tolerance: Tolerance, absolute: float, relative: float) -> float:
    if tolerance.rtol is None:
        return relative_to(absolute, tolerance.atol or 0.0)
    if tolerance.atol is None:
        return relative_to(relative, tolerance.rtol)
    decisive = min if tolerance.combination == "any" else max
    return decisive(relative_to(absolute, tolerance.atol), relative_to(relative, tolerance.rtol))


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
