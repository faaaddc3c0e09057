"""Each build of a kernel must match the CPU's results before its first use, or it gives way."""

import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from parity_cli.capture.recorder.device import fused
from parity_cli.capture.recorder.device.reading import Reading
from parity_cli.numerics.survey import Survey, survey

_EXACT = ("min", "max", "zeros", "infinities", "precision_bits", "checksum")
_STARTS = np.array([3, 2**40 + 255, 2**61])


class Build(NamedTuple):
    """What Triton compiles a kernel anew for."""

    device: torch.device
    dtype: torch.dtype
    survey: bool = False
    strided: bool = False
    minus: bool = False
    scale: bool = False
    checksum: bool = False


_passed: set[Build] = set()
_failed: set[torch.device] = set()


def surveys(reading: Reading, *, checksum: bool) -> bool:
    values = reading.values
    flags = (not values.is_contiguous(), reading.minus is not None, reading.scale is not None)
    build = Build(values.device, values.dtype, True, *flags, checksum)
    return fused.can_survey(reading) and _trusted(build, _check_survey)


def squares(tensor: Tensor) -> bool:
    return fused.can_square(tensor) and _trusted(Build(tensor.device, tensor.dtype), _check_norms)


def _trusted(build: Build, check: Callable[[Build], str | None]) -> bool:
    if build not in _passed and build.device not in _failed:
        try:
            problem = check(build)
        except Exception as error:  # no Triton, no compiler, or a device that it does not know
            problem = f"{type(error).__name__}: {str(error).strip()[-200:]}"
        if problem is None:
            _passed.add(build)
        else:
            _failed.add(build.device)
            warnings.warn(
                f"parity's Triton kernel gives way on {build.device} ({problem}); the same probes "
                "are taken by torch operations, which is much slower, so choose few steps=",
                stacklevel=1,
            )
    return build.device not in _failed


def _sample(dtype: torch.dtype, seed: int) -> Tensor:
    """Enough for several programs, with the values that devices are known to treat differently."""
    values = torch.from_numpy(np.random.default_rng(seed).normal(size=(7001, 3))).to(dtype)
    values[5, 0], values[6, 1], values[7, 2] = 0.0, -0.0, torch.finfo(dtype).tiny / 4
    return values


def _check_survey(build: Build) -> str | None:
    view = Tensor.t if build.strided else Tensor.detach
    for special in (-math.inf, math.nan):
        values = _sample(build.dtype, 0)
        values[100, 1] = special
        minus = _sample(build.dtype, 1) if build.minus else None
        reading = Reading(values, minus, 1024.0 if build.scale else None)
        expected = survey(view(reading.computed()).double().numpy(), _STARTS)
        on_device = reading.viewed(lambda tensor: view(tensor.to(build.device)))
        found = fused.start_survey(on_device, _STARTS, checksum=build.checksum)()
        if (wrong := _first_difference(found, expected, build.checksum)) is not None:
            return f"its {wrong} is wrong for {build.dtype}"
    return None


def _first_difference(found: Survey, expected: Survey, checksum: bool) -> str | None:
    for name in _EXACT if checksum else _EXACT[:-1]:
        if not np.array_equal(getattr(found, name), getattr(expected, name), equal_nan=True):
            return name
    for name in ("sum", "squares", "sketch"):
        if not np.allclose(getattr(found, name), getattr(expected, name), 1e-12, 1e-11, True):
            return name
    return None


def _check_norms(build: Build) -> str | None:
    tensors = [_sample(build.dtype, 0), _sample(build.dtype, 1)[:3]]
    expected = [torch.linalg.vector_norm(tensor.double()).item() for tensor in tensors]
    on_device = [tensor.to(build.device) for tensor in tensors]
    close = np.allclose(fused.start_norms(on_device)(), expected, 1e-12, 0)
    return None if close else f"its norm is wrong for {build.dtype}"
