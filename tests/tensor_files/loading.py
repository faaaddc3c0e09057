"""A slow, plain reading of what the readers describe, to hold against the real libraries."""

import math

import ml_dtypes
import numpy as np

from parity_cli.readers.stores.locate import locate
from parity_cli.readers.tensors import read_tensors


def read(path):
    return read_tensors(locate(path))


def as_array(tensor):
    dtype = np.dtype(getattr(ml_dtypes, tensor.dtype, tensor.dtype))
    whole = np.zeros(tensor.shape, dtype)
    for piece in tensor.pieces:
        if not math.prod(piece.shape):
            continue
        flat = np.frombuffer(piece.source.read(piece.offset, piece.length), np.uint8)
        if tensor.dtype == "float4_e2m1fn":
            flat = np.stack([flat & 0xF, flat >> 4], axis=1).reshape(-1)
        flat = flat.view(dtype).byteswap() if piece.big_endian else flat.view(dtype)
        strides = [stride * dtype.itemsize for stride in piece.strides]
        values = np.ndarray(piece.shape, dtype, flat.view(np.uint8), strides=strides)
        values = values.conj() if piece.conjugate else values
        box = tuple(
            slice(at, at + size) for at, size in zip(piece.corner, piece.shape, strict=True)
        )
        whole[box] = -values if piece.negate else values
    return whole


def content(found):
    """Every name of an undamaged set, with its dtype, shape and bytes, or its value."""
    assert (found.unreadable, found.problems) == ({}, [])
    return found.values | {name: summary(tensor) for name, tensor in found.tensors.items()}


def summary(tensor):
    return tensor.dtype, tensor.shape, as_array(tensor).tobytes()


def torch_summary(tensor):
    import torch

    dense = tensor.detach().resolve_conj().resolve_neg()
    dense = dense.clone(memory_format=torch.contiguous_format).flatten()
    raw = bytes(dense.view(torch.uint8).tolist())
    return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), raw
