"""Launching the Triton kernels: a survey reads its tensor once, and allocates next to nothing."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parity_cli.capture.recorder.device.reading import Reading
from parity_cli.capture.recorder.device.transfer import fetch, upload, upload_once
from parity_cli.capture.recorder.regions import Indices
from parity_cli.numerics.sketch import BUCKETS, SIGNS
from parity_cli.numerics.survey import SCAN_LENGTH, Survey

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
ROWS = 4  # blocks of the sketch in a tile
WARPS = 8
PROGRAMS = 1024
LEAST_TILES = 16  # for a program, whose own result would otherwise outweigh what it reads
STRETCH = 1 << 18  # elements whose squares one program sums
_AXES = 4


def _kernels() -> Any:
    from parity_cli.capture.recorder.device import kernels

    return kernels


def _axes(tensor: Tensor) -> list[tuple[int, int]]:
    """Sizes and strides, with neighbours that lie back to back as one."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        if axes and axes[-1][1] == size * stride:
            axes[-1] = (axes[-1][0] * size, stride)
        elif size > 1:
            axes.append((size, stride))
    return axes


def can_survey(reading: Reading) -> bool:
    values, minus = reading.values, reading.minus
    if values.dtype not in FLOATS or type(values) is not Tensor:
        return False
    if minus is not None and (minus.dtype, _axes(minus)) != (values.dtype, _axes(values)):
        return False
    return values.is_contiguous() or len(_axes(values)) <= _AXES


def can_square(tensor: Tensor) -> bool:
    """Its elements must fill a stretch of memory, in any order."""
    if tensor.dtype not in FLOATS or type(tensor) is not Tensor:
        return False
    if tensor.is_contiguous():
        return True
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride)[::-1]).is_contiguous()


def start_survey(reading: Reading, starts: Indices, *, checksum: bool) -> Callable[[], Survey]:
    values, device, scale = reading.values, reading.values.device, reading.scale
    elements = values.numel()
    length = elements // len(starts)
    blocks_in_run = -(-(int((starts % BUCKETS).max()) + length) // BUCKETS)
    blocks = blocks_in_run * len(starts)
    tiles = max(LEAST_TILES, -(-blocks // (ROWS * PROGRAMS)))
    programs = -(-blocks // (ROWS * tiles))
    axes = [] if values.is_contiguous() else _axes(values)
    sizes, strides = zip(*[(1, 0)] * (_AXES - len(axes)), *axes, strict=True)
    if isinstance(scale, Tensor):
        scale = scale.to(device)
    elif scale is not None:
        scale = values.new_full((), scale, dtype=torch.promote_types(values.dtype, torch.float32))
    scans = torch.empty((programs, SCAN_LENGTH), dtype=torch.float64, device=device)
    with _selected(device):
        _kernels().scan[(programs,)](
            *(values, reading.minus, scale, upload_once(starts, device), _signs(device), scans),
            *(length, blocks_in_run, blocks, tiles, *sizes[1:], *strides),
            STRIDED=bool(axes),
            CHECKSUM=checksum,
            ROWS=ROWS,
            num_warps=WARPS,
        )
        if programs > 1:
            parts, scans = scans, torch.empty(SCAN_LENGTH, dtype=torch.float64, device=device)
            _kernels().fold[(1,)](parts, scans, programs, MOST=PROGRAMS, ROWS=16, num_warps=WARPS)
    numbers = fetch(scans, copy=False)
    return lambda: Survey.of_scan(numbers(), elements)


def start_norms(tensors: Sequence[Tensor]) -> Callable[[], list[float]]:
    """One launch for tensors of one device and dtype, none of them empty."""
    first = tensors[0]
    sizes = np.array([tensor.numel() for tensor in tensors])
    counts = -(-sizes // STRETCH)
    firsts = np.cumsum(counts) - counts
    passed = (np.arange(counts.sum()) - firsts.repeat(counts)) * STRETCH
    addresses = np.array([tensor.data_ptr() for tensor in tensors], np.int64).repeat(counts)
    stretches = np.stack(
        [
            addresses + passed * first.element_size(),
            np.minimum(sizes.repeat(counts) - passed, STRETCH),
        ],
        1,
    )
    out = torch.empty(len(stretches), dtype=torch.float64, device=first.device)
    with _selected(first.device):
        table = upload(stretches, first.device)
        _kernels().squares[(len(stretches),)](first, table, out, WIDTH=2048, num_warps=WARPS)
    numbers = fetch(out, copy=False)
    return lambda: list(map(math.sqrt, np.add.reduceat(numbers(), firsts)))


def _selected(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device, wherever the tensors are."""
    interpreted = device.type == "cpu"
    return nullcontext() if interpreted else getattr(torch, device.type).device(device)


@cache
def _signs(device: torch.device) -> Tensor:
    return torch.from_numpy(SIGNS.astype(np.int8)).to(device)
