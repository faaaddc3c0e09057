"""Sparing the measurement of an input that was measured before, as most are."""

import ctypes
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from parity_cli.capture.ops.tensors import array_at, measure
from parity_cli.model.ops import OpTensor

_KEPT_WHOLE = 2048  # bytes
_WORD = 8


class _Measured(NamedTuple):
    record: OpTensor
    # Foreign code can write without an operator, so the memory is checked again, cheaply.
    read_guard: Callable[[], object]
    guard: object


class Recall:
    def __init__(self) -> None:
        self._by_storage: WeakKeyDictionary[Any, dict[Hashable, _Measured]] = WeakKeyDictionary()

    def forget(self, storage: torch.UntypedStorage | None) -> None:
        if storage is not None:
            self._by_storage.pop(storage, None)

    def measure(self, tensor: torch.Tensor, storage: Any, record: OpTensor, *, anew: bool) -> None:
        start = tensor.data_ptr() if storage is not None and tensor.is_cpu else 0
        if not start or tensor.is_neg() or tensor.is_conj() or tensor.is_quantized:
            measure(tensor, record)
            return
        contiguous = tensor.is_contiguous()
        key = start, record.dtype, tensor.numel() if contiguous else (record.shape, tensor.stride())
        known = self._by_storage.setdefault(storage, {})
        if not anew and (before := known.get(key)) and before.read_guard() == before.guard:
            record.digest, record.summary = before.record.digest, before.record.summary
            record.non_finite = before.record.non_finite
            return
        measure(tensor, record, plain=contiguous and not tensor.is_complex())
        if record.digest and tensor.numel():
            read_guard = _guard(start, tensor.nbytes if contiguous else _extent(tensor))
            known[key] = _Measured(record, read_guard, read_guard())


def _extent(tensor: torch.Tensor) -> int:
    """The bytes from the first element to the end of the last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def _guard(start: int, length: int) -> Callable[[], object]:
    if length <= _KEPT_WHOLE:
        return partial(ctypes.string_at, start, length)
    words = array_at(start, length // _WORD, "u8")
    rest = length % _WORD
    return lambda: (np.add.reduce(words), ctypes.string_at(start + length - rest, rest))
