"""A fingerprint of a tensor's values, whatever their order.

It is a sum over the elements, so transposing and reordering keep it, and the fingerprints of
parts add up to that of the whole. Values are first rounded to a `grain`, the coarser dtype of the
two sides, so a cast keeps it too. Equal fingerprints propose a pair. They prove nothing.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from parity_cli.model.tensors import StoredTensor
from parity_cli.numerics.dtypes import Array, decode
from parity_cli.numerics.loading import load
from parity_cli.numerics.views import Box, boxes_of_range, cut

Grain = Literal["float32", "float16", "bfloat16"]
GRAINS: tuple[Grain, ...] = ("float32", "float16", "bfloat16")

_READ = 1 << 19  # elements at a time
_SUMMED = 1 << 16  # so many 16-bit codes add up within 32 bits, and stay in the cache
_MIXER = np.uint32(0x9E3779B1)


class Fingerprint(NamedTuple):
    elements: int
    digest: int


def fused(parts: Iterable[Fingerprint]) -> Fingerprint:
    """That of a tensor which holds all of these."""
    elements, digests = zip(*parts, strict=True)
    return Fingerprint(sum(elements), sum(digests) % 2**64)


def grain_of(*dtypes: str) -> Grain:
    """The grain at which tensors of these dtypes, one cast from the other, look alike."""
    return next((grain for grain in reversed(GRAINS) if grain in dtypes), "float32")


def fingerprint(tensor: StoredTensor, grain: Grain = "float32") -> Fingerprint:
    """`readers.tensors.from_array` makes a StoredTensor of an array. Raises EvidenceError."""
    digest = 0
    for _, stored in _boxes(tensor):
        flat = stored.reshape(-1)
        for start in range(0, len(flat), _SUMMED):
            codes = _codes(flat[start : start + _SUMMED], tensor.dtype, grain)
            digest += int(np.add.reduce(codes, dtype=np.uint32))
            codes *= codes
            digest += int(np.add.reduce(codes, dtype=np.uint32)) << 32
    return Fingerprint(tensor.elements, digest % 2**64)


def slice_digests(tensor: StoredTensor, grain: Grain) -> list[Array]:
    """For each axis, the digest of every slice along it, as uint64."""
    digests = [np.zeros(size, np.uint64) for size in tensor.shape]
    for (corner, shape), stored in _boxes(tensor):
        codes = _codes(stored, tensor.dtype, grain).astype(np.uint64)
        codes += codes * codes << np.uint64(32)
        for axis, (start, size) in enumerate(zip(corner, shape, strict=True)):
            others = tuple(other for other in range(len(shape)) if other != axis)
            digests[axis][start : start + size] += codes.sum(axis=others)
    return digests


def _boxes(tensor: StoredTensor) -> Iterator[tuple[Box, Array]]:
    total, shape = tensor.elements, tensor.shape
    if total <= _READ:
        yield ((0,) * len(shape), shape), load(tensor)
        return
    row = math.prod(shape[1:])
    step = _READ // row * row or _READ
    for start in range(0, total, step):
        for box in boxes_of_range(start, min(start + step, total), shape):
            yield box, load(cut(tensor, *box))


def _codes(stored: Array, dtype: str, grain: Grain) -> Array:
    """16 bits for each value, in a new array of uint32."""
    if dtype == grain != "float32":
        return stored.view(np.uint16).astype(np.uint32)
    with np.errstate(all="ignore"):
        values = decode(stored, dtype).real.astype(np.float32, copy=False)
        if grain == "float16":
            return values.astype(np.float16).view(np.uint16).astype(np.uint32)
    bits = values.view(np.uint32)
    if grain == "float32":
        codes: Array = bits * _MIXER
    else:  # to nearest, ties to even
        codes = bits >> 16
        codes &= 1
        codes += bits
        codes += 0x7FFF
    codes >>= 16
    return codes
