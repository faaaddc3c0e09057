"""Which sequences stand against each other, and whether they are the same tokens."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, compress, zip_longest
from typing import Any

import numpy as np
from msgspec import Struct

from parity_cli.model.finding import Finding, blocked
from parity_cli.model.logprobs import Scored
from parity_cli.model.report import MAX_LISTED_FINDINGS
from parity_cli.model.run_curves import Mask, Steps, Values
from parity_cli.model.sides import SIDES
from parity_cli.model.wording import count

Streams = tuple[Iterator[Scored], Iterator[Scored]]
_SAME_SAMPLES = "score the very same sampled tokens on both sides"


class Pair(Struct, frozen=True, gc=False):
    """The counted tokens of one sequence."""

    name: str
    baseline: Values
    candidate: Values
    positions: Steps | None  # in the baseline's row; None where all of it counts
    tokens: list[Any] | None

    def position(self, index: int) -> int:
        return index if self.positions is None else int(self.positions[index])


@dataclass
class Pairing:
    findings: list[Finding] = field(default_factory=list)
    unlisted: int = 0
    notes: dict[str, None] = field(default_factory=dict)

    def pairs(self, streams: Streams, file: str) -> Iterator[Pair]:
        """Sequences that come in another order wait in memory for their partner."""
        rows = zip_longest(*streams)
        first = next(rows, (None, None))
        by_id = all(scored is not None and scored.id is not None for scored in first)
        self.notes[f"sequences were paired by {'id' if by_id else 'position'}"] = None
        waiting: tuple[dict[str, Scored], ...] = ({}, {})
        seen: Counter[tuple[int, str | None]] = Counter()
        for index, row in enumerate(chain([first], rows)):
            for side, scored in enumerate(row):
                if scored is None:
                    continue
                name = str(index)
                if by_id:  # several samples of one prompt share its id
                    seen[side, scored.id] += 1
                    again = seen[side, scored.id]
                    name = f"{scored.id}#{again}" if again > 1 else str(scored.id)
                if (other := waiting[1 - side].pop(name, None)) is None:
                    waiting[side][name] = scored
                    continue
                both = (other, scored) if side else (scored, other)
                if pair := self._lined_up(f"{file}:{name}" if file else name, *both):
                    yield pair
        for role, lone in zip(SIDES, waiting, strict=True):
            if lone:
                name = next(iter(lone))
                problem = f"is only in the {role}, which has {count(len(lone), 'such sequence')}"
                self._block(f"{file}:{name}" if file else name, None, problem)

    def _lined_up(self, name: str, baseline: Scored, candidate: Scored) -> Pair | None:
        ours, theirs = baseline.mask, candidate.mask
        unmasked = [side for side in (baseline, candidate) if side.mask is None]
        if (
            len(unmasked) == 1
            and unmasked[0].padded
            and len(baseline.values) == len(candidate.values)
        ):
            ours = theirs = theirs if ours is None else ours
            self.notes["one side has no mask, so the other's served for both"] = None
        tokens, others = _kept(baseline.tokens, ours), _kept(candidate.tokens, theirs)
        values = _counted(baseline.values, ours), _counted(candidate.values, theirs)
        if baseline.float32 != candidate.float32:  # text may spell a float32 in its fewest digits
            values = _as_float32(values[0]), _as_float32(values[1])
        pair = Pair(name, *values, None if ours is None else np.flatnonzero(ours), tokens)
        if not (tokens and others and isinstance(tokens[0], str) == isinstance(others[0], str)):
            tokens = others = []
        sizes = len(pair.baseline), len(pair.candidate)
        if (
            at := _masks_part_at(ours, theirs, vouched=bool(tokens) and tokens == others)
        ) is not None:
            self._block(name, at, "has another mask in the candidate")
        elif (at := _lists_part_at(tokens, others)) is not None:
            problem = (
                f"has token {tokens[at]!r} in the baseline and {others[at]!r} in the candidate"
            )
            self._block(name, pair.position(at), problem)
        elif sizes[0] != sizes[1]:
            problem = (
                f"has {count(sizes[0], 'token')} in the baseline and {sizes[1]:,} in the candidate"
            )
            self._block(name, pair.position(min(sizes) - 1) + 1 if min(sizes) else 0, problem)
        elif sizes[0]:
            if not tokens:
                self.notes["token ids not verified: both sides must give ids, or both text"] = None
            return pair
        return None

    def _block(self, name: str, position: int | None, problem: str) -> None:
        if len(self.findings) >= MAX_LISTED_FINDINGS:
            self.unlisted += 1
            return
        where = f"sequence {name}" + ("" if position is None else f", at position {position},")
        data = {"sequence": name, "position": position}
        self.findings.append(
            blocked("sequences_differ", f"{where} {problem}", _SAME_SAMPLES, name=name, data=data)
        )


def _counted(values: Values, mask: Mask | None) -> Values:
    return values if mask is None else values[mask]


def _as_float32(values: Values) -> Values:
    return values.astype(np.float32).astype(np.float64)


def _kept(tokens: list[Any] | None, mask: Mask | None) -> list[Any] | None:
    return tokens if tokens is None or mask is None else list(compress(tokens, mask.tolist()))


def _lists_part_at(ours: list[Any], theirs: list[Any]) -> int | None:
    if ours == theirs:
        return None
    return next((at for at, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), None)


def _masks_part_at(ours: Mask | None, theirs: Mask | None, *, vouched: bool) -> int | None:
    """Padding may be on the other end, where the rows' widths or the token ids show that."""
    if ours is None or theirs is None:
        return None
    start = 0
    if vouched or len(ours) != len(theirs):
        start = int(ours.argmax()) if len(ours) else 0
        ours, theirs = np.trim_zeros(ours), np.trim_zeros(theirs)
    shared = min(len(ours), len(theirs))
    differing = np.flatnonzero(ours[:shared] != theirs[:shared])
    return start + int(differing[0]) if len(differing) else None
