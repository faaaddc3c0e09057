"""What a run was set up with: its config, optimizers, layout and environment."""

import enum
import hashlib
import os
import platform
import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from parity_cli.capture.recorder.shards import layout_of
from parity_cli.capture.recorder.sources.base import Watched
from parity_cli.model.errors import UsageError
from parity_cli.model.recording import OptimizerSettings
from parity_cli.model.urls import without_credentials
from parity_cli.model.version import VERSION
from parity_cli.model.wording import without_addresses
from parity_cli.terms.config_keys import is_secret

_LIBRARIES = ("numpy", "torch", "triton", "transformers", "accelerate", "lightning", "deepspeed")
# Only variables known to bear on numerics are kept: any other might hold a secret.
_VARIABLES = (
    "CUBLAS_WORKSPACE_CONFIG",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "MKL_NUM_THREADS",
    "NCCL_ALGO",
    "NCCL_PROTO",
    "NVIDIA_TF32_OVERRIDE",
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO",
    "OMP_NUM_THREADS",
    "PYTHONHASHSEED",
)


def plain(value: Any) -> Any:
    """As JSON values, without secrets and without what changes from process to process."""
    if isinstance(value, enum.Enum):
        return plain(value.value)
    if isinstance(value, str):
        return without_credentials(value)
    if value is None or isinstance(value, int | float):
        return value
    if (items := _as_mapping(value)) is not None:
        return {
            str(key): "(hidden)" if _is_secret(str(key), item) else plain(item)
            for key, item in items.items()
        }
    if hasattr(value, "tolist") and not isinstance(value, type):
        return plain(value.tolist())
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=repr)
    if isinstance(value, Sequence):
        return list(map(plain, value))
    return plain(without_addresses(str(value)))


def _is_secret(key: str, value: object) -> bool:
    return isinstance(value, str) and is_secret(key)


def _as_mapping(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, type):
        return None
    for method in ("to_dict", "model_dump", "_asdict"):
        if isinstance(found := getattr(value, method, lambda: None)(), Mapping):
            return found
    if is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in fields(value)}
    return vars(value) if type(value).__name__.endswith("Namespace") else None


def plain_config(config: object) -> dict[str, Any]:
    items = {} if config is None else _as_mapping(config)
    if items is None and hasattr(config, "__dict__"):
        names = (name for name in dir(config) if not name.startswith("_"))
        items = {name: value for name in names if not callable(value := getattr(config, name))}
    if items is None:
        raise UsageError(f"config must be a dict or an object of settings, not {config!r}")
    return dict(plain(items))


def optimizer_settings(optimizer: Optimizer, members: list[list[str]]) -> OptimizerSettings:
    """`members` has the names of each group's parameters."""
    groups = [
        plain({**group, "params": names})
        for group, names in zip(optimizer.param_groups, members, strict=True)
    ]
    return OptimizerSettings(kind=type(optimizer).__name__, groups=groups)


def mesh_sizes(watched: list[Watched]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for layout in (layout_of(found.tensor) for found in watched):
        names = layout["mesh_dim_names"] or map(str, range(len(layout["mesh_shape"])))
        sizes.update(zip(names, layout["mesh_shape"], strict=True))
    return sizes


def environment(device: torch.device) -> dict[str, Any]:
    loaded = (name for name in _LIBRARIES if name in sys.modules)
    on_cuda = device.type == "cuda"
    return {
        "python": platform.python_version(),
        "platform": platform.platform(),
        "versions": {"parity": VERSION, "cuda": torch.version.cuda, "hip": torch.version.hip}
        | {name: str(getattr(sys.modules[name], "__version__", None)) for name in loaded},
        "device": torch.cuda.get_device_name(device) if on_cuda else device.type,
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "determinism": {
            "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
            "cudnn_deterministic": torch.backends.cudnn.deterministic,
            "cudnn_benchmark": torch.backends.cudnn.benchmark,
            "matmul_precision": _matmul_precision(),
            "initial_seed": torch.initial_seed(),
        },
        "variables": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # it was set for each backend, through the newer interface
        return str(torch.backends.cuda.matmul.fp32_precision)


def generators_digest(device: torch.device) -> str:
    """Of the CPU's generator and that of the accelerator, from which dropout draws there."""
    states = [torch.get_rng_state()]
    if hasattr(backend := getattr(torch, device.type, None), "get_rng_state"):
        states.append(backend.get_rng_state(device))  # type: ignore[union-attr]
    return hashlib.sha256(b"".join(state.numpy().tobytes() for state in states)).hexdigest()


def peak_memory(device: torch.device) -> tuple[int | None, int | None]:
    """Since the loop last reset it: resetting it here would spoil the loop's own figures."""
    backend = getattr(torch, device.type, None)
    if backend is None or not hasattr(backend, "max_memory_reserved"):
        return None, None
    return backend.max_memory_allocated(device), backend.max_memory_reserved(device)
