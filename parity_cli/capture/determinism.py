"""Making a run repeatable, and taking the global random generators back to an earlier state."""

import os
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from parity_cli.model.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class DeterminismConfig:
    seed: int = 42975
    deterministic_algorithms: bool = True
    allow_tf32: bool = False
    cudnn_benchmark: bool = False
    cublas_workspace_config: str | None = ":4096:8"  # set only where the environment has none

    def __post_init__(self) -> None:
        if not 0 <= self.seed < 2**32:
            raise UsageError(f"The seed must be from 0 to 2**32 - 1, for NumPy, not {self.seed}.")


def apply_determinism(config: DeterminismConfig | None = None) -> None:
    """Seed Python, NumPy and torch, and choose repeatable kernels. Call it before any CUDA work.

    Nothing is undone later. Thread counts, PYTHONHASHSEED and loader workers are left alone.
    """
    config = config or DeterminismConfig()
    if config.cublas_workspace_config is not None:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", config.cublas_workspace_config)
    random.seed(config.seed)
    np.random.seed(config.seed)
    torch.manual_seed(config.seed)  # every device's generator
    torch.backends.cuda.matmul.allow_tf32 = config.allow_tf32
    torch.backends.cudnn.allow_tf32 = config.allow_tf32
    torch.backends.cudnn.benchmark = config.cudnn_benchmark
    torch.use_deterministic_algorithms(config.deterministic_algorithms)


@dataclass(frozen=True, eq=False)
class RNGState:
    """The global generators. A `Generator` object of NumPy or torch is its owner's to save."""

    python: tuple[Any, ...]
    numpy: Any
    torch_cpu: torch.Tensor
    torch_cuda: tuple[torch.Tensor, ...]  # one for each device


def capture_rng_state() -> RNGState:
    """It draws nothing."""
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_available() else ()
    return RNGState(random.getstate(), np.random.get_state(), torch.get_rng_state(), tuple(cuda))


def restore_rng_state(state: RNGState) -> None:
    """The states of CUDA devices that this machine lacks are skipped."""
    random.setstate(state.python)
    np.random.set_state(state.numpy)
    torch.set_rng_state(state.torch_cpu)
    if state.torch_cuda and torch.cuda.is_available():
        torch.cuda.set_rng_state_all(state.torch_cuda[: torch.cuda.device_count()])
