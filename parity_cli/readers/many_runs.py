"""Whether a folder is one run, or holds many."""

import re

from msgspec import Struct

from parity_cli.model.curves import CurveSet
from parity_cli.model.errors import EvidenceError
from parity_cli.model.lazy_regex import lazy_regex
from parity_cli.model.recording import RECORDING_FILE
from parity_cli.model.run_curves import LOSS
from parity_cli.model.source import Location
from parity_cli.readers.case import is_case
from parity_cli.readers.curves import Source, find_curves, read_curves
from parity_cli.readers.curves.discovery import METRICS_FILES, other_files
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
        # The same file below, on both sides, is another run even where its loss is the same.
        own = [s.name for s in sources if s.folder == folder and s.kind is not Kind.OTHER_FILE]

        def is_alike(stray: Location) -> bool:
            return (other / stray.name).is_dir() and any((stray / name).is_file() for name in own)

        return any(self._counts(stray, None if is_alike(stray) else one) for stray in strays)

    def _counts(self, stray: Location, beside: CurveSet | None) -> bool:
        """Whether it holds a training run, and not tables of results or a copy of `beside`."""
        from parity_cli.readers.curves.same_run import is_another_run  # NumPy is slow to import

        try:
            own = read_curves(stray, pattern=self.pattern, wanted=())
        except EvidenceError:  # a case, or several more
            files = [s.location for s in find_curves(stray) if s.kind is Kind.OTHER_FILE]
            whole = not (files and stray.is_dir()) or _is_whole(stray)
            return whole or any(self._counts(file, None) for file in files)
        return is_another_run(beside, own) if beside else bool(own.keys_for(LOSS))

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
        strays = [
            child
            for name, child in members(folder).items()
            if name not in searched
            and not _OF_ONE_RUN.fullmatch(name)
            and child.is_dir()
            and not (at_top and _is_part_of(folder, child))
            and self.holds_any(child)
        ]
        if at_top and len(strays) == 1 and sources[0].kind is not Kind.TRACKER:
            # As the Trainer's `runs/` is, with a folder for each launch.
            tracked = [source.kind is Kind.TRACKER for source in find_curves(strays[0])]
            return [] if tracked and all(tracked) else strays
        return strays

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
        if not file.is_file() or (file.parent.name == "logprobs" and ".jsonl" in file.name):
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
    if _SAVED_OR_RANK.search(child.name):
        return True
    if _NAMED_BY_A_LOGGER.search(child.name):  # unless the same program wrote there too
        return not (members(run).keys() & members(child).keys() & {*METRICS_FILES})
    events = [["tfevents" in name for name in members(folder)] for folder in (run, child)]
    return any(events[0]) and all(events[1])


def _is_whole(folder: Location) -> bool:
    return is_case(folder) or (folder / RECORDING_FILE).is_file() or bool(case_metrics(folder))
