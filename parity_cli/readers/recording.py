"""Reads `recording.json`, which marks a directory as a Recorder's."""

import msgspec

from parity_cli.model.errors import EvidenceError, refuse_newer
from parity_cli.model.ops import TRACE_FOLDER
from parity_cli.model.recording import RECORDING_FILE, RECORDING_VERSION, Recording
from parity_cli.model.source import Location
from parity_cli.readers.case import METRICS, PROBE_FOLDER
from parity_cli.readers.json_text import read_json


class _Versioned(msgspec.Struct):
    format_version: int


def _marker(location: Location) -> Location:
    if location.parent.name in (PROBE_FOLDER, TRACE_FOLDER):
        location = location.parent.parent
    elif location.name in (METRICS, PROBE_FOLDER, TRACE_FOLDER) or not location.is_dir():
        location = location.parent
    return location / RECORDING_FILE


def read_recording(location: Location) -> Recording | None:
    """The record of the run at `location`, which may also be one of its files."""
    file = _marker(location)
    if not file.is_file():
        return None
    refuse_newer(file, "a recording", read_json(file, _Versioned).format_version, RECORDING_VERSION)
    return read_json(file, Recording)


def recording_damage(location: Location) -> list[EvidenceError]:
    """Why the run at `location` must not pass. Empty if it ended well or no Recorder made it."""
    try:
        recording = read_recording(location)
    except EvidenceError as error:
        return [error]
    if recording is None or recording.status == "complete":
        return []
    fate = "ended in an error" if recording.status == "failed" else "was killed or is still running"
    next_step = "let the run finish, and close the Recorder or use it in a `with` block"
    problem = f"the recording is incomplete: the run {fate}"
    return [EvidenceError(_marker(location), problem, next_step, code="incomplete")]
