"""Limits on figures of all the gaps: those that are declared, and those from control runs."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import asdict

from parity_cli.checks.logprobs.tally import Tally
from parity_cli.terms.noise import Noise, TensorGap
from parity_cli.terms.terms import Terms

NAME = "logprobs"
# As shares of the spread: the common direction that rounding may have, and that nothing excuses.
_COMMON, _NEVER = 0.2, 0.5
_ALONG_POSITIONS = 0.6  # of those shares, since rounding has still less to do with the position
_CHANCE = 5.0  # standard errors
_FLOAT32 = 1e-5  # relative


class _Drift(NamedTuple):
    """A noise file keeps these in this order."""

    bias: float = 0.0
    slope: float = 0.0
    trend: float = 0.0  # of the gap along the positions
    growth: float = 0.0  # of its size; a gap that shrinks has none
    size: float = 0.0


class Bound(NamedTuple):
    figure: str
    value: float
    allowed: float
    source: str


def declared_bounds(terms: Terms, max_kl: float | None) -> dict[str, tuple[float, str]]:
    """Key -> the bound, and where it came from."""
    table = asdict(terms.policy.logprobs).items()
    bounds = {
        key: (bound, f"{terms.source}, logprobs") for key, bound in table if bound is not None
    }
    return bounds if max_kl is None else bounds | {"max_kl": (max_kl, "command line")}


def held_to(bounds: dict[str, tuple[float, str]], figures: dict[str, Any]) -> Iterator[Bound]:
    for key, (allowed, source) in bounds.items():
        level = figures["sequences"] if "sequence" in key else figures
        name = key.removeprefix("max_").removeprefix("sequence_")
        if name == "ratio_error":
            value = max(abs(level["ratio_quantiles"][end] - 1) for end in ("p1", "p99"))
        else:
            value = abs(level["max_abs" if name == "abs" else name])
        yield Bound(key, value, allowed, source)


def _drift_of(tally: Tally) -> _Drift:
    trend, growth = tally.along_positions()
    return _Drift(tally.mean("d"), tally.slope, trend, max(growth, 0.0), tally.mean("abs"))


def gap_of(tally: Tally) -> TensorGap:
    return TensorGap(
        name=NAME,
        elements=tally.tokens,
        norm=math.sqrt(tally.sums["bb"]),
        error=math.sqrt(tally.sums["dd"]),
        max_abs=tally.max_abs,
        drift=_drift_of(tally),
    )


def beside_the_spread(tally: Tally, noise: Noise) -> Iterator[Bound]:
    """A small temperature or cut-off hides in the spread of rounding, but has a direction."""
    stored = noise.drift(gap_of(tally))
    if stored is None or not tally.spread("b"):
        return
    seen = _Drift(*stored[: len(_Drift._fields)])
    spread, floor = tally.spread("d"), _FLOAT32 * math.sqrt(tally.mean("bb"))
    by_chance = (_COMMON + _CHANCE / math.sqrt(tally.tokens)) * spread + floor
    source = "the controls, and what rounding of this spread explains"
    # Tokens that one side sampled are less likely on the other, by about the variance.
    allowed = max(by_chance, min(2 * seen.bias, _NEVER * spread)) + spread**2
    yield Bound("bias", abs(tally.mean("d")), allowed, source)
    allowed = max(by_chance, min(2 * seen.slope * tally.spread("b"), _NEVER * spread))
    yield Bound("slope", abs(tally.slope), allowed / tally.spread("b"), source)
    own = _drift_of(tally)
    size = max(own.size, seen.size)  # a far finer candidate may round in a pattern of its own
    usual, most = (_ALONG_POSITIONS * share * size for share in (_COMMON, _NEVER))
    for figure, value, control, scatter in (
        ("trend with position", abs(own.trend), seen.trend, spread),
        ("growth with position", own.growth, seen.growth, tally.spread_of_sizes),
    ):
        by_chance = math.hypot(usual, _CHANCE * scatter / math.sqrt(tally.tokens)) + floor
        yield Bound(figure, value, max(by_chance, min(2 * control, most)), source)
