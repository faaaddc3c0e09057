"""Rules for long, noisy runs: windowed means, mean signed bias and the final window."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from parity_cli.checks.curves.request import Pair
from parity_cli.checks.wording import TOO_WIDE, could_be_rounding, gap_size
from parity_cli.model.finding import Finding, fail
from parity_cli.model.run_curves import AlignedCurve, Mask, Values
from parity_cli.model.wording import apart, round_up
from parity_cli.terms.steps import spell
from parity_cli.terms.terms import Terms
from parity_cli.terms.tolerance import Tolerance

_FINAL_SHARE = 10


def windowed(curve: AlignedCurve, in_doubt: Mask, window: int) -> tuple[AlignedCurve, Mask]:
    """The means of consecutive windows, each at its last step. The last takes the remainder."""
    points = len(curve.steps)
    if window == 1 or not points:
        return curve, in_doubt
    firsts = np.arange(max(points // window, 1)) * window
    sizes = np.diff(firsts, append=points)

    def means(values: Values) -> Values:
        # Dividing first keeps a sum of huge values finite.
        return np.add.reduceat(values / np.repeat(sizes, sizes), firsts)

    averaged = replace(
        curve,
        steps=curve.steps[firsts + sizes - 1],
        baseline=means(curve.baseline),
        candidate=means(curve.candidate),
        rounding=means(curve.rounding),
    )
    return averaged, np.logical_or.reduceat(in_doubt, firsts)


class Trend(Struct, frozen=True):
    """A bound on the gap between the two means over some points."""

    code: str
    title: str
    tolerance: Tolerance
    points: slice

    def __str__(self) -> str:
        return f"{self.title} within {self.tolerance}"

    def broken(self, curve: AlignedCurve, pair: Pair) -> Finding | None:
        steps, baseline = curve.steps[self.points], curve.baseline[self.points]
        signed = float(np.mean(curve.candidate[self.points] - baseline))
        gap, scale = abs(signed), float(np.mean(np.abs(baseline)))
        if self.tolerance.allows(gap, scale) or gap <= np.mean(curve.rounding[self.points]):
            return None
        shown, allowed = apart(gap, self.tolerance.allowance(scale), 3)
        absolute, relative = self.tolerance.labels
        size = gap / scale if scale else np.inf
        passes = f"{absolute}={round_up(gap)}, {relative}={round_up(size)}"
        return fail(
            self.code,
            f"{pair.name}: over {spell(steps)} the candidate is {shown} "
            f"{'above' if signed > 0 else 'below'} the baseline on average, allowed {allowed}",
            step=int(steps[-1]),
            stage=pair.stage,
            name=pair.name,
            details={
                "size": gap_size(size),
                "limit": str(self),
                "passes": passes if could_be_rounding(size) else TOO_WIDE,
                "next": "compare a short run exactly, to find where the drift begins",
            },
            data={"mean_gap": signed, "baseline_mean_abs": scale},
        )


def trends(terms: Terms, points: int) -> Iterator[Trend]:
    policy = terms.policy.curves
    final = slice(-(policy.final_window or max(points // _FINAL_SHARE, 1)), None)
    for key, code, title, part in (
        ("bias", "bias", "mean signed gap", slice(None)),
        ("final", "final_gap", "final-window gap", final),
    ):
        labels = (f"{key}_max_abs", f"{key}_max_rel")
        atol, rtol = (getattr(policy, label) for label in labels)
        if atol is not None or rtol is not None:
            source = f"{terms.source}, curves"
            bounds = Tolerance(
                atol=atol, rtol=rtol, combination="all", source=source, labels=labels
            )
            yield Trend(code, title, bounds, part)
