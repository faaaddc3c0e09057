"""The metrics that gates use, as functions of a baseline and a candidate of equal shape.

Each is NaN for empty tensors. The numeric ones are NaN where either side is not finite, except
for an infinity that both hold.
"""

from typing import Any

from parity_cli.checks.tensors.evidence import Pair, SetPair
from parity_cli.checks.tensors.limits import request_for
from parity_cli.model.errors import EvidenceError, UsageError, suggest
from parity_cli.model.place import Place
from parity_cli.model.tensors import TensorSet
from parity_cli.numerics.engine import measure_pairs
from parity_cli.numerics.request import Measured
from parity_cli.readers.tensors import from_array
from parity_cli.terms.limits import Standard
from parity_cli.terms.tensors import METRIC_DIRECTIONS, MetricBound, TensorLimit

ERROR_STATS = ("max_abs", "mean_abs", "rel_l2")
_NO_FILE = TensorSet(label="", format="memory", tensors={})


def require_measured(metric: str) -> None:
    if metric not in METRIC_DIRECTIONS:
        raise UsageError(
            f"parity does not compute {metric!r}; a report takes its value by add_value. "
            f"{suggest(metric, METRIC_DIRECTIONS)}"
        )


def limit_for(
    metric: str, *, axis: int = -1, top_k: int = TensorLimit.top_k, mask: object = None
) -> TensorLimit:
    """A limit that makes the engine measure `metric`. Its threshold means nothing."""
    require_measured(metric)
    if (metric == "masked_pcc") != (mask is not None) or top_k < 1:
        raise UsageError("masked_pcc and a mask go together, and top_k must be at least 1.")
    stored = None if mask is None else from_array(mask, "the mask")
    bounds = (MetricBound(metric, 0.0),)
    return TensorLimit(source=metric, bounds=bounds, axis=axis, top_k=top_k, mask=stored)


def measure_pair(pair: Pair, limit: TensorLimit) -> Measured:
    standard = Standard(limit=limit, declared=True, allow_cast=True, equal_nan=False)
    [measured] = measure_pairs([request_for(pair, standard)])
    if isinstance(measured, EvidenceError):
        raise measured
    return measured


def _measure(baseline: object, candidate: object, limit: TensorLimit) -> Measured:
    ours, theirs = from_array(baseline, "the baseline"), from_array(candidate, "the candidate")
    if ours.shape != theirs.shape:
        raise UsageError(f"The shapes differ: {list(ours.shape)} and {list(theirs.shape)}.")
    pair = Pair(
        name="the tensor",
        place=Place(),
        baseline=ours,
        candidate=theirs,
        baseline_name="",
        candidate_name="",
        sets=SetPair(_NO_FILE, _NO_FILE),
    )
    return measure_pair(pair, limit)


def _metric(name: str, baseline: object, candidate: object, **options: Any) -> float:
    return _measure(baseline, candidate, limit_for(name, **options)).metric(name)


def pcc(baseline: object, candidate: object) -> float:
    """Pearson's correlation: exactly 1 for equal tensors, and otherwise 0 if one is constant."""
    return _metric("pcc", baseline, candidate)


def masked_pcc(baseline: object, candidate: object, mask: object) -> float:
    """`pcc` of the elements where `mask`, broadcast to their shape, is not zero."""
    return _metric("masked_pcc", baseline, candidate, mask=mask)


def cosine(baseline: object, candidate: object) -> float:
    return _metric("cosine", baseline, candidate)


def argmax_agreement(baseline: object, candidate: object, axis: int = -1) -> float:
    """The share of rows with the same largest entry. A row with NaN disagrees."""
    return _metric("argmax_agreement", baseline, candidate, axis=axis)


def topk_overlap(baseline: object, candidate: object, top_k: int = 5, axis: int = -1) -> float:
    """The share of each row's `top_k` largest entries that both sides have."""
    return _metric("topk_overlap", baseline, candidate, top_k=top_k, axis=axis)


def kl_divergence(baseline: object, candidate: object, axis: int = -1) -> float:
    """KL(softmax(baseline) || softmax(candidate)) in nats, averaged over the rows."""
    return _metric("kl_divergence", baseline, candidate, axis=axis)


def label_agreement(baseline: object, candidate: object) -> float:
    """The share of equal elements."""
    return _metric("label_agreement", baseline, candidate)


def mask_iou(baseline: object, candidate: object) -> float:
    """Intersection over union of what is not zero; 1 if all is zero."""
    return _metric("mask_iou", baseline, candidate)


def max_abs(baseline: object, candidate: object) -> float:
    return _metric("max_abs", baseline, candidate)


def mean_abs(baseline: object, candidate: object) -> float:
    return _metric("mean_abs", baseline, candidate)


def rel_l2(baseline: object, candidate: object) -> float:
    """The L2 norm of the difference, over that of the baseline."""
    return _metric("rel_l2", baseline, candidate)


def error_stats(baseline: object, candidate: object) -> dict[str, float]:
    """`max_abs`, `mean_abs` and `rel_l2`, from one pass."""
    measured = _measure(baseline, candidate, limit_for("rel_l2"))
    return {name: measured.metric(name) for name in ERROR_STATS}
