"""Reads `recording.json`, which marks a directory as a Recorder's."""

import msgspec

from parity_cli.model.errors import EvidenceError
from parity_cli.model.recording import RECORDING_FILE, RECORDING_VERSION, Recording
from parity_cli.model.source import Location

_MAX_BYTES = 64 << 20
_RECORD_AGAIN = "copy the whole run directory, or record the run again"


class _Versioned(msgspec.Struct):
    format_version: int


def _marker(location: Location) -> Location:
    if location.is_dir():
        folder = location
    elif location.name == "metrics.jsonl":
        folder = location.parent
    else:
        folder = location.parent.parent if location.name.startswith("rank") else location
    above = folder.name in ("parameter_probes", "ops")
    return (folder.parent if above else folder) / RECORDING_FILE


def read_recording(location: Location) -> Recording | None:
    """The record of the run at `location`, which may also be one of the run's evidence files."""
    file = _marker(location)
    if not file.is_file():
        return None
    text = file.head(_MAX_BYTES).removeprefix(b"\xef\xbb\xbf")
    try:
        version = msgspec.json.decode(text, type=_Versioned).format_version
        if version > RECORDING_VERSION:
            problem = f"format version {version} is newer than {RECORDING_VERSION}, the last known"
            raise EvidenceError(file, problem, "upgrade parity", code="unsupported")
        return msgspec.json.decode(text, type=Recording)
    except (ValueError, RecursionError) as error:
        raise EvidenceError(file, f"not a Recorder's record: {error}", _RECORD_AGAIN) from error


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
