"""The directory of a recorded run."""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import orjson

from parity_cli.model import strict_json
from parity_cli.model.atomic import write_atomically
from parity_cli.model.errors import UsageError
from parity_cli.model.recording import RECORDING_FILE, Recording
from parity_cli.readers.case import METRICS, PROBE_FOLDER

PROBES = f"{PROBE_FOLDER}/rank0.jsonl"
CONFIG = "config.json"
ENVIRONMENT = "environment.json"
_OP_TRACES = "ops/rank*.jsonl"
_EVIDENCE = (
    METRICS,
    CONFIG,
    ENVIRONMENT,
    "performance.jsonl",
    "performance_rank*.jsonl",
    f"{PROBE_FOLDER}/rank*.jsonl",
    "checkpoint/before_save*_rank*.json",
    "checkpoint/after_load*_rank*.json",
)


def _line(row: dict[str, Any]) -> bytes:
    return json.dumps(row, separators=(",", ":")).encode() + b"\n"


def _probe_line(row: dict[str, Any]) -> bytes:
    """orjson is much faster, but would write NaN as null."""
    summaries = row["optimizer_state"].values() if "optimizer_state" in row else [row]
    plain = all(s["finite"] and "rel_l2" not in s.get("replica", ()) for s in summaries)
    return orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) if plain else _line(row)


class RunFiles:
    """Rows are appended and flushed step by step, so that a killed run stays readable."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def claim(self, recording: Recording, *, overwrite: bool, traces_ops: bool) -> None:
        """Only files that a Recorder writes stand in the way, or are ever removed."""
        patterns = [*_EVIDENCE, RECORDING_FILE]
        if traces_ops or (self.folder / RECORDING_FILE).exists():
            patterns.append(_OP_TRACES)
        present = [file for pattern in patterns for file in self.folder.glob(pattern)]
        if present and not overwrite:
            raise self._taken(present[0])
        try:
            for file in present:
                file.unlink()
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / RECORDING_FILE).touch(exist_ok=False)  # of two runs, one gets here
        except OSError as error:
            if (self.folder / RECORDING_FILE).exists():
                raise self._taken(self.folder / RECORDING_FILE) from error
            raise UsageError(f"cannot record into {self.folder}: {error.strerror}") from error
        self.write_recording(recording)

    def _taken(self, file: Path) -> FileExistsError:
        return FileExistsError(
            f"{self.folder} already holds {file.relative_to(self.folder)}; "
            "record into another directory, or pass overwrite=True"
        )

    def write_recording(self, recording: Recording) -> None:
        write_atomically(self.folder / RECORDING_FILE, strict_json.dumps(recording))

    def write(self, name: str, document: object) -> None:
        write_atomically(self.folder / name, json.dumps(document, indent=1, sort_keys=True) + "\n")

    def append(
        self, name: str, rows: Iterable[dict[str, Any]], encode: Callable[[Any], bytes] = _line
    ) -> None:
        if data := b"".join(map(encode, rows)):
            file = self.folder / name
            file.parent.mkdir(exist_ok=True)
            with file.open("ab") as stream:
                stream.write(data)

    def append_probes(self, rows: Iterable[dict[str, Any]]) -> None:
        self.append(PROBES, rows, _probe_line)

    def append_performance(self, rows: list[dict[str, Any]]) -> None:
        self.append("performance.jsonl", rows[:1])
        for row in rows:
            self.append(f"performance_rank{row['rank']}.jsonl", [row])

    def write_layouts(self, event: str, checkpoint: str, layouts: list[dict[str, Any]]) -> None:
        label = re.sub(r"[^A-Za-z0-9._-]", "_", Path(checkpoint).name)
        for rank, found in enumerate(layouts):
            document = {"checkpoint_path": checkpoint, "tensor_layouts": found}
            self.write(f"checkpoint/{event}_{label}_rank{rank}.json", document)
