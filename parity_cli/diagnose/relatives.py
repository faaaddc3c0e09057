"""What a tensor's relation to other tensors shows: swapped, frozen and tied weights that part."""

import heapq
import math
from collections.abc import Iterator, Sequence

import numpy as np

from parity_cli.checks.tensors.evidence import ComparedPair
from parity_cli.diagnose.fit import Match, match_of
from parity_cli.diagnose.samples import QUICK, sample
from parity_cli.diagnose.suspect import Explanation
from parity_cli.model.place import Stage
from parity_cli.model.tensors import StoredTensor
from parity_cli.numerics.measurement import Measurement

_MOST_RIVALS = 24


def _whole(item: ComparedPair) -> Measurement:
    assert item.measured is not None
    return item.measured.whole


def _alike(item: ComparedPair, others: Sequence[ComparedPair]) -> Iterator[ComparedPair]:
    shape = item.pair.baseline.shape
    return (o for o in others if o is not item and o.measured and o.pair.baseline.shape == shape)


def _equal(first: StoredTensor, second: StoredTensor) -> bool:
    return np.array_equal(sample(first, None, QUICK), sample(second, None, QUICK))


def true_owner(
    item: ComparedPair, peers: Sequence[ComparedPair]
) -> tuple[ComparedPair, Match] | None:
    """The baseline's tensor that the candidate holds in this one's place."""
    whole = _whole(item)
    if not whole.candidate.spread or whole.elements < 4:  # constants are equal by chance
        return None

    def remoteness(other: ComparedPair) -> float:
        return abs(_whole(other).baseline_norm - whole.candidate_norm)

    own, held = (sample(t, None, QUICK) for t in (item.pair.baseline, item.pair.candidate))
    found = []
    for other in heapq.nsmallest(_MOST_RIVALS, _alike(item, peers), key=remoteness):
        match = match_of(held, sample(other.pair.baseline, None, QUICK), own)
        if match and remoteness(other) < 0.3 * whole.candidate_norm:
            found.append((other, match))
            if not match.rest:
                break
    return min(found, key=lambda pair: pair[1].rest, default=None)


def swapped_with(owner: str, rest: float, misplaced: int = 1) -> Explanation:
    within = f" (to a relative L2 of {rest:.1g})" if rest else ""
    within += f", and is one of {misplaced:,} misplaced tensors" if misplaced > 1 else ""
    return Explanation(
        code="swapped",
        statement=f"holds the baseline's {owner}{within}: a wrong name, or a local layer number?",
        data={"holds": owner, "residual": rest, "misplaced": misplaced},
    )


def frozen_since(when: str) -> Explanation:
    return Explanation(
        code="frozen",
        statement=f"changes in the baseline {when}, but not in the candidate: "
        "is it missing from the optimizer, or without a gradient?",
    )


def frozen(item: ComparedPair, everything: Sequence[ComparedPair]) -> Explanation | None:
    """This needs the same tensor in another file, of another step."""
    pair, whole = item.pair, _whole(item)
    if pair.place.stage not in (None, Stage.CHECKPOINT):
        return None
    for other in _alike(item, [other for other in everything if other.pair.name == pair.name]):
        if _whole(other).candidate != whole.candidate:
            continue
        if _whole(other).baseline != whole.baseline and _equal(
            other.pair.candidate, pair.candidate
        ):
            files = [p.sets.file or "the weights" for p in (other.pair, pair)]
            return frozen_since(f"between {files[0]} and {files[1]}")
    return None


def untied_from(twin: str, tied_side: str) -> Explanation:
    other = "candidate" if tied_side == "baseline" else "baseline"
    return Explanation(
        code="replica_drift",
        statement=f"is tied to {twin} in the {tied_side}, but not in the {other}: "
        "is the tie lost, or their gradient not reduced?",
        data={"tied_to": twin},
    )


def untied(item: ComparedPair, peers: Sequence[ComparedPair]) -> Explanation | None:
    whole = _whole(item)
    if item.pair.place.stage not in (None, Stage.CHECKPOINT) or not whole.baseline.spread:
        return None
    for other in _alike(item, peers):
        if not math.isclose(_whole(other).baseline.spread, whole.baseline.spread, rel_tol=1e-6):
            continue
        tied = whole.elements >= 16 and _equal(item.pair.baseline, other.pair.baseline)
        if tied and not _equal(item.pair.candidate, other.pair.candidate):
            return untied_from(other.pair.name, "baseline")
    return None
