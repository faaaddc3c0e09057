"""When an explanation counts: it must leave little of the difference, and not by chance."""

from dataclasses import dataclass

import numpy as np

from parity_cli.model.run_curves import Values

# Relative errors that rounding in bfloat16 can reach.
FAINT, FAINT_ON_A_CURVE = 0.02, 1e-3
LEFT_ON_A_CURVE = 0.05  # of the gap: its points are far from independent
_MOST_LEFT = 0.25
_CHANCE = 1e-4


@dataclass(frozen=True)
class Fit:
    """A factor or an offset, with L2 norms of the difference before and after it."""

    value: float
    gap: float
    rest: float
    numbers: float  # how many independent ones it was tested on

    @property
    def left(self) -> float:
        return self.rest / self.gap if self.gap else np.inf

    @property
    def holds(self) -> bool:
        """A random gap of n numbers lies this close to one direction about left**(n - 1) times."""
        return self.left <= _MOST_LEFT and self.left ** max(self.numbers - 1, 0) <= _CHANCE


def norm(values: Values) -> float:
    return float(np.linalg.norm(values.ravel()))


def fit_factor(baseline: Values, candidate: Values) -> Fit:
    """A few huge elements count as a few numbers, however many small ones there are."""
    direction = baseline / np.float64(norm(baseline))
    factor = float(np.vdot(direction, candidate) / np.float64(norm(baseline)))
    numbers = float(1 / np.sum(direction**4))
    return Fit(factor, norm(candidate - baseline), norm(candidate - factor * baseline), numbers)


def fit_offset(baseline: Values, candidate: Values) -> Fit:
    gap = candidate - baseline
    return Fit(float(gap.mean()), norm(gap), norm(gap - gap.mean()), gap.size)


@dataclass(frozen=True)
class Match:
    """How well a tensor stands in for the baseline's."""

    rest: float  # relative L2 error
    correlation: float
    close: bool  # only noise is left. Otherwise both have also been trained since


def match_of(baseline: Values, guess: Values, before: Values | None) -> Match | None:
    """`before` is what stood in the place of `guess`, if it had the same shape."""
    centred = baseline - baseline.mean()
    gap = 2**0.5 * norm(centred) if before is None else norm(before - baseline)
    rest, correlation = norm(guess - baseline), _correlation(centred, guess)
    relative = rest / (norm(baseline) or 1.0)
    if gap and rest <= (0.1 * gap if baseline.size >= 16 else 0.01 * gap):
        return Match(relative, correlation, close=True)
    earlier = 0.0 if before is None else _correlation(centred, before)
    numbers = fit_factor(centred, centred).numbers
    if correlation > max(0.4, 2 * abs(earlier), 8 / np.sqrt(numbers)):
        return Match(relative, correlation, close=False)
    return None


def _correlation(centred: Values, other: Values) -> float:
    scale = norm(centred) * norm(other - other.mean())
    return float(np.vdot(centred, other)) / scale if scale else 0.0
