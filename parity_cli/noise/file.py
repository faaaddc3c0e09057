"""The text of a noise file: JSON with one line for each tensor and each point of a curve."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from parity_cli.model.errors import EvidenceError, UsageError, refuse_newer
from parity_cli.model.source import Location
from parity_cli.noise.record import NOISE_FORMAT, NOISE_VERSION, Calibration
from parity_cli.readers.json_text import as_record, parse_json
from parity_cli.readers.stores.locate import locate
from parity_cli.readers.text import read_text

CALIBRATE = "parity calibrate BASELINE CONTROL... -o FILE"


def refuse_evidence(output: Path, runs: Iterable[Location]) -> None:
    """A noise file may stand inside a run, but it never replaces one of the run's own files."""
    folders = [run.local_path.resolve() for run in runs if run.local_path is not None]
    inside = any(output.resolve().is_relative_to(folder) for folder in folders)
    if inside and output.is_file() and f'"{NOISE_FORMAT}"'.encode() not in locate(output).head(200):
        raise UsageError(f"{output} is evidence, which is never changed. Choose another output.")


def read_noise_file(file: Location) -> Calibration:
    document = None if file.is_dir() else parse_json(read_text(file), file)
    if not isinstance(document, dict) or document.get("format") != NOISE_FORMAT:
        next_step = f"make one with `{CALIBRATE}`, or give runs with --control"
        raise EvidenceError(file, "not a noise file", next_step, code="unknown_format")
    refuse_newer(file, "a noise file", document.get("format_version"), NOISE_VERSION)
    calibration = as_record(document, Calibration, file)
    if calibration.holds_a_bias:
        problem = "its controls share their gaps in the loss, so it holds a bias and not noise"
        raise EvidenceError(file, problem, f"make it again with `{CALIBRATE}`", code="stale_noise")
    return calibration


def noise_file_text(calibration: Calibration) -> str:
    document = msgspec.to_builtins(calibration)
    lists = {
        "controls": map(json.dumps, document["controls"]),
        "curves": map(_curve_text, document["curves"]),
        "tensors": map(json.dumps, document["tensors"]),
    }
    fields = [
        f' "{key}": {_lines(lists[key], depth=1) if key in lists else json.dumps(value)}'
        for key, value in document.items()
    ]
    return "{\n" + ",\n".join(fields) + "\n}\n"


def _curve_text(curve: dict[str, Any]) -> str:
    points = _lines(map(json.dumps, curve["points"]), depth=2)
    return f'{{"name": {json.dumps(curve["name"])}, "points": {points}}}'


def _lines(items: Iterable[str], depth: int) -> str:
    indent = "\n" + " " * depth
    body = ",".join(f"{indent} {item}" for item in items)
    return f"[{body}{indent}]" if body else "[]"
