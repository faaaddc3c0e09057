"""What transformers rewrites when it loads a model and saves it again."""

import re
from typing import Any

from msgspec import structs

from parity_cli.checks.configs.values import ABSENT, same
from parity_cli.model.configs import Config
from parity_cli.model.lazy_regex import lazy_regex
from parity_cli.readers.configs.hub import GENERATION, defaults_of

# Keys of earlier releases, and what they are called now.
_RESPELLED = (
    (re.compile(r"(^|\.)torch_dtype$"), r"\1dtype"),
    (re.compile(r"(^|\.)rope_theta$"), r"\1rope_parameters.rope_theta"),
    (re.compile(r"(^|\.)rope_scaling\.(rope_)?type$"), r"\1rope_parameters.rope_type"),
    (re.compile(r"(^|\.)rope_scaling\."), r"\1rope_parameters."),
    (re.compile(r"(^|\.)(partial_rotary_factor)$"), r"\1rope_parameters.\2"),
    (re.compile(r"^additional_special_tokens$"), "extra_special_tokens"),
    (re.compile(r"^(\w+_token)\.content$"), r"\1"),
)
# They describe the file, or where it came from. The weights tell their own dtype.
_DESCRIPTIVE = lazy_regex(
    r"(torch_)?dtype|architectures|_name_or_path|_from_model_config|_commit_hash"
    r"|_attn_implementation_autoset"
)
_OF_THE_LOAD = ("is_local", "local_files_only", "name_or_path", "special_tokens_map_file")
_NUMBERED_LABEL = lazy_regex(r"id2label\.([01])|label2id\.LABEL_([01])")


def is_hub_file(config: Config) -> bool:
    return config.format == "JSON" and (
        "model_type" in config.values or config.label.endswith(GENERATION)
    )


def spelled_alike(baseline: Config, candidate: Config) -> tuple[Config, Config]:
    """An old key takes its new name, where the other side has only that."""
    return _respelled(baseline, candidate.values), _respelled(candidate, baseline.values)


def _respelled(config: Config, other: dict[str, Any]) -> Config:
    values = dict(config.values)
    for key in [key for key in values if key not in other]:
        names = (pattern.sub(new, key) for pattern, new in _RESPELLED)
        if name := next((n for n in names if n in other and n not in values), None):
            values[name] = values.pop(key)
    return structs.replace(config, values=values)


def only_rewritten(key: str, ours: Any, theirs: Any) -> bool:
    """For a tokenizer's or a processor's file."""
    if key in (*_OF_THE_LOAD, "tokenizer_file", "_from_model_config"):
        return True
    names = {str(value).removesuffix("Fast") for value in (ours, theirs)}
    return key in ("tokenizer_class", "image_processor_type") and len(names) == 1


def is_default(key: str, value: Any, lacking: Config) -> bool:
    """Whether the config that lacks the key means that value."""
    prefix = _model_of(key, lacking.values)
    name = key.removeprefix(prefix)
    defaults = defaults_of(str(lacking.values.get(f"{prefix}model_type", "*")))
    if _DESCRIPTIVE.fullmatch(name):
        return True
    if defaults is None:  # a model with code of its own
        return False
    own = {k.removeprefix(prefix): v for k, v in lacking.values.items() if k.startswith(prefix)}
    if any(other.startswith((f"{name}.", f"{name}[")) for other in own):
        return False
    if value is None and defaults.get(name) is None:
        return True
    return same(name, value, _meaning(name, defaults | own))


def _model_of(key: str, values: dict[str, Any]) -> str:
    """The start of the key that names its model, as `text_config.` does."""
    prefixes = (key[: dot.end()] for dot in re.finditer(r"\.", key))
    return max((p for p in prefixes if f"{p}model_type" in values), default="")


def _meaning(name: str, known: dict[str, Any]) -> Any:
    if known.get(name) is not None:
        return known[name]
    if label := _NUMBERED_LABEL.fullmatch(name):
        return f"LABEL_{label[1]}" if label[1] else int(label[2])
    sizes = (known.get(key) for key in ("hidden_size", "num_attention_heads", "num_hidden_layers"))
    width, heads, layers = (size if type(size) is int else 0 for size in sizes)
    activation = str(known.get("feed_forward_proj"))
    slides = known.get("use_sliding_window", known.get("sliding_window"))
    depths = known.get("depths")
    stages = [f"stage{n + 1}" for n in range(len(depths))] if isinstance(depths, list) else []
    derived: dict[str, Any] = {
        "stage_names": stages and ["stem", *stages],
        "out_features": stages[-1:],
        "out_indices": stages and [len(stages)],
        "head_dim": heads and width // heads,
        "num_key_value_heads": heads,
        "layer_types": not slides and ["full_attention"] * min(layers, 10_000),
        "rope_parameters.rope_type": "default",
        "rope_parameters.rope_theta": known.get("rope_theta", known.get("default_theta")),
        "rope_theta": known.get("rope_parameters.rope_theta", known.get("default_theta")),
        "num_decoder_layers": known.get("num_layers"),
        "dense_act_fn": "gelu_new" if activation == "gated-gelu" else activation.split("-")[-1],
    }
    if name == "is_gated_act":
        return activation.startswith("gated")
    if known.get("model_type") == "t5" and name in ("scale_decoder_outputs", "tie_word_embeddings"):
        return known.get("tie_word_embeddings", True)
    return derived.get(name) or ABSENT
