"""The files beside a model that say how it is fed and sampled."""

from collections.abc import Iterable

from parity_cli.checks.job import Job
from parity_cli.checks.tensors.matching import is_ignored_path
from parity_cli.model.report import NotChecked
from parity_cli.model.sides import SIDES
from parity_cli.model.source import Location
from parity_cli.readers.case import is_case
from parity_cli.readers.configs.hub import COMPANION_NAMES

_TOKENIZER_FOLDERS = ("tokenizer", "tokenizer_2", "tokenizer_3")


def companion_paths(job: Job, components: Iterable[str]) -> tuple[list[str], list[NotChecked]]:
    """Those that both sides have, and the rest: a model is often saved without its tokenizer."""
    sides = [side.location for side in job.sides]
    if not all(side.is_dir() and not is_case(side) for side in sides):
        return [], []
    folders = dict.fromkeys(path.rpartition("/")[0] for path in components)
    ours, theirs = (_found(side, folders) for side in sides)
    shared, left_out = [], []
    for path in sorted((ours | theirs) - set(components)):
        if is_ignored_path(job, path):
            left_out.append(NotChecked(path, "ignored"))
        elif path in ours & theirs:
            shared.append(path)
        else:
            left_out.append(NotChecked(path, f"only the {SIDES[path in theirs]} has it"))
    return shared, left_out


def _found(side: Location, folders: Iterable[str]) -> set[str]:
    names = {child.name for child in side.children()}
    below = [*folders, *(name for name in _TOKENIZER_FOLDERS if name in names)]
    paths = {f"{folder}/{child.name}" for folder in below for child in (side / folder).children()}
    return {path for path in names | paths if path.rpartition("/")[2] in COMPANION_NAMES}
