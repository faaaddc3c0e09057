"""The files of a Hugging Face model, as transformers reads them."""

import json
from functools import cache
from pathlib import Path
from typing import Any

# Beside a model, these say how it is fed and sampled.
GENERATION = "generation_config.json"
COMPANION_NAMES = (
    GENERATION,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "quantize_config.json",
    "quantization_config.json",
    "sentence_bert_config.json",
)


@cache
def _tables() -> dict[str, dict[str, Any]]:
    text = Path(__file__).with_name("hub_defaults.json").read_text(encoding="utf-8")
    tables: dict[str, dict[str, Any]] = json.loads(text)
    return tables


@cache
def defaults_of(model_type: str) -> dict[str, Any] | None:
    """What a config of that type means by leaving a key out, where that is not null."""
    tables = _tables()
    return tables["*"] | tables[model_type] if model_type in tables else None
