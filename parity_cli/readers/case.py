"""Where things are in a case directory."""

import re

from parity_cli.model.source import Location

RESOLVED_CONFIG = "trainer_config.resolved.json"
METRICS = "metrics.jsonl"
PROBE_FOLDER = "parameter_probes"
# Evidence of earlier phases, which must never stand in for the run's own.
PHASE_FOLDERS = ("prepare", "initialize")
# Real checkpoints, which may be huge.
STARTING_FOLDERS = ("initial_checkpoint", "resume_checkpoint")
CHECKPOINT_FOLDERS = ("dcp", *STARTING_FOLDERS)
_MAX_DEPTH = 6


def is_case(location: Location) -> bool:
    return (location / RESOLVED_CONFIG).is_file()


def runtime_file(case: Location, name: str) -> Location | None:
    """A file directly in the case wins over the one in `cases/runtime/`."""
    places = (case / name, case / f"cases/runtime/{name}")
    return next((file for file in places if file.is_file()), None)


def find_below(
    folder: Location, parent: str | None, pattern: str, depth: int = 0
) -> list[Location]:
    """Files that match `pattern`, in folders named `parent`, outside phases and other cases."""
    found = []
    for child in folder.children():
        if re.fullmatch(pattern, child.name) and parent in (None, folder.name) and child.is_file():
            found.append(child)
        elif (
            depth < _MAX_DEPTH
            and not child.name.startswith(".")
            and child.name not in (*PHASE_FOLDERS, *CHECKPOINT_FOLDERS)
            and child.is_dir()
            and not is_case(child)
        ):
            found += find_below(child, parent, pattern, depth + 1)
    return found
