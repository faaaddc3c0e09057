"""The output layer that Hugging Face leaves out of a model folder, unremarked, if it is tied."""

from typing import Any

from msgspec.structs import replace

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.model.tensors import TensorSet
from parity_cli.readers.json_text import read_json

_HEAD = "lm_head.weight"
_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight", "shared.weight")


def with_tied_head(weights: TensorSet, folder: Location) -> TensorSet:
    held = (weights.tensors, weights.unreadable, weights.aliases)
    if any(_HEAD in names or f"language_model.{_HEAD}" in names for names in held):
        return weights
    embeddings = [
        name
        for name in weights.tensors
        if name.endswith(_EMBEDDINGS) and ".".join(name.split(".")[-2:]) in _EMBEDDINGS
    ]
    if len(embeddings) != 1 or not _ties_embeddings(folder / "config.json"):
        return weights
    return replace(weights, aliases=weights.aliases | {_HEAD: embeddings[0]})


def _ties_embeddings(file: Location) -> bool:
    try:
        config = read_json(file, dict[str, Any])
    except EvidenceError:  # then the missing head stays a difference
        return False
    # A config leaves out what has its default value.
    return config.get("tie_word_embeddings", "model_type" in config) is True
