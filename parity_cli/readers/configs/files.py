"""Which files are configs, and reading one by its content."""

import re
from typing import Any

from parity_cli.model.configs import CASE_INVARIANTS, Config
from parity_cli.model.errors import EvidenceError
from parity_cli.model.lazy_regex import lazy_regex
from parity_cli.model.source import Location
from parity_cli.readers import limits
from parity_cli.readers.case import RESOLVED_CONFIG, is_case
from parity_cli.readers.configs.flatten import flatten
from parity_cli.readers.configs.gin import is_gin, read_gin
from parity_cli.readers.configs.megatron import has_arguments, read_arguments
from parity_cli.readers.damage import empty_file
from parity_cli.readers.documents import document_format, parse_document, read_document
from parity_cli.readers.tensors import TensorFiles, is_tensor_file
from parity_cli.readers.text import read_text, utf8_blocks

CONFIG_NAMES = (
    "config.json",
    "config.yaml",
    "config.yml",
    "config.toml",
    "config.gin",
    "operative_config.gin",
    "training_args.bin",
    "adapter_config.json",
    "hparams.yaml",
    "run_config.yaml",
    "ds_config.json",
    "args.json",
    "params.json",
    "model_index.json",
    ".hydra/config.yaml",
    "files/config.yaml",
)
# In a subfolder without weights, only those by which a model's components are described.
_COMPONENT_NAMES = (
    "config.json",
    "adapter_config.json",
    "scheduler_config.json",
    "preprocessor_config.json",
)
# Loggers and exporters keep copies there, often under a name that is new for each run.
_NO_COMPONENT = lazy_regex(
    r"(^|/)(wandb|mlruns|runs|(\w+_)?logs?|onnx|openvino|coreml)(/|$)|\d{4}-?\d\d-?\d\d"
)
# What YAML makes of a log's lines: `step 3, loss`, `[12`, `iter_3`.
_RECORD = lazy_regex(r"(?i)\d.*\s|\s.*\d|^\W*\d|^(step|iter(ation)?|epoch)\W?_?\d")
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def find_configs(side: Location) -> dict[str, Location]:
    """The configs of a directory by name. A case has one, whatever lies beside it."""
    if not side.is_dir():
        return {side.name: side}
    if is_case(side):
        return {RESOLVED_CONFIG: side / RESOLVED_CONFIG}
    present = {child.name for child in side.children()}
    return {
        name: side / name
        for name in CONFIG_NAMES
        if name.partition("/")[0] in present and (side / name).is_file()
    }


def find_component_configs(side: Location, found: TensorFiles) -> list[str]:
    """The paths of the configs in a model's subfolders, such as `unet/config.json`."""
    paths = []
    for folder in found.folders:
        if folder in found.parts or not _NO_COMPONENT.search(folder):
            names = (*_COMPONENT_NAMES, *(CONFIG_NAMES if folder in found.parts else ()))
            files = (side / folder).children()
            paths += [f"{folder}/{f.name}" for f in files if f.name in names and f.is_file()]
    return paths


def looks_like_config(file: Location) -> bool:
    """Whether a file that may be evidence of any kind holds settings, readable or not."""
    name = file.name.lower().removesuffix(".gz")
    if name in (RESOLVED_CONFIG, *CONFIG_NAMES) or name.endswith(
        (".yaml", ".yml", ".toml", ".gin")
    ):
        return True
    if name.endswith((".jsonl", ".csv", ".tsv")) or is_tensor_file(file):
        return False
    try:
        start = next(utf8_blocks(file)).lstrip()
        if b"\0" in start[:256]:
            return False
        if not start.startswith(b"{"):
            return has_arguments(file)
        return not _is_other_evidence(read_document(file))
    except EvidenceError:
        return False


def _is_other_evidence(document: dict[str, Any]) -> bool:
    """Curves in one JSON document, or the index of a sharded checkpoint."""
    return (
        "log_history" in document
        or "weight_map" in document
        or str(document.get("format")).startswith("parity")
        or any(isinstance(item, dict) and "step_interval" in item for item in document.values())
        or ("step" in document and "loss" in document)
    )


def read_config(file: Location) -> Config:
    notes: list[str] = []
    if file.head(4).startswith(_PICKLE_STARTS):
        from parity_cli.readers.tensors.settings import read_inert_object

        kind, document = "pickled arguments", read_inert_object(file)
    elif has_arguments(file):
        kind, (document, notes) = "Megatron arguments", read_arguments(file)
    else:
        text = read_text(file, limits.CONFIG_BYTES)
        if not text.strip():
            raise empty_file(file)
        kind, document = _parse(text, file)
    values = flatten(document, file)
    return Config(
        label=str(file),
        format=kind,
        values=values,
        is_case=file.name == RESOLVED_CONFIG or all(key in values for key in CASE_INVARIANTS),
        notes=notes,
    )


def _parse(text: str, file: Location) -> tuple[str, dict[str, Any]]:
    if file.name.endswith(".jinja"):
        return "template", {"chat_template": text}
    if is_gin(text, file):
        return "gin", read_gin(text, file)
    kind, document = document_format(text, file), parse_document(text, file)
    if kind == "YAML" and _is_log(document, file):
        problem = "holds the records of a log, and no settings"
        next_step = "compare logs with `parity compare-curves`, or give the run's config"
        raise EvidenceError(file, problem, next_step, code="unknown_format")
    return kind, document


def _is_log(document: dict[str, Any], file: Location) -> bool:
    records = sum(_RECORD.search(key[:200]) is not None for key in document)
    if file.name.lower().removesuffix(".gz").endswith((".yaml", ".yml")):
        return 2 * records > len(document)
    losses = (value for key, value in document.items() if re.search(r"(?i)(^| )loss$", key))
    prose = sum(" " in key for key in document)
    return records > 1 or 2 * prose > len(document) or any(type(v) is float for v in losses)
