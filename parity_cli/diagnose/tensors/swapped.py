"""A tensor that holds another of the baseline's: swapped."""

import heapq
from collections.abc import Sequence

from parity_cli.checks.tensors.evidence import ComparedPair
from parity_cli.diagnose.tensors.peers import glance, of_same_shape, whole_of
from parity_cli.diagnose.values.fit import Match, match_of

_MOST_RIVALS = 24


def true_owner(
    item: ComparedPair, peers: Sequence[ComparedPair]
) -> tuple[ComparedPair, Match] | None:
    """The baseline's tensor that the candidate holds in this one's place."""
    whole = whole_of(item)
    if not whole.candidate.spread or whole.elements < 4:  # constants are equal by chance
        return None

    norm = whole.candidate_norm

    def remoteness(other: ComparedPair) -> float:
        return abs(other.figure("baseline_norm") - norm)

    own, held = (glance(t) for t in (item.pair.baseline, item.pair.candidate))
    found = []
    for other in heapq.nsmallest(_MOST_RIVALS, of_same_shape(item, peers), key=remoteness):
        match = match_of(held, glance(other.pair.baseline), own)
        if match and remoteness(other) < 0.3 * norm:
            found.append((other, match))
            if not match.rest:
                break
    return min(found, key=lambda pair: pair[1].rest, default=None)
