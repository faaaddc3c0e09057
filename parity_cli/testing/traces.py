"""Digests and summaries of tensors, and the trace of one training step."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from parity_cli.model.errors import UsageError
from parity_cli.model.tensors import StoredTensor
from parity_cli.numerics.dtypes import Array, decode
from parity_cli.numerics.loading import load
from parity_cli.readers.tensors import from_array
from parity_cli.testing.goldens import save_goldens
from parity_cli.testing.leaves import flatten, host_copy


@dataclass(frozen=True)
class TensorSummary:
    """Compare whole summaries: the digest alone knows neither shape nor dtype."""

    shape: tuple[int, ...]
    dtype: str
    device: str = field(compare=False)
    sha256: str
    # In float64, of the modulus where complex, and None where empty. The digest settles them.
    min: float | None = field(compare=False)
    max: float | None = field(compare=False)
    mean: float | None = field(compare=False)


def _digest(tensor: StoredTensor) -> str:
    return hashlib.sha256(np.ascontiguousarray(load(tensor)).reshape(-1).data).hexdigest()


def _values(tensor: StoredTensor) -> Array:
    return decode(load(tensor), tensor.dtype)


def tensor_sha256(tensor: object) -> str:
    """Of the elements alone: row-major, in their own dtype, little-endian."""
    return _digest(from_array(tensor, "the tensor"))


def summarize_tensor(tensor: object) -> TensorSummary:
    stored = from_array(tensor, "the tensor")
    values = _values(stored)
    if values.dtype.kind == "c":
        values = np.abs(values.astype(np.complex128))
    figures: list[float | None] = [None, None, None]
    if values.size:
        with np.errstate(all="ignore"):
            figures = [float(values.min()), float(values.max()), float(values.mean(dtype="f8"))]
    native = str(getattr(tensor, "dtype", ""))
    dtype = native if native.startswith("torch.") else stored.dtype
    device = str(getattr(tensor, "device", "cpu"))
    return TensorSummary(stored.shape, dtype, device, _digest(stored), *figures)


def scalar_trace_value(value: object) -> float:
    """The number in a tensor of one element."""
    stored = from_array(value, "the value")
    if stored.elements != 1:
        raise UsageError(f"A scalar has one element, but this has the shape {list(stored.shape)}.")
    return float(_values(stored).item())


@dataclass(frozen=True, eq=False)
class StepTrace:
    """Copies of one step's tensors, in execution order. Make one with `build_step_trace`."""

    name: str
    tensors: dict[str, Any]
    summaries: dict[str, TensorSummary]
    metadata: dict[str, Any] = field(default_factory=dict)

    def save(self, path: str | os.PathLike[str], compress: bool = False) -> Path:
        """As a golden, which `parity compare-tensors` reads."""
        return save_goldens(path, self.tensors, {"name": self.name, **self.metadata}, compress)


def build_step_trace(
    name: str, tensors: Mapping[str, Any], metadata: Mapping[str, Any] | None = None
) -> StepTrace:
    """`metadata["step"]` places the trace in a run."""
    leaves = flatten(tensors)
    return StepTrace(
        name,
        {key: host_copy(leaf, key) for key, leaf in leaves.items()},
        {key: summarize_tensor(leaf) for key, leaf in leaves.items() if not isinstance(leaf, str)},
        dict(metadata or {}),
    )
