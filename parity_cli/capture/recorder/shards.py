"""Where the part of a tensor that one rank holds lies in the whole."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from parity_cli.model.errors import UsageError


class Box(NamedTuple):
    """Replicas have equal boxes."""

    whole: tuple[int, ...]
    offsets: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(a, a + n) for a, n in zip(self.offsets, self.shape, strict=True))

    def starts(self) -> NDArray[np.int64]:
        """The flat index, in the whole, of each unbroken run of the box's elements."""
        cut = [dim for dim, size in enumerate(self.shape) if size != self.whole[dim]]
        starts = np.zeros(1, np.int64)
        for dim in range(cut[-1] + 1 if cut else 0):
            positions = self.offsets[dim] + np.arange(1 if dim == cut[-1] else self.shape[dim])
            starts = (starts[:, None] + positions * math.prod(self.whole[dim + 1 :])).ravel()
        return starts


def is_distributed(tensor: object) -> bool:
    """Asks the object, since importing DTensor is slow."""
    return hasattr(tensor, "device_mesh") and hasattr(tensor, "placements")


def local(tensor: Any) -> Tensor:
    """The plain, dense tensor that this rank holds, without a copy where possible."""
    if is_distributed(tensor):
        tensor = tensor._local_tensor
    if hasattr(tensor, "trigger_wait"):  # the result of a collective that is still running
        tensor = tensor.trigger_wait()
    plain: Tensor = tensor.detach()
    return plain.to_dense() if plain.is_sparse else plain


def summed(tensor: Any) -> Any:
    """Finish a pending reduction: the parts of a sum have no norm or checksum of their own."""
    if not is_distributed(tensor) or not any(part.is_partial() for part in tensor.placements):
        return tensor
    from torch.distributed.tensor import Replicate

    placements = [Replicate() if part.is_partial() else part for part in tensor.placements]
    return tensor.detach().redistribute(placements=placements)


def box_of(tensor: Any) -> Box:
    whole = tuple(tensor.shape)
    offsets, shape = [0] * len(whole), list(whole)
    if is_distributed(tensor):
        mesh = tensor.device_mesh
        axes = zip(tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True)
        # A strided shard (FSDP2 over tensor parallelism) cuts what the later axes leave.
        for placement, ranks, position in sorted(axes, key=lambda axis: _is_strided(axis[0])):
            if (dim := getattr(placement, "dim", None)) is not None:
                chunk = -(-shape[dim] // ranks)
                start = min(position * chunk, shape[dim])
                offsets[dim] += start
                shape[dim] = min(chunk, shape[dim] - start)
        held = tensor._local_tensor
        if math.prod(shape) != held.numel():
            raise UsageError(
                f"cannot place a shard of shape {list(held.shape)} in a tensor of shape "
                f"{list(whole)} under {tensor.placements}; leave it out with names="
            )
    return Box(whole, tuple(offsets), tuple(shape))


def _is_strided(placement: object) -> bool:
    return hasattr(placement, "split_factor")


def _placement_text(placement: Any) -> str:
    if _is_strided(placement):
        return f"StridedShard(dim={placement.dim}, split_factor={placement.split_factor})"
    if placement.is_partial():
        return f"Partial(reduce_op={placement.reduce_op!r})"
    return repr(placement)


def layout_of(tensor: Any) -> dict[str, Any]:
    """The layout object of case evidence."""
    mesh = tensor.device_mesh if is_distributed(tensor) else None
    return {
        "global_shape": list(tensor.shape),
        "local_shape": list((tensor if mesh is None else tensor._local_tensor).shape),
        "dtype": str(tensor.dtype),
        "device": str(tensor.device),
        "mesh_dim_names": [] if mesh is None else list(mesh.mesh_dim_names or ()),
        "mesh_shape": [] if mesh is None else list(mesh.shape),
        "placements": [] if mesh is None else list(map(_placement_text, tensor.placements)),
        "is_dtensor": mesh is not None,
    }
