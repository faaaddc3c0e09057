"""The part of a tensor that one rank holds, and what a DTensor says about its own."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from parity_cli.capture.recorder.regions import Region, all_of
from parity_cli.model.errors import UsageError


class Held(NamedTuple):
    values: Tensor  # plain, and in the order of the region
    region: Region
    origin: Tensor  # what they were taken from

    @classmethod
    def of(cls, tensor: Tensor) -> "Held":
        """A whole tensor, or a DTensor."""
        tensor = summed(tensor)
        return cls(local(tensor), region_of(tensor), tensor)

    @property
    def layout(self) -> dict[str, Any]:
        shapes = {"global_shape": list(self.region.whole), "local_shape": list(self.values.shape)}
        return layout_of(self.origin) | shapes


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


def region_of(tensor: Any) -> Region:
    if not is_distributed(tensor):
        return all_of(tuple(tensor.shape))
    region, held = region_under(tensor._spec), tensor._local_tensor
    if region.size != held.numel():
        raise UsageError(
            f"cannot place a shard of shape {list(held.shape)} in a tensor of shape "
            f"{list(region.whole)} under {tensor.placements}; leave it out with names="
        )
    return region


def region_under(spec: Any) -> Region:
    """This rank's part of a tensor with that DTensorSpec."""
    axes = zip(spec.placements, spec.mesh.shape, spec.mesh.get_coordinate(), strict=True)
    cuts = tuple(
        (placement.dim, position, ranks, int(getattr(placement, "split_factor", 1)))
        for placement, ranks, position in axes
        if hasattr(placement, "dim")
    )
    return _after_cuts(tuple(spec.shape), cuts)


@lru_cache(maxsize=4096)
def _after_cuts(whole: tuple[int, ...], cuts: tuple[tuple[int, int, int, int], ...]) -> Region:
    """A strided shard cuts packed tensors one by one. But where it counts as many of them as the
    later mesh axes make shards (FSDP2 over tensor parallelism), it cuts what those leave."""
    region, last = all_of(whole), []
    for index, (dim, position, ranks, packed) in enumerate(cuts):
        if 1 < packed == math.prod(cut[2] for cut in cuts[index + 1 :] if cut[0] == dim):
            last.append((dim, position, ranks))
        else:
            region = region.cut(dim, position, ranks, packed=packed)
    for cut in reversed(last):
        region = region.cut(*cut)
    return region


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
