"""Where a directory keeps its curves."""

from collections.abc import Iterator

from msgspec import Struct

from parity_cli.model.errors import EvidenceError
from parity_cli.model.lazy_regex import lazy_regex
from parity_cli.model.names import in_natural_order
from parity_cli.model.source import Location
from parity_cli.readers.batches import is_batch_stream
from parity_cli.readers.case import CHECKPOINT_FOLDERS, PHASE_FOLDERS, is_case
from parity_cli.readers.curves import names
from parity_cli.readers.curves.format import CurveFormat, Kind, Sample, plain_name
from parity_cli.readers.curves.formats.trainer_state import CHECKPOINT
from parity_cli.readers.curves.registry import FORMATS, format_of
from parity_cli.readers.ops import is_trace


class Source(Struct, frozen=True):
    """One run's curves."""

    name: str  # its path below the directory, which is what --run takes
    kind: Kind
    location: Location  # a file, or a folder that `format` reads whole
    folder: Location  # where the run wrote it
    format: CurveFormat | None = None  # None: its content tells
    saved_at: int | None = None  # the step of its checkpoint

    @property
    def preference(self) -> tuple[Kind, int]:
        return self.kind, FORMATS.index(self.format) if self.format else 0


METRICS_FILES = (
    "metrics.jsonl",
    "metrics.csv",
    "metrics.tsv",
    "scalars.json",
    "training.jsonl",
    "wandb-history.jsonl",
)
_OTHER_FILE = lazy_regex(
    r".*\.(jsonl|ndjson|csv|tsv|log|out|txt)|(golden_values|metrics|history|loss|log).*\.json"
    r"|\d{8}_\d{6}\.json|stdout|loss|ml(flow|runs)\.(db|sqlite3?)"
)
# Text that stands beside a run, and evidence of other checks.
_NEVER = lazy_regex(
    r"logprobs.*|(merges|vocab|requirements|readme|license)\b.*"
    r"|(performance|inputs?|probes?|ops|batches)"
    r"([_.-].*)?\.jsonl|.*rank\d+\.jsonl|(eval|val|valid|validation|test)[_.-].*"
)
_LOG_FOLDERS = ("", "log/", "logs/", "files/")
_NOT_SEARCHED = lazy_regex(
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
        return sorted(_search(location), key=lambda s: (s.preference, in_natural_order(s.name)))
    if any(_sources_in("", location.parent, [location])) or _holds_curves(location):
        return [Source(location.name, Kind.OTHER_FILE, location, location.parent)]
    return []


def other_files(folder: Location) -> list[Source]:
    """The files of a directory that might be logs, whatever they hold."""
    return [
        Source(prefix + child.name, Kind.OTHER_FILE, child, child.parent)
        for prefix in _LOG_FOLDERS
        for child in (folder / prefix if prefix else folder).children()
        if _OTHER_FILE.fullmatch(name := plain_name(child))
        and not _NEVER.fullmatch(name)
        and child.is_file()
    ]


def _holds_curves(file: Location) -> bool:
    try:
        return bool(format_of(Sample(file))) and not is_trace(file) and not is_batch_stream(file)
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
    by_name = {plain_name(child): child for child in reversed(children)}
    if file := next((by_name[name] for name in METRICS_FILES if name in by_name), None):
        yield Source(prefix + file.name, Kind.METRICS_FILE, file, folder)
    for known in FORMATS:
        for found in known.find(folder, by_name):
            name = (prefix + found.path).rstrip("/") or "."
            location = folder / found.path if found.path else folder
            yield Source(name, found.kind, location, folder, known, found.saved_at)


def _subfolders(children: list[Location]) -> list[Location]:
    """Those that may hold training curves. A lone `test` is more likely the name of a run."""
    beside_training = any(child.name.lower() in ("train", "training") for child in children)
    return [
        child
        for child in children
        if not _NOT_SEARCHED.fullmatch(child.name)
        and not CHECKPOINT.fullmatch(child.name)
        and child.name not in (*PHASE_FOLDERS, *CHECKPOINT_FOLDERS)
        and not (beside_training and child.name.lower() in names.EVALUATION)
        and child.is_dir()
        and not is_case(child)
    ]
