"""Metrics that need more than the one measurement: on the rows of logits, and on masks."""

from collections.abc import Callable

import numpy as np

from parity_cli.numerics.dtypes import Array

Ratio = tuple[float, float]  # a sum, and what it is divided by; those of parts add up

_CHUNK = 1 << 17


def _has_nan(b: Array, c: Array) -> Array:
    return np.asarray((b != b).any(axis=1) | (c != c).any(axis=1))


def _argmax_agreement(b: Array, c: Array, top_k: int) -> Ratio:
    agree = (b.argmax(axis=1) == c.argmax(axis=1)) & ~_has_nan(b, c)
    return int(np.count_nonzero(agree)), len(b)


def _top(rows: Array, k: int) -> Array:
    """Marks the k largest of each row. Ties go to the lowest index."""
    least = np.partition(rows, -k, axis=1)[:, [-k]]
    above, tied = rows > least, rows == least
    room = k - above.sum(axis=1, keepdims=True)
    return np.asarray(above | (tied & (tied.cumsum(axis=1) <= room)))


def _topk_overlap(b: Array, c: Array, top_k: int) -> Ratio:
    k = min(top_k, b.shape[1])
    shared = (_top(b, k) & _top(c, k))[~_has_nan(b, c)]
    return int(np.count_nonzero(shared)), k * len(b)


def _log_softmax(rows: Array) -> Array:
    shifted = rows.astype(np.float64)
    shifted -= shifted.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def _kl_divergence(b: Array, c: Array, top_k: int) -> Ratio:
    """KL(softmax(b) || softmax(c)) in nats, averaged over the rows."""
    log_b, log_c = _log_softmax(b), _log_softmax(c)
    terms = np.where(log_b == -np.inf, 0.0, np.exp(log_b) * (log_b - log_c))
    by_row = np.where((b == c).all(axis=1), 0.0, terms.sum(axis=1))
    return float(np.maximum(by_row, 0.0).sum()), len(b)


def _mask_iou(b: Array, c: Array, top_k: int) -> Ratio:
    in_b, in_c = b != 0, c != 0
    return int(np.count_nonzero(in_b & in_c)), int(np.count_nonzero(in_b | in_c))


ROW_METRICS = ("argmax_agreement", "topk_overlap", "kl_divergence")
RATIO_METRICS: dict[str, Callable[[Array, Array, int], Ratio]] = {
    "argmax_agreement": _argmax_agreement,
    "topk_overlap": _topk_overlap,
    "kl_divergence": _kl_divergence,
    "mask_iou": _mask_iou,
}


def add(first: Ratio, second: Ratio) -> Ratio:
    return first[0] + second[0], first[1] + second[1]


def measure_ratio(metric: str, baseline: Array, candidate: Array, top_k: int) -> Ratio:
    """One of RATIO_METRICS over decoded values, whose last axis holds whole rows."""
    length = baseline.shape[-1] if baseline.ndim else 1
    b, c = (
        (np.abs(values) if values.dtype.kind == "c" else values).reshape(-1, length)
        for values in (baseline, candidate)
    )
    step = max(1, _CHUNK // length)
    total: Ratio = (0, 0)
    with np.errstate(all="ignore"):
        for at in range(0, len(b), step):
            total = add(total, RATIO_METRICS[metric](b[at : at + step], c[at : at + step], top_k))
    return total
