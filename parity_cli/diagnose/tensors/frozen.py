"""A parameter that never moved, seen in two saved copies, or in one and a traced step."""

import heapq
import math
from collections.abc import Iterator, Sequence
from statistics import median_low

from parity_cli.checks.tensors.evidence import ComparedPair
from parity_cli.diagnose.evidence import SAVED, Evidence
from parity_cli.diagnose.guard import optional
from parity_cli.diagnose.tensors.peers import look_equal, of_same_shape, whole_of
from parity_cli.diagnose.values.suspect import Explanation
from parity_cli.diagnose.values.wording import frozen_since
from parity_cli.model.names import ACT, ACT_GRAD, GRAD
from parity_cli.model.place import Stage
from parity_cli.model.run_curves import CurveEvidence
from parity_cli.model.verdict import Verdict
from parity_cli.numerics.samples import inner_product

_MOST_TESTED = 4
_MOST_ELEMENTS = 1 << 26
_STANDS_OUT = 2  # times the usual gap of an element
_STILL = 0.05  # of the baseline's movement


def unchanged(item: ComparedPair, elsewhere: Sequence[ComparedPair]) -> Explanation | None:
    """This needs the same tensor in another file, of another step."""
    pair, whole = item.pair, whole_of(item)
    if pair.place.stage not in SAVED:
        return None
    for other in of_same_shape(
        item, [other for other in elsewhere if other.pair.name == pair.name]
    ):
        if whole_of(other).candidate != whole.candidate:
            continue
        if whole_of(other).baseline != whole.baseline and look_equal(
            other.pair.candidate, pair.candidate
        ):
            files = [p.sets.file or "the weights" for p in (other.pair, pair)]
            return frozen_since(f"between {files[0]} and {files[1]}")
    return None


def unmoved(
    saved: Sequence[ComparedPair], evidence: Evidence
) -> Iterator[tuple[ComparedPair, Explanation]]:
    """Such a parameter is off by all of its updates, and the others only by a part of theirs."""
    backward = Stage.BACKWARD
    traced = [item for item in evidence.tensors if item.pair.place.stage is backward]
    measured = [item for item in saved if item.is_measured and item.row.elements] if traced else []
    if not measured:
        return
    trace = [item for item in evidence.tensors if item.pair.sets is traced[0].pair.sets]
    known = {item.pair.name: item for item in (*measured, *trace) if item.is_measured}
    usual = median_low(map(_gap, measured))
    failed = (item for item in measured if item.row.verdict is Verdict.FAIL)
    for item in heapq.nlargest(_MOST_TESTED, failed, key=_gap):
        found = None
        with optional():
            found = _sign(item, known, evidence) if _gap(item) > _STANDS_OUT * usual else None
        if found:
            yield item, found


def _gap(item: ComparedPair) -> float:
    whole = whole_of(item)
    return whole.gap_norm / math.sqrt(whole.elements)


def _sign(
    item: ComparedPair, known: dict[str, ComparedPair], evidence: Evidence
) -> Explanation | None:
    gradient = f"{GRAD}{item.pair.name}"
    if any((found.code, found.name) == ("missing_tensor", gradient) for found in evidence.findings):
        return Explanation(
            "frozen",
            "has a gradient in the baseline only, and its saved values differ: "
            "is requires_grad off, or is it detached?",
        )
    if gradient not in known:
        return None
    if _is_as_initialised(item, evidence):
        return frozen_since("from a constant")
    return frozen_since("after the traced step") if _is_as_traced(item, known) else None


def _is_as_initialised(item: ComparedPair, evidence: Evidence) -> bool:
    """A scale that is all ones, or a bias of zeros. Zeros may also be the fault of saving it."""
    whole = whole_of(item)
    if len(item.pair.baseline.shape) != 1 or whole.candidate.spread or not whole.baseline.spread:
        return False
    if whole.candidate_norm:
        return whole.rel_l2 < 0.5
    curves = evidence.result_on(CurveEvidence)
    return bool(evidence.job.noise) and curves is not None and curves.verdict is Verdict.FAIL


def _is_as_traced(item: ComparedPair, known: dict[str, ComparedPair]) -> bool:
    """Where an output y is linear in the parameters p, <dL/dy, y> is the sum of <dL/dp, p>.

    That holds for the values of the traced step, so what saved values leave of it is how far they
    have moved since.
    """
    module, _, kind = item.pair.name.rpartition(".")
    if kind != "weight":
        return False
    output = _products(known, f"{ACT_GRAD}{module}", f"{ACT}{module}")
    weight = _products(known, f"{GRAD}{module}.weight", f"{module}.weight")
    if output is None or weight is None:
        return False
    # The bias has moved on: it was either zero, or near its saved value.
    biases = [(0.0, 0.0), _products(known, f"{GRAD}{module}.bias", f"{module}.bias")]
    for bias in filter(None, biases):
        baseline, candidate = (y - w - b for y, w, b in zip(output, weight, bias, strict=True))
        if abs(candidate) < _STILL * baseline:  # descent makes the baseline's positive
            return True
    return False


def _products(known: dict[str, ComparedPair], first: str, second: str) -> tuple[float, ...] | None:
    """The inner product of two tensors, in the baseline and in the candidate."""
    if first not in known or second not in known:
        return None
    left, right = known[first].pair, known[second].pair
    if left.baseline.shape != right.baseline.shape or left.baseline.elements > _MOST_ELEMENTS:
        return None
    sides = (left.baseline, right.baseline), (left.candidate, right.candidate)
    return tuple(inner_product(*side) for side in sides)
