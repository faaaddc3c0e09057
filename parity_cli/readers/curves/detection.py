"""Which format a file is in, by its content. Imports no reader."""

import json
import re
from typing import Literal

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.readers.curves import names
from parity_cli.readers.curves.dialects import Dialect, dialect_of
from parity_cli.readers.curves.header import NUMBER, find_header
from parity_cli.readers.curves.lines import OPENING_CHARACTERS, opening, text_blocks
from parity_cli.readers.tensors import is_tensor_file
from parity_cli.readers.text import raw_blocks, utf8_blocks

Format = Literal[
    "events", "wandb", "trainer_state", "golden", "jsonl", "json", "csv", "loss_text", "mlflow"
]
SUPPORTED = (
    "TensorBoard events, W&B run files, MLflow metric files, trainer_state.json, Megatron-LM "
    "golden values, torchtitan loss text, JSON Lines, CSV, TSV, and console logs of "
    "Megatron-LM, torchtitan, the Hugging Face Trainer, nanoGPT and llm.c"
)
WANDB_MAGIC = b":W&B\xe1\xbe"
_EVENT_FIELDS = b"\x09\x10\x1a\x2a"  # wall time, step, file version, summary
_LINES_SEARCHED, _LINES_SAMPLED = 200, 20
_MLFLOW_ROW = re.compile(r"\d{12,14} +\S+ +-?\d+( .*)?")
_LOSS_ROW = re.compile(rf"\d{{1,11}}\s+(?:{NUMBER.pattern})", re.IGNORECASE)
_LIST_OF_LOSSES = re.compile(r'"([^"]*loss[^"]*)"\s*:\s*\[\s*(?:-?\d+\.\d|NaN)', re.IGNORECASE)
_NUMBERED_CELLS = re.compile(r'\{\s*"[^"]+"\s*:\s*\{\s*"0"\s*:\s*-?\d[^,{}]*,\s*"1"\s*:\s*-?\d')
_LIST_OF_ROWS = re.compile(r'(?:\A\s*|"\s*:\s*)\[\s*(\{[^\]]*)')


def detect(file: Location) -> Format | Dialect | None:
    start = first_bytes(file)
    if start.startswith(WANDB_MAGIC):
        return "wandb"
    if _starts_like_events(start):
        return "events"
    if is_binary(file):
        return None
    if structured := _structured(opening(file), file.name.lower()):
        return structured
    problems: list[EvidenceError] = []
    for _, text in text_blocks(file, problems):
        if dialect := dialect_of(text):
            return dialect
    if problems:
        raise problems[0]
    return None


def first_bytes(file: Location) -> bytes:
    start = file.head(64)
    if not start.startswith(b"\x1f\x8b"):
        return start
    return next(raw_blocks(file), b"")


def is_binary(file: Location) -> bool:
    start = file.head(64)
    if start.startswith((b"PK\x03\x04", b"GGUF", b"\x80")) or is_tensor_file(file):
        return True
    sample = next(utf8_blocks(file), b"")[:1024]
    if b"\0" in sample[:16]:
        return True
    sample = sample.rstrip(b"\0")  # a crash may leave zeros where the last lines would be
    return 10 * len(re.findall(rb"[\0-\7\16-\32]", sample)) > len(sample)


def _starts_like_events(start: bytes) -> bool:
    """A short record's length and checksum, then a field of an Event."""
    short = len(start) > 12 and any(start[:3]) and not any(start[3:8])
    return short and start[12] in _EVENT_FIELDS and start[8:10] != b'{"'  # safetensors


def _structured(text: str, name: str) -> Format | None:
    sample = text[:OPENING_CHARACTERS]
    lines = [line.strip() for line in text.split("\n", _LINES_SEARCHED)[:_LINES_SEARCHED]]
    lines = [line for line in lines if line and not line.startswith("#")][:_LINES_SAMPLED]
    if sample.lstrip().startswith(("{", "[")) and (document := _json_document(sample, lines)):
        return document
    if _are_json_rows(lines, name):
        return "jsonl"
    header = find_header(text, any_names=bool(re.search(r"\.[ct]sv(\.gz)?$", name)))
    if header and not (header.titles and dialect_of(text)):  # a log may print a table
        return "csv"
    if _mostly(_MLFLOW_ROW, lines):
        return "mlflow"
    return "loss_text" if _mostly(_LOSS_ROW, lines) else None


def _json_document(sample: str, lines: list[str]) -> Format | None:
    if re.search(r'"log_history"\s*:', sample):
        return "trainer_state"
    if re.search(r'"start_step"\s*:', sample) and re.search(r'"values"\s*:\s*[{\[]', sample):
        return "golden"
    if len(lines) > 1 and lines[0].startswith("{") and lines[0].endswith("}"):
        return None
    if any(names.role_rank("loss", key) in (0, 1) for key in _LIST_OF_LOSSES.findall(sample)):
        return "json"
    if _NUMBERED_CELLS.match(sample.lstrip()):
        return "json"
    rows = _LIST_OF_ROWS.search(sample)
    keys = re.findall(r'"([^"]+)"\s*:\s*(?:-?\d|NaN)', rows[1]) if rows else []
    has_loss = any(names.role_rank("loss", key) is not None for key in keys)
    return "json" if has_loss and (names.step_keys(keys) or sample.lstrip()[0] == "[") else None


def _are_json_rows(lines: list[str], name: str) -> bool:
    rows = [line for line in lines if re.match(r'\{\s*"', line)]
    if not rows or 2 * len(rows) < len(lines):
        return False
    if len(rows) > 1 or re.search(r"\.(jsonl|ndjson)(\.gz)?$", name):
        return True
    # A config on one line is not a curve of one point.
    try:
        keys = [key for key, value in json.loads(rows[0]).items() if not isinstance(value, str)]
    except (ValueError, RecursionError):
        return False
    return bool(names.step_keys(keys)) and any(
        names.role_rank("loss", key) in (0, 1) for key in keys
    )


def _mostly(row: re.Pattern[str], lines: list[str]) -> bool:
    return 2 * sum(bool(row.fullmatch(line)) for line in lines) > len(lines)


def unknown_format(file: Location) -> EvidenceError:
    if not file.size():
        seen = "the file is empty"
    elif is_binary(file):
        seen = f"it is binary, and starts with {first_bytes(file)[:12]!r}"
    else:
        text = opening(file).strip()
        what = "text, and starts with" if "\n" in text else "a single line,"
        seen = f"it is {what} {text[:80]!r}" if text else "the file is blank"
        if text and all(map(NUMBER.fullmatch, re.split(r"[\s;,]+", text.partition("\n")[0]))):
            seen += "; columns of numbers need a header row, such as step,loss"
    return EvidenceError(
        file,
        f"holds no curves in a known format: {seen}",
        f"give one of these: {SUPPORTED}. For any other log, name its fields with "
        r"--pattern 'step (?P<step>\d+) loss (?P<loss>\S+)'",
        code="unknown_format",
    )
