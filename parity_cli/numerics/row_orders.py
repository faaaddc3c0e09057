"""Finding how the slices along one axis were reordered.

Both sides come as bands: a row of a few elements for each slice.
"""

import math
from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from parity_cli.model.run_curves import Steps, Values

Regrouping = tuple[int, int, int]  # outer, first, second: the last two change places
Run = tuple[int, int]  # the candidate's first slice, and how many follow in order

_PROBES = 48
_MOST_REGROUPINGS = 20_000
_MOST_RUNS = 64
_RUN_STARTS = 4
_RUN_TOLERANCES = (1e-5, 0.02, 0.3)  # of the typical distance between values


def divisors(number: int) -> list[int]:
    low = [factor for factor in range(1, math.isqrt(number) + 1) if not number % factor]
    return sorted({*low, *(number // factor for factor in low)})


def _regroupings(length: int) -> Iterator[Regrouping]:
    for first in divisors(length)[1:]:
        for second in divisors(length // first)[1:]:
            yield from ((outer, first, second) for outer in divisors(length // (first * second)))


def _probes(among: Steps) -> Steps:
    """Seeded, since evenly spaced ones can all be fixed points of a regrouping."""
    return np.random.default_rng(0).permutation(among)[:_PROBES]


def best_regrouping(baseline: Values, candidate: Values) -> Regrouping | None:
    """Interleaved halves, RoPE's pairs, and heads of Q, K and V are all one such swap."""
    length = len(baseline)
    options = [*zip(range(_MOST_REGROUPINGS), _regroupings(length), strict=False)]
    if not options:
        return None
    outer, first, second = np.array([option for _, option in options]).T
    inner = length // (outer * first * second)
    errors = np.zeros(len(options))
    for probe in _probes(np.arange(length)):
        block, within = np.divmod(probe, inner)
        block, at_first = np.divmod(block, first)
        block, at_second = np.divmod(block, second)
        source = ((block * first + at_first) * second + at_second) * inner + within
        errors += np.square(candidate[source] - baseline[probe]).sum(axis=1)
    return options[int(errors.argmin())][1]


def runs_in_order(baseline: Values, candidate: Values) -> list[Run] | None:
    """The candidate's stretches that make up the baseline, if they are few: shards."""
    for tolerance in _RUN_TOLERANCES:
        runs = _follow(baseline, candidate, (tolerance * baseline.std()) ** 2)
        if runs and len(runs) > 1:
            starts, lengths = zip(*sorted(runs), strict=True)
            if starts == tuple(accumulate(lengths[:-1], initial=0)):
                return runs
    return None


def _follow(baseline: Values, candidate: Values, tolerance: float) -> list[Run] | None:
    runs: list[Run] = []
    done = 0
    while done < len(baseline) and len(runs) < _MOST_RUNS:
        nearest = np.argsort(_distances(candidate, baseline[done]), kind="stable")[:_RUN_STARTS]
        options = [(at, _shared(baseline[done:], candidate[at:], tolerance)) for at in nearest]
        start, length = max(options, key=lambda run: run[1])
        if not length:
            return None
        runs.append((int(start), length))
        done += length
    return runs if done == len(baseline) else None


def _distances(rows: Values, other: Values) -> Values:
    distances: Values = np.square(rows - other).mean(axis=1)
    return distances


def _shared(baseline: Values, candidate: Values, tolerance: float) -> int:
    """For how many rows the two go on alike."""
    length = min(len(baseline), len(candidate))
    if _distances(baseline[:1], candidate[:1])[0] > tolerance:
        return 0
    apart = _distances(baseline[:length], candidate[:length]) > tolerance
    return int(apart.argmax()) if apart.any() else length


def are_reordered(baseline: Values, candidate: Values) -> bool:
    """Whether the rows that differ are found elsewhere, in whatever order."""
    own = _distances(baseline, candidate)
    moved = _probes(np.flatnonzero(own > 0.1 * own.max()))[: _PROBES // 3]
    if len(moved) < 2 or baseline.shape[1] < 8:
        return False
    sides = ((baseline, candidate), (candidate, baseline))
    return all(
        _distances(others, rows[row]).min() < 0.01 * own[row]
        for rows, others in sides
        for row in moved
    )
