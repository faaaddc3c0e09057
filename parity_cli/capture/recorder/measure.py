"""Surveying torch tensors where they are. An accelerator is not waited for until the step ends."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from parity_cli.numerics.sketch import BUCKETS, SIGNS
from parity_cli.numerics.survey import Survey, chunks, scan, survey, total

PendingSurvey = Callable[[], Survey]
_DEVICE_CHUNK = 1 << 22  # bounds the scratch memory at a few hundred MiB
_LEAST_FOR_A_THREAD = 1 << 18
_WITHOUT_FLOAT64 = ("mps", "xla")


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide our work from autograd, op traces and selective checkpointing."""
    with torch.no_grad(), _disable_current_modes():
        yield


def real(tensor: Tensor) -> Tensor:
    """Real numbers, on a device that has float64."""
    tensor = tensor.cpu() if tensor.device.type in _WITHOUT_FLOAT64 else tensor
    tensor = tensor.resolve_conj().resolve_neg()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def start_survey(
    tensor: Tensor, starts: NDArray[np.int64], *, checksum: bool = True
) -> PendingSurvey:
    """Read `tensor` as it is now. See `survey` for `starts`."""
    starts = 2 * starts if tensor.is_complex() else starts
    tensor = real(tensor)
    if tensor.device.type != "cpu" and tensor.numel():
        return start_device_survey(tensor, starts, checksum=checksum)
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.view(torch.uint16)
    elif tensor.dtype not in (torch.float32, torch.float64):
        tensor = tensor.to(torch.float32 if tensor.is_floating_point() else torch.float64)
    done = _survey_on_threads(tensor.cpu().contiguous().numpy(), starts)
    return lambda: done


def _survey_on_threads(values: NDArray[Any], starts: NDArray[np.int64]) -> Survey:
    """As many threads as training uses, so that the Recorder's share of a step stays the same."""
    threads = min(torch.get_num_threads(), values.size // _LEAST_FOR_A_THREAD)
    if threads < 2:
        return survey(values, starts)
    runs = values.reshape(len(starts), -1)
    first, *others = (
        (runs[rows, columns], starts[rows] + columns.start)
        for rows, columns in chunks(*runs.shape, size=-(-runs.size // threads))
    )
    running = [_pool(os.getpid()).submit(survey, *part) for part in others]
    return total([survey(*first), *(future.result() for future in running)])


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, as threads do not survive a fork."""
    return ThreadPoolExecutor(thread_name_prefix="parity")


def start_device_survey(
    tensor: Tensor, starts: NDArray[np.int64], *, checksum: bool = True
) -> PendingSurvey:
    runs = tensor.reshape(len(starts), -1)
    first = torch.from_numpy(starts).to(runs.device, non_blocking=True)
    scans = []
    for rows, columns in chunks(*runs.shape, size=_DEVICE_CHUNK):
        values = runs[rows, columns].to(torch.float64).flatten()
        index = first[rows, None] + torch.arange(columns.start, columns.stop, device=runs.device)
        signs = _signs(runs.device)
        scanned = scan(torch, values, index.flatten(), signs, _add_to_buckets, checksum=checksum)
        scans.append((scanned, values.numel()))
    return lambda: total([Survey.of_scan(found.cpu().numpy(), size) for found, size in scans])


@cache
def _signs(device: torch.device) -> Tensor:
    return torch.from_numpy(SIGNS).to(device)


def _add_to_buckets(buckets: Tensor, values: Tensor) -> Tensor:
    return values.new_zeros(BUCKETS).index_add_(0, buckets, values)


def start_norms(tensors: Sequence[Tensor]) -> Callable[[], list[float]]:
    """L2 norms, summed in float64 so that they do not depend on the sharding."""
    norms = [torch.linalg.vector_norm(real(tensor), dtype=torch.float64) for tensor in tensors]
    if len({norm.device for norm in norms}) == 1:
        return torch.stack(norms).tolist
    return lambda: [norm.item() for norm in norms]
