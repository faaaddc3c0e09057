"""The digest and summary of a tensor's values."""

import math
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from parity_cli.model.ops import SKETCH_LENGTH, NonFinite, OpTensor, Summary
from parity_cli.numerics.survey import Survey, survey

DIGEST = "splitmix64-sum"
_STORED = np.dtype("<f8")
_WHOLE = np.zeros(1, np.int64)
_EXACT_IN_FLOAT64 = 2**53
# What `survey` reads as it is. uint16 stands for the bits of bfloat16.
_IN_PLACE = {torch.float32: "f4", torch.float64: "f8", torch.bfloat16: "u2"}


def measure(tensor: torch.Tensor, record: OpTensor, *, plain: bool = False) -> None:
    """Fill in the digest and summary, or say that the values could not be read.

    `plain`: the caller knows that `plain_values` would change nothing.
    """
    try:
        dense = tensor if plain else plain_values(tensor)
        found = _survey(dense if dense.dtype in _IN_PLACE else _widened(dense), record)
        if not dense.is_floating_point() and max(-found.min, found.max) >= _EXACT_IN_FLOAT64:
            halves = (
                dense.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.int32)
            )
            record.digest = _hex(survey(as_array(halves.double())))
    except (RuntimeError, TypeError):  # a kind of tensor that cannot be made dense
        record.skipped = "unread"


@lru_cache(maxsize=64, typed=True)  # an optimizer reads the same step count for each parameter
def measure_number(number: Any, path: str) -> OpTensor:
    """A Python result, such as that of `item()`."""
    kinds = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
    dtype = torch.uint64 if type(number) is int and number >= 2**63 else kinds[type(number)]
    record = OpTensor(path=path, dtype=type(number).__name__, shape=())
    measure(torch.tensor(number, dtype=dtype, device="cpu"), record)
    return record


def plain_values(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, real and contiguous in main memory."""
    if tensor.is_nested:
        tensor = torch.cat([part.reshape(-1) for part in tensor.detach().unbind()])
    elif tensor.layout is not torch.strided:
        tensor = tensor.detach().to_dense()
    elif tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.detach().resolve_conj())
    if not (tensor.is_cpu and tensor.is_contiguous()) or tensor.is_neg():
        tensor = tensor.detach().resolve_neg().contiguous().cpu()
    if tensor.numel() and not tensor.data_ptr():
        raise RuntimeError("the tensor has no memory of its own")
    return tensor


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    """`Tensor.numpy` would forbid resizing the storage ever after, which FSDP has to do."""
    if not tensor.numel():
        return np.empty(0)
    return array_at(tensor.data_ptr(), tensor.numel(), _IN_PLACE[tensor.dtype], owner=tensor)


def array_at(address: int, length: int, kind: str, owner: object = None) -> NDArray[Any]:
    interface = {"version": 3, "shape": (length,), "typestr": "=" + kind, "data": (address, True)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    try:
        return tensor.float() if tensor.element_size() <= 2 else tensor.double()
    except RuntimeError:  # packed and opaque dtypes have only their bytes
        return tensor.view(-1).view(torch.uint8).float()


def _survey(tensor: torch.Tensor, record: OpTensor) -> Survey:
    found = survey(as_array(tensor), _WHOLE)
    record.digest = _hex(found)
    if found.infinities or math.isnan(found.squares):
        values = tensor.detach().double()
        finite = values.isfinite()
        where = _hex(survey(as_array(values.masked_fill(finite, 0))))
        record.non_finite = NonFinite(int(values.isnan().sum()), found.infinities, where)
        found = survey(as_array(values.masked_fill(~finite, 0)))
    if found.elements and math.isfinite(found.squares):
        # Each bucket's signs are independent, so sums of buckets are a sketch too.
        sketch = np.add.reduce(found.sketch.reshape(-1, SKETCH_LENGTH)).astype(_STORED, copy=False)
        record.summary = Summary(found.sum, found.l2, found.min, found.max, sketch.tobytes())
    return found


def _hex(found: Survey) -> str:
    return f"{found.checksum:016x}"
