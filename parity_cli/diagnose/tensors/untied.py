"""Weights that are tied in the baseline only: replica_drift."""

import math
from collections.abc import Sequence

import numpy as np

from parity_cli.checks.tensors.evidence import ComparedPair
from parity_cli.diagnose.evidence import SAVED
from parity_cli.diagnose.tensors.peers import glance, of_same_shape, whole_of
from parity_cli.diagnose.values.suspect import Explanation
from parity_cli.diagnose.values.wording import untied_from


def untied(item: ComparedPair, peers: Sequence[ComparedPair]) -> Explanation | None:
    """`peers` are of the same files."""
    whole = whole_of(item)
    spread, spreads = whole.baseline.spread, item.results.column("baseline_spread")
    if item.pair.place.stage not in SAVED or not spread or whole.elements < 16:
        return None
    near = [peer for peer in peers if math.isclose(spreads[peer.number], spread, rel_tol=1e-6)]
    twins = [other.pair for other in of_same_shape(item, near)]
    if not twins:
        return None
    baseline, candidate = glance(item.pair.baseline), glance(item.pair.candidate)
    for twin in twins:
        tied = np.array_equal(baseline, glance(twin.baseline))
        if tied and not np.array_equal(candidate, glance(twin.candidate)):
            return untied_from(twin.name, "baseline")
    return None
