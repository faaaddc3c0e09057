"""Sums over the gaps d = candidate - baseline, taken block by block."""

import heapq
import math
from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from parity_cli.checks.logprobs.pairing import Pair
from parity_cli.model.run_curves import Steps, Values

QUANTILES = {
    "p0.1": 0.001,
    "p1": 0.01,
    "p5": 0.05,
    "p50": 0.5,
    "p95": 0.95,
    "p99": 0.99,
    "p99.9": 0.999,
}
_WORST = 5
_LARGEST_EXPONENT = 700.0


class Token(NamedTuple):
    gap: float
    sequence: str
    position: int
    baseline: float
    candidate: float
    text: str

    @classmethod
    def of(cls, pair: Pair, index: int) -> "Token":
        ours, theirs = float(pair.baseline[index]), float(pair.candidate[index])
        text = "" if pair.tokens is None else f" (token {pair.tokens[index]!r})"
        return cls(abs(theirs - ours), pair.name, pair.position(index), ours, theirs, text)


class Bins:
    """The count, and the sums of baseline, d and abs(d), of each whole number."""

    def __init__(self) -> None:
        self.sums = np.zeros((4, 0))

    def add(self, bins: Steps, *columns: Values) -> None:
        size = max(int(bins.max()) + 1, self.sums.shape[1])
        sums = np.array([np.bincount(bins, column, size) for column in (None, *columns)], float)
        sums[:, : self.sums.shape[1]] += self.sums
        self.sums = sums


@dataclass
class Tally:
    tokens: int = 0
    sums: dict[str, float] = field(default_factory=dict)
    max_abs: float = 0.0
    gaps: "array[float]" = field(default_factory=lambda: array("f"))  # only for the quantiles
    worst: list[Token] = field(default_factory=list)
    by_position: Bins = field(default_factory=Bins)
    by_percent: Bins = field(default_factory=Bins)
    names: list[str] = field(default_factory=list)  # of the sequences
    lengths: list[int] = field(default_factory=list)
    sequence_gaps: list[float] = field(default_factory=list)
    sequence_abs: list[float] = field(default_factory=list)

    def add(self, pairs: list[Pair], ours: Values, theirs: Values, starts: Steps) -> None:
        """`ours` and `theirs` are the finite values of `pairs`, end to end."""
        gap = theirs - ours
        size = np.abs(gap)
        lengths = np.diff(starts, append=len(gap))
        positions = np.arange(len(gap)) - np.repeat(starts, lengths)
        follows = positions[1:] > 0
        sums = {
            "d": gap.sum(),
            "abs": size.sum(),
            "kl": _kl(gap).sum(),
            "b": ours.sum(),
            "bb": _dot(ours, ours),
            "db": _dot(gap, ours),
            "dd": _dot(gap, gap),
            "late": np.abs(theirs[1:] - ours[:-1]).sum(where=follows),
            "early": np.abs(theirs[:-1] - ours[1:]).sum(where=follows),
            "neighbours": follows.sum(),
        }
        self.sums = {key: self.sums.get(key, 0.0) + float(total) for key, total in sums.items()}
        self.tokens += len(gap)
        self.gaps.frombytes(gap.astype(np.float32).tobytes())
        self.by_position.add(positions, ours, gap, size)
        self.by_percent.add((100 * np.exp(ours.clip(max=0))).astype(np.int64), ours, gap, size)
        self.names += [pair.name for pair in pairs]
        self.lengths += lengths.tolist()
        self.sequence_gaps += np.add.reduceat(gap, starts).tolist()
        self.sequence_abs += np.add.reduceat(size, starts).tolist()
        self.max_abs = max(self.max_abs, float(size.max()))
        rivals = np.flatnonzero(size > (self.worst[-1].gap if len(self.worst) == _WORST else 0))
        for at in rivals[np.argsort(-size[rivals], kind="stable")[:_WORST]].tolist():
            row = int(starts.searchsorted(at, side="right")) - 1
            self.worst.append(Token.of(pairs[row], at - int(starts[row])))
        self.worst = heapq.nlargest(_WORST, self.worst, key=lambda token: token.gap)

    def mean(self, key: str) -> float:
        return self.sums[key] / self.tokens

    def covariance(self, first: str, second: str) -> float:
        """Of `d`, the gap, and `b`, the baseline."""
        return self.mean(first + second) - self.mean(first) * self.mean(second)

    def spread(self, key: str) -> float:
        return math.sqrt(max(self.covariance(key, key), 0.0))

    @property
    def spread_of_sizes(self) -> float:
        return math.sqrt(max(self.mean("dd") - self.mean("abs") ** 2, 0.0))

    @property
    def slope(self) -> float:
        """Of the gap against the baseline."""
        return self.covariance("d", "b") / (self.covariance("b", "b") or math.inf)

    def along_positions(self) -> tuple[float, float]:
        """How far the lines through d and through abs(d) rise in one deviation of the position."""
        counts, _, gaps, sizes = self.by_position.sums
        positions = np.arange(len(counts), dtype=float)
        positions -= _dot(positions, counts) / self.tokens
        norm = math.sqrt(_dot(positions**2, counts) * self.tokens) or math.inf
        return _dot(positions, gaps) / norm, _dot(positions, sizes) / norm

    @property
    def sequence_means(self) -> Values:
        return np.divide(self.sequence_abs, self.lengths)

    def figures(self) -> dict[str, Any]:
        whole = np.array(self.sequence_gaps)
        return {
            "tokens": self.tokens,
            "bias": self.mean("d"),
            "mean_abs": self.mean("abs"),
            "max_abs": self.max_abs,
            "kl": self.mean("kl"),
            "slope": self.slope,
            "ratio_quantiles": _ratios(np.frombuffer(self.gaps, np.float32)),
            "sequences": {
                "count": len(whole),
                "bias": float(whole.mean()),
                "mean_abs": float(np.abs(whole).mean()),
                "max_abs": float(np.abs(whole).max()),
                "kl": float(_kl(whole).mean()),
                "ratio_quantiles": _ratios(whole),
            },
        }


def _dot(first: Values, second: Values) -> float:
    return float(np.einsum("i,i", first, second))  # `@` would wake a pool of threads each time


def _kl(gap: Values) -> Values:
    divergence: Values = np.expm1(gap.clip(max=_LARGEST_EXPONENT)) - gap.clip(max=_LARGEST_EXPONENT)
    return divergence


def _ratios(gaps: Any) -> dict[str, float]:
    """It sorts `gaps` in place, since a copy would be the largest thing in memory."""
    gaps.sort()
    chosen = (float(gaps[round(share * (len(gaps) - 1))]) for share in QUANTILES.values())
    return {
        key: math.exp(min(gap, _LARGEST_EXPONENT))
        for key, gap in zip(QUANTILES, chosen, strict=True)
    }
