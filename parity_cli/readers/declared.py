"""What a recording, a case's config and a validation's manifest declare about a run."""

import math
from contextlib import suppress
from typing import Any

from parity_cli.model.declared import Declared
from parity_cli.model.errors import EvidenceError
from parity_cli.model.recording import RECORDING_FILE
from parity_cli.model.source import Location
from parity_cli.readers.case import RESOLVED_CONFIG, is_case
from parity_cli.readers.documents import read_document
from parity_cli.readers.matrix import BASELINE, MANIFEST
from parity_cli.readers.recording import read_recording, recording_damage

_AXES = (
    *(("accelerator", f"{axis}_size") for axis in ("tp", "cp", "pp")),
    ("fsdp_config", "dp_shard_size"),
)


def read_declared(location: Location) -> Declared:
    if damage := recording_damage(location):
        return Declared(damage=damage)
    if recording := read_recording(location):
        return Declared(
            source=RECORDING_FILE,
            first_step=recording.first_step,
            last_step=recording.last_step,
            probe_rows=recording.probe_rows if location.is_dir() else 0,
        )
    ranks, steps = 0, None
    if is_case(location):
        with suppress(EvidenceError):  # the configs check reports it
            config = read_document(location / RESOLVED_CONFIG)
            ranks = min(math.prod(_size(config, *axis) or 1 for axis in _AXES), 2**20)
    if (
        location.parent.name == "cases"
        and (manifest := location.parent.parent / MANIFEST).is_file()
    ):
        try:
            steps = _size(read_document(manifest), "matrix", "steps")
        except EvidenceError as error:
            return Declared(damage=[error])
    start = 2 if location.name == BASELINE else None  # it follows a warm start of one step at most
    return Declared(source=MANIFEST, last_step=steps, latest_start=start, ranks=ranks)


def _size(document: dict[str, Any], table: str, key: str) -> int | None:
    found = document.get(table)
    size = found.get(key) if isinstance(found, dict) else None
    return size if type(size) is int and size > 0 else None
