"""What a model's own sizes tell of lost last ranks, where its files do not count the ranks."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.model.tensors import StoredTensor
from parity_cli.readers.json_text import read_json

_WIDTHS = ("hidden_size", "intermediate_size", "vocab_size")
_LAYER = re.compile(r"(?:^|\.)layers\.(\d{1,9})\.")
_NODE = 8  # so many ranks may be lost at once, or as many as are left
_LEAST_WIDTH = 8  # kernel sizes and the like fit anything

Tensors = Mapping[str, StoredTensor]


def sign_of_lost_ranks(tensors: Tensors, folder: Location) -> str | None:
    config: dict[str, Any] = {}
    with suppress(EvidenceError):
        config = read_json(folder / "config.json", dict[str, Any])
    stated = {size for key in _WIDTHS if type(size := config.get(key)) is int}
    return _cut_short(tensors, stated) or _less_than_stated(tensors, config)


def _cut_short(tensors: Tensors, widths: set[int]) -> str | None:
    """What one layer writes, another reads, so a length that was cut recurs on an uncut axis.

    If none does, but two would with further ranks, then those are lost.
    """
    cuts: dict[tuple[int, int], str] = {}  # the length, and that of the first rank's part
    is_one_part = all(len(tensor.pieces) < 2 for tensor in tensors.values())
    for name, tensor in tensors.items():
        for piece in tensor.pieces[:1]:
            for axis, (length, part) in enumerate(zip(tensor.shape, piece.shape, strict=True)):
                if part < length or (is_one_part and axis == 0):
                    cuts.setdefault((length, part), name)
                elif length >= _LEAST_WIDTH:
                    widths.add(length)
    lengths = {length for length, _ in cuts}
    if lengths & widths or any(length % part for length, part in cuts):  # a short part is the last
        return None
    for lost in range(1, max([_NODE, *(length // part for length, part in cuts)]) + 1):
        fits = {
            width: (name, length)
            for (length, part), name in cuts.items()
            for width in widths
            if -(-width // (length // part + lost)) == part and width > length
        }
        if len(fits) > 1:
            name, length = fits[width := min(fits)]
            return f"{name!r} ends at {length:,}, where the model's other sizes call for {width:,}"
    return None


def _less_than_stated(tensors: Tensors, config: dict[str, Any]) -> str | None:
    embeddings = [t.shape for name, t in tensors.items() if name.endswith("embed_tokens.weight")]
    if len(embeddings) != 1:  # it may be an adapter, or several models
        return None
    layers = {int(found[1]) + 1 for found in map(_LAYER.search, tensors) if found}
    held = {"num_hidden_layers": layers, "vocab_size": embeddings[0][:1]}
    for key, sizes in held.items():
        if sizes and type(stated := config.get(key)) is int and max(sizes) < stated:
            return f"config.json states a {key} of {stated:,}, and the tensors have {max(sizes):,}"
    return None
