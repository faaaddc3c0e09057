"""Surveying torch tensors where they are. An accelerator is not waited for until the step ends."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from operator import itemgetter
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from parity_cli.capture.recorder.device import fused, portable, transfer, trust
from parity_cli.capture.recorder.device.reading import Reading, Scale
from parity_cli.capture.recorder.regions import Region
from parity_cli.numerics.survey import Survey, chunks, survey, total

PendingSurvey = Callable[[], Survey]
_LEAST_FOR_A_THREAD = 1 << 18


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide our work from autograd, op traces and selective checkpointing."""
    with torch.no_grad(), _disable_current_modes():
        yield


def real(tensor: Tensor) -> Tensor:
    """Real numbers, on a device that has float64."""
    tensor = tensor.cpu() if tensor.device.type in transfer.WITHOUT_FLOAT64 else tensor
    tensor = tensor.resolve_conj().resolve_neg()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def start_part_survey(reading: Reading, region: Region) -> PendingSurvey:
    parts = [
        start_survey(
            reading if region.flat is None else reading.viewed(itemgetter(stretch)), starts
        )
        for stretch, starts in region.runs()
    ]
    return lambda: total([part() for part in parts])


def start_survey(
    given: Tensor | Reading, starts: NDArray[np.int64], *, checksum: bool = True
) -> PendingSurvey:
    """Read the values as they are now. See `survey` for `starts`."""
    reading = Reading(given) if isinstance(given, Tensor) else given
    starts = 2 * starts if reading.values.is_complex() else starts
    reading = reading.viewed(real)
    if transfer.on_accelerator(reading.values) and reading.values.numel():
        path = fused if trust.surveys(reading, checksum=checksum) else portable
        return cast(PendingSurvey, path.start_survey(reading, starts, checksum=checksum))
    tensor = reading.computed()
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


def start_norms(tensors: Sequence[Tensor], scale: Scale = None) -> Callable[[], list[float]]:
    """L2 norms of `tensor / scale`, summed in float64 so that the sharding does not matter."""
    norms: dict[int, Callable[[], float]] = {}
    together: dict[object, dict[int, Tensor]] = {}
    for index, tensor in enumerate(map(real, tensors)):
        reading = Reading(tensor, scale=scale)
        if not (transfer.on_accelerator(tensor) and tensor.numel()):
            norms[index] = torch.linalg.vector_norm(reading.computed(), dtype=torch.float64).item
        elif trust.squares(tensor):
            together.setdefault((tensor.device, tensor.dtype), {})[index] = tensor
        else:
            norms[index] = portable.start_norm(reading)
    launched = [(list(alike), fused.start_norms([*alike.values()])) for alike in together.values()]
    divisor = None
    if launched and scale is not None:
        divisor = transfer.fetch(torch.as_tensor(scale, dtype=torch.float64))

    def finished() -> list[float]:
        found = {index: norm() for index, norm in norms.items()}
        factor = 1.0 if divisor is None else float(divisor()[0])
        for indices, pending in launched:
            found |= {index: norm / factor for index, norm in zip(indices, pending(), strict=True)}
        return [found[index] for index in range(len(found))]

    return finished
