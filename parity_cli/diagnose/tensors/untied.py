"""Weights that are tied in the baseline only: replica_drift."""

import math
from collections.abc import Sequence

from parity_cli.checks.tensors.evidence import ComparedPair
from parity_cli.diagnose.evidence import SAVED
from parity_cli.diagnose.tensors.peers import look_equal, of_same_shape, whole_of
from parity_cli.diagnose.values.suspect import Explanation
from parity_cli.diagnose.values.wording import untied_from


def untied(item: ComparedPair, peers: Sequence[ComparedPair]) -> Explanation | None:
    whole = whole_of(item)
    if item.pair.place.stage not in SAVED or not whole.baseline.spread:
        return None
    for other in of_same_shape(item, peers):
        if not math.isclose(whole_of(other).baseline.spread, whole.baseline.spread, rel_tol=1e-6):
            continue
        tied = whole.elements >= 16 and look_equal(item.pair.baseline, other.pair.baseline)
        if tied and not look_equal(item.pair.candidate, other.pair.candidate):
            return untied_from(other.pair.name, "baseline")
    return None
