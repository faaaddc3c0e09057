"""Which memory is uninitialised. Its content differs from run to run, and means nothing."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from parity_cli.capture.ops import private

_END_BYTES = 64


@dataclass
class _Storage:
    written: NDArray[np.bool_] | None = None  # for each byte; None while there is none
    # Its first and last bytes when it was allocated, until an operator writes to it.
    ends: tuple[list[int], list[int]] | None = None


class Memory:
    def __init__(self) -> None:
        self._undefined: WeakKeyDictionary[Any, _Storage] = WeakKeyDictionary()

    def allocated(self, tensor: torch.Tensor) -> None:
        if (storage := storage_of(tensor)) is not None and tensor.numel():
            self._undefined[storage] = _Storage(ends=_ends(storage))

    def scratch(self, tensor: torch.Tensor) -> None:
        """An output that its operator fills only in part."""
        if (storage := storage_of(tensor)) is not None and tensor.numel():
            self._undefined[storage] = _Storage()

    def updated(self, tensor: torch.Tensor) -> None:
        """An operator wrote to elements of the tensor that we cannot name."""
        if (storage := storage_of(tensor)) is not None and storage in self._undefined:
            self._undefined[storage].ends = None

    def overwritten(self, tensor: torch.Tensor, *, defined: bool) -> None:
        storage = storage_of(tensor)
        if storage is None or (defined and storage not in self._undefined):
            return
        if defined and tensor.nbytes == storage.nbytes() and tensor.is_contiguous():
            del self._undefined[storage]
            return
        state = self._undefined.get(storage)
        if state is None or state.written is None or len(state.written) != storage.nbytes():
            state = self._undefined[storage] = _Storage(np.full(storage.nbytes(), state is None))
        assert state.written is not None
        _bytes_of(tensor, state.written)[...] = defined
        if state.written.all():
            del self._undefined[storage]

    def is_defined(self, tensor: torch.Tensor, storage: torch.UntypedStorage | None) -> bool:
        if storage is None:
            return not tensor.is_meta
        if not storage.nbytes():  # FSDP frees storage under its tensors
            return not tensor.numel()
        state = self._undefined.get(storage)
        if state is None or not tensor.numel():
            return True
        if state.ends and all(a != b for a, b in zip(state.ends, _ends(storage), strict=True)):
            del self._undefined[storage]  # filled by a kernel that bypasses the dispatcher
            return True
        if state.written is None or len(state.written) != storage.nbytes():
            return False
        return bool(_bytes_of(tensor, state.written).all())


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """None unless the tensor is plain and dense, and has data."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        return None
    return None if private.is_wrapper(tensor) else tensor.untyped_storage()


def _ends(storage: torch.UntypedStorage) -> tuple[list[int], list[int]]:
    content = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    length = min(_END_BYTES, len(content) // 4)
    return content[:length].tolist(), content[len(content) - length :].tolist()


def _bytes_of(tensor: torch.Tensor, flags: NDArray[np.bool_]) -> NDArray[np.bool_]:
    size = tensor.element_size()
    return np.lib.stride_tricks.as_strided(
        flags[int(tensor.storage_offset()) * size :],
        (*tensor.shape, size),
        (*(stride * size for stride in tensor.stride()), 1),
    )
