"""Tensors as readers describe them: where the bytes are, not the bytes.

Records that exist once for each tensor are `gc=False`, here and in the engine. They form no
cycles, and searching them for any would take as long as measuring a small tensor.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from msgspec import Struct, field

from parity_cli.model.errors import EvidenceError
from parity_cli.model.saved_state import SavedState
from parity_cli.model.source import ByteSource, Location

# Names follow NumPy and ml_dtypes. Elements under 8 bits are packed, low bits first.
DTYPE_BITS = {
    "bool": 8,
    **{f"{kind}{bits}": bits for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    "float16": 16,
    "bfloat16": 16,
    "float32": 32,
    "float64": 64,
    "complex64": 64,
    "complex128": 128,
    **{f"float8_{kind}": 8 for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")},
    "float4_e2m1fn": 4,
}


def dtype_name(dtype: object) -> str:
    """Our name for a dtype of torch, or for its spelling in a file."""
    return str(dtype).removeprefix("torch.")


def is_integer(dtype: str) -> bool:
    return dtype.startswith(("int", "uint", "bool"))


@lru_cache(maxsize=1024)
def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of elements that lie in order."""
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from a box's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


class Piece(Struct, frozen=True, gc=False):
    """A box of a tensor. Its element i is `sum(i * strides)` elements after byte `offset`."""

    source: ByteSource
    offset: int
    length: int  # bytes from `offset` to the end of the last element
    corner: tuple[int, ...]  # of the box, in the whole tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements, never negative
    big_endian: bool = False
    conjugate: bool = False
    negate: bool = False


class StoredTensor(Struct, frozen=True, gc=False):
    """A whole logical tensor. Its pieces tile it exactly and lie inside their sources."""

    dtype: str
    shape: tuple[int, ...]
    pieces: tuple[Piece, ...]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


class TensorSet(Struct, frozen=True, kw_only=True):
    """The content of one tensor file or checkpoint, under flat dotted names."""

    label: str
    format: str
    tensors: dict[str, StoredTensor]
    values: dict[str, Any] = {}  # other leaves: None, bool, int, float, str, bytes
    # Names that exist but cannot be read: a lost shard, an uninterpreted object.
    unreadable: dict[str, EvidenceError] = {}
    problems: list[EvidenceError] = []  # damage that may hide further names
    aliases: dict[str, str] = {}  # dropped tied name -> the name that was kept
    ordered: bool = False  # whether `tensors` is in execution order
    step: int | None = None
    metadata: dict[str, Any] = {}
    notes: list[str] = []
    state: SavedState = field(default_factory=SavedState)
    folder: Location | None = None  # where a config of the model would lie

    @property
    def names(self) -> list[str]:
        return [*self.tensors, *self.values, *self.unreadable]
