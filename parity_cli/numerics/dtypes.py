"""How each dtype is held in memory, and how its values are decoded."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parity_cli.model.tensors import DTYPE_BITS

Array = NDArray[Any]


@cache
def item_bytes(dtype: str) -> int:
    """Of a loaded element. One of under 8 bits is unpacked into a byte."""
    return max(1, DTYPE_BITS[dtype] // 8)


def _is_extended(dtype: str) -> bool:
    return dtype.startswith(("bfloat", "float8", "float4"))


@cache
def storage(dtype: str) -> np.dtype[Any]:
    """The NumPy dtype of loaded elements: plain bits, where NumPy lacks the dtype itself."""
    return np.dtype(f"u{item_bytes(dtype)}" if _is_extended(dtype) or dtype == "bool" else dtype)


@cache
def byte_values(dtype: str) -> NDArray[np.float32]:
    """The value of each of the 256 bytes, for a dtype of at most 8 bits."""
    codes = np.arange(256, dtype=np.uint8)
    if dtype == "bool":
        return codes.clip(max=1).astype(np.float32)
    if not _is_extended(dtype):
        return codes.view(dtype).astype(np.float32)
    import ml_dtypes

    return np.asarray(codes.view(getattr(ml_dtypes, dtype)), np.float32)


def decode(stored: Array, dtype: str) -> Array:
    """The same values in a NumPy dtype: float32 for bfloat16 and the narrower floats."""
    if dtype == "bool":
        return np.asarray(stored != 0)
    if dtype == "bfloat16":
        bits = stored.astype(np.uint32)
        bits <<= 16
        return bits.view(np.float32)
    return np.asarray(byte_values(dtype)[stored]) if _is_extended(dtype) else stored
