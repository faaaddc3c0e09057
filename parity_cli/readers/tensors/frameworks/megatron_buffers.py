"""The flat buffers of Megatron's DistributedOptimizer, cut back into parameters.

A buffer holds one rank's parameters in reverse order, each starting at a multiple of 64. No file
names them, so the order is accepted only where the sizes fit exactly.
"""

import math
import re
from collections.abc import Sequence

from msgspec.structs import replace

from parity_cli.model.tensors import Piece, StoredTensor
from parity_cli.readers.tensors.frameworks.ranks import unflatten
from parity_cli.readers.tensors.pieces import Shape

NOT_A_PARAMETER = re.compile(r".*\.(expert_bias|local_tokens_per_expert|inv_freq)")
_ALIGNMENT = 64
# The order in which GPTModel and its layers register their parts.
_ORDER = """
    module embedding word_embeddings position_embeddings tokentype_embeddings decoder layers
    input_layernorm self_attention linear_proj linear_qkv q_layernorm k_layernorm pre_mlp_layernorm
    mlp router experts local_experts shared_experts gate_weight linear_fc1 linear_fc2
    final_layernorm output_layer layer_norm_weight layer_norm_bias weight bias
"""
_PLACES = {part: at for at, part in enumerate(_ORDER.split())}


def in_model_order(names: Sequence[str]) -> list[str]:
    """Raises KeyError for a name of another model."""

    def place(name: str) -> list[int]:
        return [
            int(part) if re.fullmatch(r"\d{1,9}", part) else _PLACES[part]
            for part in name.split(".")
        ]

    return sorted(names, key=place)


def _aligned(position: int) -> int:
    return -(-position // _ALIGNMENT) * _ALIGNMENT


def cut_buckets(
    buckets: Sequence[StoredTensor], shapes: dict[str, Shape], *, chunked: bool
) -> dict[str, StoredTensor] | None:
    """`shapes` is in the model's order. With `chunked`, each parameter begins and ends a piece."""
    pending, parameters = list(shapes), {}
    for bucket in buckets:
        if len(bucket.shape) != 1:
            return None
        edges = {piece.corner[0] for piece in bucket.pieces} | {bucket.elements}
        end = 0
        while pending and _aligned(end) < bucket.elements:
            name, start = pending.pop(), _aligned(end)
            end = start + math.prod(shapes[name])
            if end > bucket.elements or (chunked and not {start, end} <= edges):
                return None
            parameters[name] = unflatten(bucket, start, shapes[name])
        if _aligned(end) < bucket.elements:
            return None
    return None if pending else parameters


def without_gaps(bucket: StoredTensor) -> StoredTensor:
    """Each gap is saved as a chunk of uninitialised memory, up to the next multiple of 64."""
    if len(bucket.shape) != 1:
        return bucket
    kept: list[Piece] = []
    length, writer, in_gap = 0, "", False
    for piece in sorted(bucket.pieces, key=lambda piece: piece.corner):
        [start], [size] = piece.corner, piece.shape
        previous, writer = writer, str(piece.source).rpartition("_")[0]
        # Where the next rank takes over, what was begun goes on.
        in_gap = start + size <= _aligned(start) and (in_gap or writer == previous)
        if not in_gap:
            kept.append(replace(piece, corner=(length,)))
            length += size
    return replace(bucket, shape=(length,), pieces=tuple(kept))
