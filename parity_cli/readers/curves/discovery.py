"""Where a directory keeps its curves."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from parity_cli.model.errors import EvidenceError
from parity_cli.model.names import in_natural_order
from parity_cli.model.source import Location
from parity_cli.readers.batches import is_batch_stream
from parity_cli.readers.case import CHECKPOINT_FOLDERS, PHASE_FOLDERS, is_case
from parity_cli.readers.curves import names
from parity_cli.readers.curves.detection import detect
from parity_cli.readers.ops import is_trace


class Kind(IntEnum):
    """Sources, in the order of preference."""

    TRAINER_STATE = 0
    METRICS_FILE = 1
    EVENTS = 2
    WANDB = 3
    MLFLOW = 4
    CHECKPOINT_STATE = 5
    OTHER_FILE = 6


@dataclass(frozen=True)
class Source:
    """One run's curves."""

    name: str  # its path below the directory, which is what --run takes
    kind: Kind
    location: Location  # a file, or the folder of event files or MLflow metrics
    saved_at: int | None = None  # the step of its checkpoint

    @property
    def folder(self) -> Location:
        """The folder that the run wrote it to."""
        if self.kind is Kind.CHECKPOINT_STATE:
            return self.location.parent.parent
        return self.location if self.kind is Kind.EVENTS else self.location.parent


TRAINER_STATE = "trainer_state.json"
METRICS_FILES = (
    "metrics.jsonl",
    "metrics.csv",
    "metrics.tsv",
    "scalars.json",
    "training.jsonl",
    "wandb-history.jsonl",
)
_OTHER_FILE = re.compile(
    r".*\.(jsonl|ndjson|csv|tsv|log|out|txt)|(golden_values|metrics|history|loss|log).*\.json"
    r"|\d{8}_\d{6}\.json|stdout|loss"
)
# Text that stands beside a run, and evidence of other checks.
_NEVER = re.compile(
    r"(merges|vocab|requirements|readme|license)\b.*|(performance|inputs?|probes?|ops|batches)"
    r"([_.-].*)?\.jsonl|.*rank\d+\.jsonl|(eval|val|valid|validation|test)[_.-].*"
)
_LOG_FOLDERS = ("", "log/", "logs/", "files/")
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_NOT_SEARCHED = re.compile(
    r"\..*|latest-run|artifacts|node_modules|__pycache__|venv|(global_)?step[-_]?\d+|iter_\d+"
    r"|eval|evaluation|val|valid|validation"
    r"|.*\.(safetensors|distcp|bin|pt|pth|ckpt|np[yz]|json|jsonl|ya?ml|txt|log|py|png|jpg)"
)
_MAX_DEPTH = 5
_MAX_FOLDERS = 2_000


def find_curves(location: Location) -> list[Source]:
    """The runs whose curves a file or directory holds, the preferred kind first.

    A file is known by its content. One with a telling name counts even if it is damaged.
    """
    if location.is_dir():
        return sorted(_search(location), key=lambda s: (s.kind, in_natural_order(s.name)))
    name = _plain_name(location)
    telling = name in (TRAINER_STATE, *METRICS_FILES) or is_event_file(location)
    if telling or name.endswith(".wandb") or _holds_curves(location):
        return [Source(location.name, Kind.OTHER_FILE, location)]
    return []


def is_event_file(file: Location) -> bool:
    return "tfevents" in file.name and not file.name.endswith(
        (".profile-empty", ".sagemaker-uploaded")
    )


def other_files(folder: Location) -> list[Source]:
    """The files of a directory that might be logs, whatever they hold."""
    return [
        Source(prefix + child.name, Kind.OTHER_FILE, child)
        for prefix in _LOG_FOLDERS
        for child in (folder / prefix if prefix else folder).children()
        if _OTHER_FILE.fullmatch(name := _plain_name(child))
        and not _NEVER.fullmatch(name)
        and child.is_file()
    ]


def _plain_name(file: Location) -> str:
    return file.name.lower().removesuffix(".gz")


def _holds_curves(file: Location) -> bool:
    try:
        return detect(file) is not None and not is_trace(file) and not is_batch_stream(file)
    except EvidenceError:
        return False


def _search(root: Location) -> list[Source]:
    found: list[Source] = []
    level = [("", root)]
    searched = 0
    for _ in range(_MAX_DEPTH + 1):
        below: list[tuple[str, Location]] = []
        for prefix, folder in level[: _MAX_FOLDERS - searched]:
            children = folder.children()
            own = list(_sources_in(prefix, folder, children))
            found += own
            # A run's folder holds no other runs, but its checkpoints may lag its logs.
            if all(source.kind is Kind.CHECKPOINT_STATE for source in own):
                below += [(f"{prefix}{child.name}/", child) for child in _subfolders(children)]
        searched = min(searched + len(level), _MAX_FOLDERS)
        level = below
    return found or [source for source in other_files(root) if _holds_curves(source.location)]


def _sources_in(prefix: str, folder: Location, children: list[Location]) -> Iterator[Source]:
    by_name = {_plain_name(child): child for child in reversed(children)}
    here = prefix.rstrip("/") or "."
    if state := by_name.get(TRAINER_STATE):
        yield Source(prefix + state.name, Kind.TRAINER_STATE, state)
    if file := next((by_name[name] for name in METRICS_FILES if name in by_name), None):
        yield Source(prefix + file.name, Kind.METRICS_FILE, file)
    if any(map(is_event_file, children)):
        yield Source(here, Kind.EVENTS, folder)
    for name, child in by_name.items():
        if name.endswith(".wandb"):
            yield Source(prefix + child.name, Kind.WANDB, child)
    if not prefix and folder.name == "metrics" and _is_mlflow(folder):
        yield Source(here, Kind.MLFLOW, folder)
    elif (metrics := by_name.get("metrics")) and _is_mlflow(metrics):
        yield Source(prefix + metrics.name, Kind.MLFLOW, metrics)
    saved = sorted(filter(_CHECKPOINT.fullmatch, by_name), key=in_natural_order)
    if saved and (newest := by_name[saved[-1]] / TRAINER_STATE).is_file():
        step = int(saved[-1].removeprefix("checkpoint-"))
        yield Source(f"{prefix}{saved[-1]}/{TRAINER_STATE}", Kind.CHECKPOINT_STATE, newest, step)


def _is_mlflow(folder: Location, depth: int = 3) -> bool:
    for child in folder.children()[:8]:
        if child.is_dir():
            if depth and _is_mlflow(child, depth - 1):
                return True
        elif _holds_curves(child) and detect(child) == "mlflow":
            return True
    return False


def _subfolders(children: list[Location]) -> list[Location]:
    """Those that may hold training curves. A lone `test` is more likely the name of a run."""
    beside_training = any(child.name.lower() in ("train", "training") for child in children)
    return [
        child
        for child in children
        if not _NOT_SEARCHED.fullmatch(child.name)
        and not _CHECKPOINT.fullmatch(child.name)
        and child.name not in (*PHASE_FOLDERS, *CHECKPOINT_FOLDERS)
        and not (beside_training and child.name.lower() in names.EVALUATION)
        and child.is_dir()
        and not is_case(child)
    ]
