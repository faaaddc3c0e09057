"""Surveys and norms by torch operations, which any device has. They work a chunk at a time."""

import math
from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor

from parity_cli.capture.recorder.device.reading import Reading
from parity_cli.capture.recorder.device.transfer import fetch, upload_once
from parity_cli.capture.recorder.regions import Indices
from parity_cli.numerics.sketch import BUCKETS, SIGNS
from parity_cli.numerics.survey import Survey, scan, total

CHUNK = 1 << 22  # bounds the scratch memory at a few hundred MiB


def _chunks(reading: Reading) -> Iterator[Tensor]:
    """The values in row-major order, whatever their strides."""
    size = reading.values.numel()
    if size <= CHUNK:
        yield reading.computed()
        return
    rows = CHUNK // (size // len(reading.values))
    for first in range(0, len(reading.values), rows or 1):
        index = slice(first, first + rows) if rows else first
        yield from _chunks(reading.viewed(lambda values: values[index]))  # noqa: B023


def start_survey(reading: Reading, starts: Indices, *, checksum: bool) -> Callable[[], Survey]:
    device, length = reading.values.device, reading.values.numel() // len(starts)
    first, passed, scans = upload_once(starts, device), 0, []
    for chunk in _chunks(reading):
        values = chunk.to(torch.float64).flatten()
        places = torch.arange(passed, passed + len(values), device=device)
        index = first[places // length] + places % length
        scanned = scan(torch, values, index, _signs(device), _add_to_buckets, checksum=checksum)
        scans.append((fetch(scanned, copy=False), len(values)))
        passed += len(values)
    return lambda: total([Survey.of_scan(numbers(), size) for numbers, size in scans])


def start_norm(reading: Reading) -> Callable[[], float]:
    norms = [torch.linalg.vector_norm(chunk, dtype=torch.float64) for chunk in _chunks(reading)]
    parts = [fetch(norm, copy=False) for norm in norms]
    return lambda: math.hypot(*(part()[0] for part in parts))


@cache
def _signs(device: torch.device) -> Tensor:
    return torch.from_numpy(SIGNS).to(device)


def _add_to_buckets(buckets: Tensor, values: Tensor) -> Tensor:
    return values.new_zeros(BUCKETS).index_add_(0, buckets, values)
