"""What a layout must know of the model: from config.json, GGUF's metadata or Megatron's args."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from parity_cli.model.errors import EvidenceError
from parity_cli.model.tensors import TensorSet
from parity_cli.readers.json_text import read_json
from parity_cli.terms.maps.rules import Facts

COUNTS = ("heads", "kv_heads")
# The ends of the keys, in Hugging Face's, Meta's, GGUF's and Megatron's words.
_HEADS = ("num_attention_heads", "n_heads", "n_head", "attention.head_count")
_KV_HEADS = ("num_key_value_heads", "n_kv_heads", "attention.head_count_kv", "num_query_groups")


def facts_of(content: TensorSet) -> Facts:
    """What the weights say of themselves, or else a config in their folder."""
    args, folder = content.metadata.get("args"), content.folder
    facts = facts_among(
        {**content.values, **content.metadata, **(args if isinstance(args, dict) else {})}
    )
    for name in ("config.json", "params.json") if folder and "heads" not in facts else ():
        assert folder is not None
        with suppress(EvidenceError):  # a fact that is needed and absent is reported then
            config = read_json(folder / name, dict[str, Any])
            inner = config.get("text_config")
            facts = facts_among(config | (inner if isinstance(inner, dict) else {})) | facts
    return facts


def facts_among(settings: Mapping[str, Any]) -> Facts:
    def find(*ends: str) -> Any:
        dotted = tuple(f".{end}" for end in ends)
        found = (value for key, value in settings.items() if f".{key}".endswith(dotted))
        return next((value for value in found if value is not None), None)

    facts: Facts = {}
    if type(heads := find(*_HEADS)) is int and heads > 0:
        shared = None if find("group_query_attention") is False else find(*_KV_HEADS)
        facts |= {
            "heads": heads,
            "kv_heads": shared if type(shared) is int and shared > 0 else heads,
        }
    if isinstance(kind := settings.get("general.architecture", settings.get("model_type")), str):
        facts["architecture"] = kind
    if find("rotary_interleaved") is True:
        facts["rotary_interleaved"] = 1
    return facts


def joined(baseline: Facts, candidate: Facts) -> Facts:
    """The baseline is trusted, but the candidate's architecture decides how it is read."""
    facts = candidate | baseline | {k: v for k, v in candidate.items() if k not in COUNTS}
    if baseline.get("architecture", kind := facts.get("architecture")) != kind:
        facts["baseline_architecture"] = baseline["architecture"]
    return facts
