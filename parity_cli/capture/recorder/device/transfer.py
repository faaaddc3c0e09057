"""Results wait on their device, and all leave it in one copy when the first is asked for."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Numbers = NDArray[np.float64]
WITHOUT_FLOAT64 = ("mps", "xla")


def on_accelerator(tensor: Tensor) -> bool:
    return tensor.device.type != "cpu"


def download(tensor: Tensor) -> Numbers:
    return tensor.cpu().numpy()


class _Parcel:
    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.size = 0
        self.numbers: Numbers | None = None


_open: dict[torch.device, _Parcel] = {}


def fetch(tensor: Tensor, *, copy: bool = True) -> Callable[[], Numbers]:
    """Its elements as they are now, flat. Without `copy`, nobody may change it afterwards."""
    tensor = tensor.cpu() if tensor.device.type in WITHOUT_FLOAT64 else tensor
    flat = tensor.resolve_neg().to(torch.float64, copy=copy).reshape(-1)
    if not on_accelerator(flat):
        return flat.numpy
    parcel = _open.setdefault(device := flat.device, _Parcel())
    place = slice(parcel.size, parcel.size + flat.numel())
    parcel.tensors.append(flat)
    parcel.size = place.stop

    def numbers() -> Numbers:
        if parcel.numbers is None:
            del _open[device]
            parcel.numbers, parcel.tensors = download(torch.cat(parcel.tensors)), []
        return parcel.numbers[place]

    return numbers


def upload(numbers: NDArray[np.int64], device: torch.device) -> Tensor:
    return torch.tensor(numbers, device="cpu").to(device, non_blocking=True)


def upload_once(numbers: NDArray[np.int64], device: torch.device) -> Tensor:
    """Most tensors of a step start at the same few places."""
    return _uploaded(numbers.tobytes(), device)


@lru_cache(maxsize=256)
def _uploaded(data: bytes, device: torch.device) -> Tensor:
    return upload(np.frombuffer(data, np.int64), device)
