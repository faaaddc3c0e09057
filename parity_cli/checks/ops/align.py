"""Pairing two long sequences that mostly agree, in close to linear time.

Equal items are paired greedily. At each mismatch, Myers' search for the fewest edits runs only
until the sequences are in step again, so an edit's cost does not grow with their length.
"""

from array import array
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

Keys = list[int]
Pair = tuple[int | None, int | None]

_IN_STEP = 12  # this many equal items in a row end a search
_MOST_EDITS = 96  # a search costs the square of this
_FIRST_WINDOW = 1024


class Run(NamedTuple):
    """Items that pair one to one, from these positions on."""

    baseline: int
    candidate: int
    length: int


def align(
    baseline: Keys, candidate: Keys, likeness: Callable[[int, int], int] = lambda b, c: 0
) -> Iterator[Pair]:
    """Every position of both sides, in order, with its partner or None.

    Where equal keys leave a choice of partner, the greater `likeness` decides.
    """
    # Keys that the other side never has cannot pair, and would only slow the search down.
    shared = set(baseline) & set(candidate)
    ours, theirs = (
        array("q", (at for at, key in enumerate(keys) if key in shared))
        for keys in (baseline, candidate)
    )
    pairs = _pairs(
        [baseline[at] for at in ours],
        [candidate[at] for at in theirs],
        lambda b, c: likeness(ours[b], theirs[c]),
    )
    next_b = next_c = 0
    for b, c in chain(((ours[b], theirs[c]) for b, c in pairs), [(len(baseline), len(candidate))]):
        if (b, c) != (next_b, next_c):
            yield from ((only, None) for only in range(next_b, b))
            yield from ((None, only) for only in range(next_c, c))
        if b < len(baseline):
            yield b, c
        next_b, next_c = b + 1, c + 1


def _pairs(
    baseline: Keys, candidate: Keys, likeness: Callable[[int, int], int]
) -> Iterator[tuple[int, int]]:
    ends = len(baseline), len(candidate)
    runs = _Aligner(baseline, candidate).runs((0, 0), ends, may_leap=True)
    for b, c, length in _slide_gaps([*runs, Run(*ends, 0)], baseline, candidate, likeness):
        yield from zip(range(b, b + length), range(c, c + length), strict=True)


class _Path(NamedTuple):
    """A way through the edit graph, linked backwards. Its last run ends where it has got to."""

    run: Run
    before: "_Path | None"

    @property
    def end(self) -> tuple[int, int]:
        b, c, length = self.run
        return b + length, c + length

    def runs(self) -> list[Run]:
        found = []
        path: _Path | None = self
        while path is not None:
            if path.run.length:
                found.append(path.run)
            path = path.before
        return found[::-1]


class _Aligner:
    def __init__(self, baseline: Keys, candidate: Keys) -> None:
        self._baseline = baseline
        self._candidate = candidate

    def runs(self, at: tuple[int, int], ends: tuple[int, int], *, may_leap: bool) -> list[Run]:
        found: list[Run] = []
        while at[0] < ends[0] and at[1] < ends[1]:
            path, in_step = self._search(at, ends)
            if not in_step and may_leap:
                anchor = self._nearest_anchor(at, ends) or ends
                found += self.runs(at, anchor, may_leap=False)
                at = anchor
            else:
                found += path.runs()
                at = path.end
        return found

    def _run_from(self, b: int, c: int, ends: tuple[int, int]) -> Run:
        baseline, candidate = self._baseline, self._candidate
        length, most = 0, min(ends[0] - b, ends[1] - c)
        while length < most and baseline[b + length] == candidate[c + length]:
            length += 1
        return Run(b, c, length)

    def _search(self, at: tuple[int, int], ends: tuple[int, int]) -> tuple[_Path, bool]:
        """The cheapest path to where the sides are in step, or else the one that got furthest."""
        front = [_Path(self._run_from(*at, ends), None)]
        for _ in range(_MOST_EDITS):
            arrived = [path for path in front if path.run.length >= _IN_STEP or path.end == ends]
            if arrived:
                return max(arrived, key=lambda path: sum(path.end)), True
            front = self._one_edit_further(front, ends)

        def progress(path: _Path) -> tuple[int, int]:
            b, c = path.end
            return b + c, -abs((ends[0] - b) - (ends[1] - c))

        return max(front, key=progress), False

    def _one_edit_further(self, front: list[_Path], ends: tuple[int, int]) -> list[_Path]:
        furthest: dict[int, tuple[int, _Path]] = {}  # by diagonal
        for path in front:
            b, c = path.end
            for next_b, next_c in ((b + 1, c), (b, c + 1)):
                rival = furthest.get(next_b - next_c)
                if next_b <= ends[0] and next_c <= ends[1] and (not rival or rival[0] < next_b):
                    furthest[next_b - next_c] = next_b, path
        return [
            _Path(self._run_from(b, b - diagonal, ends), path)
            for diagonal, (b, path) in furthest.items()
        ]

    def _nearest_anchor(self, at: tuple[int, int], ends: tuple[int, int]) -> tuple[int, int] | None:
        """The closest place beyond a long gap at which the sides are in step."""
        window = _FIRST_WINDOW
        while True:
            first_seen: dict[int, int] = {}
            for b, gram in _grams(self._baseline, at[0], min(at[0] + window, ends[0])):
                first_seen.setdefault(gram, b)
            candidate_grams = _grams(self._candidate, at[1], min(at[1] + window, ends[1]))
            shared = [(first_seen[gram], c) for c, gram in candidate_grams if gram in first_seen]
            nearest = min(shared, key=sum, default=None)
            whole = window >= max(ends[0] - at[0], ends[1] - at[1])
            # One near the window's far corner may be beaten by one just outside the window.
            if whole or (nearest and sum(nearest) - sum(at) <= window - _IN_STEP):
                return nearest
            window *= 4


def _grams(keys: Keys, start: int, end: int) -> Iterator[tuple[int, int]]:
    for position in range(start, end - _IN_STEP + 1):
        yield position, hash(tuple(keys[position : position + _IN_STEP]))


def _slide_gaps(
    runs: list[Run], baseline: Keys, candidate: Keys, likeness: Callable[[int, int], int]
) -> Iterator[Run]:
    """Move each gap back over repeated keys, where that pairs items that are more alike.

    Pairing is greedy, so without this an extra call that precedes a call of the same operator
    would take that one's partner.
    """
    current = runs[0]
    for following in runs[1:]:
        old_b, old_c = current.baseline + current.length, current.candidate + current.length
        new_b, new_c = following.baseline, following.candidate
        best = gain = moved = 0
        for back in range(1, current.length + 1):
            if baseline[new_b - back] != candidate[new_c - back]:
                break
            gain += likeness(new_b - back, new_c - back) - likeness(old_b - back, old_c - back)
            if gain > best:
                best, moved = gain, back
        yield current._replace(length=current.length - moved)
        current = Run(new_b - moved, new_c - moved, following.length + moved)
    yield current
