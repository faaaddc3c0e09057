"""A short linear image of a tensor, from which the distance to another is estimated.

Each element is added, with a hashed sign, to one of 256 buckets (a CountSketch). Sign and bucket
depend on the element's index in the whole tensor alone, so the sketches of shards add up. One
hash serves a block of 256 neighbours: it turns the block around the buckets and picks its signs.
"""

import math
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from parity_cli.model.probes import SKETCH_LENGTH
from parity_cli.numerics.backend import VARIANTS
from parity_cli.numerics.checksum import mix

try:
    from parity_cli.numerics import _sketch
except ImportError:
    _sketch = None  # type: ignore[assignment]

BUCKETS = SKETCH_LENGTH
_PATTERNS = 64


def _sign_patterns() -> NDArray[np.float32]:
    """Each pattern comes with its negative, or a constant tensor would not cancel."""
    half = np.where(mix(1, np.arange(_PATTERNS // 2 * BUCKETS, dtype=np.int64)) < 0, -1, 1)
    return np.concatenate([half, -half]).astype(np.float32)


SIGNS = _sign_patterns()


def bucket_and_sign(index: Any) -> tuple[Any, Any]:
    """For int64 indices of NumPy or torch: each one's bucket, and its position in `SIGNS`."""
    hashed = mix(0, index >> 8)
    pattern = hashed & ((_PATTERNS - 1) * BUCKETS)
    return (index + hashed) & (BUCKETS - 1), pattern | (index & (BUCKETS - 1))


def packed(sketch: NDArray[np.float64]) -> bytes:
    """As recordings hold it."""
    return sketch.astype("<f8", copy=False).tobytes()


def unpacked(sketch: bytes) -> NDArray[np.float64]:
    return np.frombuffer(sketch, "<f8")


class Estimate(Struct, frozen=True, gc=False):
    distance: float  # of candidate - baseline, L2
    slope: float | None  # <candidate, baseline> / <baseline, baseline>


def estimate(
    baseline: bytes, candidate: bytes, baseline_l2: float, candidate_l2: float
) -> Estimate:
    """Compare two tensors by their packed sketches and their true norms.

    The candidate is a multiple of the baseline plus a perpendicular rest. Only the rest has to
    come from the sketches, so a change of scale or sign is measured exactly.
    """
    if baseline_l2 == 0:
        return Estimate(candidate_l2, None)
    parts = _sketch.split(baseline, candidate, baseline_l2) if _sketch and VARIANTS else None
    parts = parts or _split(unpacked(baseline), unpacked(candidate), baseline_l2)
    if parts is None:  # a few equal elements can cancel
        distance = max(math.hypot(*unpacked(candidate).tolist()), abs(candidate_l2 - baseline_l2))
        return Estimate(distance, None)
    slope, rest = 1 + parts[0], parts[1]
    ratio = candidate_l2 / baseline_l2
    if rest > ratio:
        rest = ratio
    size = math.sqrt((ratio - rest) * (ratio + rest))
    if rest < size or size < abs(slope):
        slope = math.copysign(size, slope)
    return Estimate(baseline_l2 * math.hypot(slope - 1, rest), slope)


def _split(
    baseline: NDArray[np.float64], candidate: NDArray[np.float64], unit: float
) -> tuple[float, float] | None:
    """The difference as a multiple of the baseline, and the norm of the rest in `unit`s.

    `_sketch.c` leaves to this the sketches whose squares a float64 cannot hold.
    """
    if not (sketch_l2 := math.hypot(*baseline.tolist())):
        return None
    direction, gap = baseline / sketch_l2, (candidate - baseline) / unit
    along = float(gap.dot(direction))
    gap -= along * direction
    return along * unit / sketch_l2, math.sqrt(gap.dot(gap))
