"""Whether a folder is one run, or holds many."""

import re

from msgspec import Struct

from parity_cli.model.errors import EvidenceError
from parity_cli.model.lazy_regex import lazy_regex
from parity_cli.model.recording import RECORDING_FILE
from parity_cli.model.source import Location
from parity_cli.readers.case import is_case
from parity_cli.readers.curves import Source, find_curves, read_curves
from parity_cli.readers.curves.discovery import other_files
from parity_cli.readers.curves.format import Kind
from parity_cli.readers.runs import case_metrics, has_curves
from parity_cli.readers.tensors import find_tensor_files

MAX_DEPTH = 8
_MAX_FILES = 20_000
TEXT_FILE = lazy_regex(r".*\.(log|out|txt|csv|tsv|jsonl?|ndjson)(\.gz)?|stdout|loss", re.IGNORECASE)
_NEVER = lazy_regex(r"\..*|__pycache__|node_modules|venv")
# What one run keeps in folders of its own.
_OF_ONE_RUN = lazy_regex(
    r"logs?|files|wandb|mlruns|artifacts|eval|evaluation|val|valid|validation|checkpoints?(-\d+)?"
)
_NAMED_BY_A_LOGGER = lazy_regex(
    r"(^|/)((\w+_)?logs?|tb\w*|tensorboard|wandb|mlruns|version_\d+|checkpoint-\d+)(/|$)|tfevents"
    r"|\d{4}-?\d\d-?\d\d|\d\d-\d\d-\d\d"
)
_SAVED_OR_RANK = lazy_regex(r"(step|iter|epoch|rank|ckpt|checkpoint)[-_=]?\d|^(best|final|last)")


def members(folder: Location) -> dict[str, Location]:
    return {child.name: child for child in folder.children() if not _NEVER.fullmatch(child.name)}


class RunFinder(Struct):
    pattern: str | None  # for logs in no known format
    _opened: int = 0

    def holds_many(self, folder: Location, other: Location) -> bool:
        """Whether no one run stands for the folder, which is to be compared with `other`."""
        if _is_whole(folder):
            return False
        sources = find_curves(folder)
        if not sources and not self.pattern:
            return find_tensor_files(folder).weights is None and self.holds_any(folder)
        strays = [*self._strays(folder, sources), *self._logs_above(folder, sources, other)]
        if len(sources) == 1 and not (strays or self.pattern):
            return False
        try:
            one = read_curves(folder, pattern=self.pattern, wanted=())
        except EvidenceError as error:
            return error.code == "ambiguous" or bool(strays) or not sources
        from parity_cli.readers.curves.same_run import is_another_run  # NumPy is slow to import

        try:
            return any(
                is_another_run(one, read_curves(s, pattern=self.pattern, wanted=())) for s in strays
            )
        except EvidenceError:  # a case, or several more
            return True

    def must_be_opened(self, *folders: Location) -> bool:
        """Whether what they hold is to be paired by name, and not as the parts of one run."""
        both = zip(folders, folders[::-1], strict=True)
        if any(self.holds_any(own) and self.holds_many(own, other) for own, other in both):
            return True
        found = [[] if _is_whole(folder) else find_curves(folder) for folder in folders]
        names = {source.name for sources in found for source in sources}
        if not all(found) or any(map(_NAMED_BY_A_LOGGER.search, names)):
            return False
        goldens = all(name.startswith("golden") for name in names) and len(names) > 1
        return goldens or not any(child.is_file() for f in folders for child in members(f).values())

    def holds_any(self, place: Location, depth: int = 0) -> bool:
        if not place.is_dir():
            return TEXT_FILE.fullmatch(place.name) is not None and self._is_run(place)
        if _is_whole(place) or (depth == 0 and find_curves(place)):
            return True
        below = members(place).values() if depth < MAX_DEPTH else ()
        return any(self.holds_any(child, depth + 1) for child in below)

    def _strays(self, folder: Location, sources: list[Source]) -> list[Location]:
        """Subfolders with runs that the search for one run passes over."""
        at_top = any(source.folder == folder for source in sources)
        if not at_top and any(source.saved_at is not None for source in sources):
            return []
        searched = {source.name.partition("/")[0] for source in sources}
        return [
            child
            for name, child in members(folder).items()
            if name not in searched
            and not _OF_ONE_RUN.fullmatch(name)
            and child.is_dir()
            and not (at_top and _is_part_of(folder, child))
            and self.holds_any(child)
        ]

    def _logs_above(
        self, folder: Location, sources: list[Source], other: Location
    ) -> list[Location]:
        """The search prefers a run below. A log that only one side has is likely its job's."""
        places = (source.name.rpartition("/")[0] or source.name for source in sources)
        if any(s.folder == folder for s in sources) or any(map(_NAMED_BY_A_LOGGER.search, places)):
            return []
        shared = (
            s for s in other_files(folder) if s.folder == folder and (other / s.name).is_file()
        )
        return [source.location for source in shared if self._is_run(source.location)]

    def _is_run(self, file: Location) -> bool:
        self._opened += 1
        if self._opened > _MAX_FILES:
            raise EvidenceError(file.parent, "holds too many files to search", "name a subfolder")
        if not file.is_file():
            return False
        if not self.pattern:
            return has_curves(file)
        try:
            return bool(read_curves(file, pattern=self.pattern, wanted=()).curves)
        except EvidenceError as error:
            return error.code != "unknown_format"


def has_own_run(folder: Location) -> bool:
    """Whether a logger wrote into the folder itself."""
    sources = find_curves(folder)
    return any(source.folder == folder and source.kind is not Kind.OTHER_FILE for source in sources)


def _is_part_of(run: Location, child: Location) -> bool:
    """A logger's or a checkpoint's folder, or one that TensorBoard makes for a group of scalars."""
    if _NAMED_BY_A_LOGGER.search(child.name) or _SAVED_OR_RANK.search(child.name):
        return True
    events = [["tfevents" in name for name in members(folder)] for folder in (run, child)]
    return any(events[0]) and all(events[1])


def _is_whole(folder: Location) -> bool:
    return is_case(folder) or (folder / RECORDING_FILE).is_file() or bool(case_metrics(folder))
