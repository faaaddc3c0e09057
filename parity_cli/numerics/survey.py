"""Everything that a probe keeps of a tensor, taken in one pass and added up over shards.

`_checksum.c` does the work for arrays in main memory. `scan` does the same with array operations,
where the extension is missing or an accelerator cannot run the Triton kernel.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parity_cli.numerics.backend import VARIANTS
from parity_cli.numerics.checksum import MODULUS, mix
from parity_cli.numerics.sketch import BUCKETS, SIGNS, bucket_and_sign

try:
    from parity_cli.numerics import _checksum
except ImportError:
    _checksum = None  # type: ignore[assignment]

# A scan is one float64 vector, so that many leave an accelerator in one copy. The sketch follows.
_SUM, _SQUARES, _MIN, _MAX, _ZEROS, _INFINITIES, _LOWEST_BIT, _CHECKSUM, _SKETCH = range(9)
SCAN_LENGTH = _SKETCH + BUCKETS
_LEADING_BIT = 1 << 52
_CHUNK = 1 << 14


@dataclass(frozen=True, slots=True)
class Survey:
    """Infinities count as zero, except in `checksum` and `infinities`. NaN spreads to the sums."""

    elements: int = 0
    sum: float = 0.0
    squares: float = 0.0
    min: float = math.inf
    max: float = -math.inf
    zeros: int = 0
    infinities: int = 0
    precision_bits: int = 1  # the longest significand: at most 8 fits bfloat16
    checksum: int = 0  # the same for -0 and +0, for all NaNs, and for a value in any dtype
    sketch: NDArray[np.float64] = field(default_factory=lambda: np.zeros(BUCKETS))

    @classmethod
    def of_scan(cls, scanned: NDArray[np.float64], elements: int) -> "Survey":
        figures = scanned[:_CHECKSUM].tolist()
        return cls(
            elements=elements,
            sum=figures[_SUM],
            squares=figures[_SQUARES],
            min=figures[_MIN],
            max=figures[_MAX],
            zeros=int(figures[_ZEROS]),
            infinities=int(figures[_INFINITIES]),
            precision_bits=54 - int(figures[_LOWEST_BIT]).bit_length(),
            checksum=int(scanned.view(np.uint64)[_CHECKSUM]),
            sketch=scanned[_SKETCH:],
        )

    @property
    def l2(self) -> float:
        return math.sqrt(self.squares)

    def keyed(self, key: int) -> "Survey":
        """As if the tensor lay at a place of its own, named by `key`, inside a larger one."""
        words = np.array([self.checksum, key % MODULUS], np.uint64).view(np.int64)
        checksum = int(mix(words[:1], words[1:])[0]) % MODULUS if self.checksum else 0
        turn = int(mix(0, words[1:])[0])
        signs = np.where(mix(turn, np.arange(BUCKETS, dtype=np.int64)) < 0, -1, 1)
        return replace(self, checksum=checksum, sketch=np.roll(self.sketch * signs, turn % BUCKETS))

    def __add__(self, other: "Survey") -> "Survey":
        """Of two parts of one tensor."""
        spoilt = math.isnan(self.squares + other.squares)
        return Survey(
            elements=self.elements + other.elements,
            sum=self.sum + other.sum,
            squares=self.squares + other.squares,
            min=math.nan if spoilt else min(self.min, other.min),
            max=math.nan if spoilt else max(self.max, other.max),
            zeros=self.zeros + other.zeros,
            infinities=self.infinities + other.infinities,
            precision_bits=max(self.precision_bits, other.precision_bits),
            checksum=(self.checksum + other.checksum) % MODULUS,
            sketch=self.sketch + other.sketch,
        )


def total(surveys: Sequence[Survey]) -> Survey:
    return reduce(Survey.__add__, surveys) if surveys else Survey()


def survey(values: NDArray[Any], starts: NDArray[np.int64] | None = None) -> Survey:
    """Survey a whole array, or a part of a tensor.

    A part is cut into as many equal runs as there are `starts`, and each start is the flat index
    in the whole tensor of its run's first element. uint16 stands for the bits of bfloat16.
    """
    if values.size == 0:
        return Survey()
    starts = np.zeros(1, np.int64) if starts is None else starts
    if values.dtype not in (np.float32, np.float64, np.uint16):
        values = values.astype(np.float64)
    runs = np.ascontiguousarray(values).reshape(len(starts), -1)
    if _checksum is None or not VARIANTS:
        return _survey_in_numpy(runs, starts)
    scanned = np.empty(SCAN_LENGTH)
    _checksum.scan(runs, runs.itemsize, starts, SIGNS, scanned)
    return Survey.of_scan(scanned, runs.size)


def _survey_in_numpy(runs: NDArray[Any], starts: NDArray[np.int64]) -> Survey:
    if runs.dtype == np.uint16:
        runs = (runs.astype(np.uint32) << 16).view(np.float32)
    parts = []
    with np.errstate(all="ignore"):
        for rows, columns in chunks(*runs.shape, size=_CHUNK):
            values = runs[rows, columns].astype(np.float64).ravel()
            index = starts[rows, None] + np.arange(columns.start, columns.stop)
            scanned = scan(np, values, index.ravel(), SIGNS, _add_to_buckets)
            parts.append(Survey.of_scan(scanned, values.size))
    return total(parts)


def _add_to_buckets(buckets: NDArray[np.int64], values: NDArray[np.float64]) -> Any:
    return np.bincount(buckets, values, BUCKETS)


def chunks(rows: int, columns: int, *, size: int) -> Iterator[tuple[slice, slice]]:
    """Cover a matrix with rectangles of at most `size` elements."""
    height = max(1, size // columns)
    for row in range(0, rows, height):
        for column in range(0, columns, size):
            yield slice(row, row + height), slice(column, min(column + size, columns))


def scan(
    xp: Any,
    values: Any,
    index: Any,
    signs: Any,
    add_to_buckets: Callable[[Any, Any], Any],
    *,
    checksum: bool = True,
) -> Any:
    """Scan flat float64 `values` at their int64 `index`, where `xp` is NumPy or torch."""
    values = xp.where(xp.isnan(values), math.nan, values + 0.0)
    bits = values.view(xp.int64)
    significands = bits | _LEADING_BIT
    infinite = xp.isinf(values)
    finite = xp.where(infinite, 0.0, values)
    figures = (finite.sum(), (finite * finite).sum(), finite.min(), finite.max())
    counts = ((values == 0).sum(), infinite.sum(), (significands & -significands).min())
    buckets, positions = bucket_and_sign(index)
    terms = mix(bits, index) if checksum else xp.zeros_like(bits[:1])
    return xp.concatenate(
        [
            xp.stack(figures),
            xp.asarray(xp.stack(counts), dtype=xp.float64),
            terms.sum().reshape(1).view(xp.float64),
            add_to_buckets(buckets, finite * signs[positions]),
        ]
    )
