"""The configs in subfolders: a model's components, and the checkpoints that are compared."""

from parity_cli.checks.job import Job
from parity_cli.checks.tensors.matching import is_ignored_path, wants_nested
from parity_cli.model.report import NotChecked
from parity_cli.model.source import Location
from parity_cli.readers.case import is_case
from parity_cli.readers.configs import find_component_configs, find_configs
from parity_cli.readers.tensors import find_tensor_files


def subfolder_configs(job: Job) -> tuple[list[str], list[NotChecked]]:
    """The paths that both sides must have, and those that are left out."""
    sides = job.baseline, job.candidate
    if not all(side.location.is_dir() and not is_case(side.location) for side in sides):
        return [], []
    ours, theirs = found = [side.load(find_tensor_files) for side in sides]
    paths = [
        path
        for side, files in zip(sides, found, strict=True)
        for path in find_component_configs(side.location, files)
    ]
    if nested := [folder for folder in ours.nested if folder in theirs.nested]:
        for folder in nested if wants_nested(job) else ():
            paths += [f"{folder}/{p}" for f in found for p in _of_checkpoint(f.nested[folder])]
    # A folder of several runs is no model, and their names need not agree.
    is_model = any(files.weights or files.parts for files in found)
    shared = {*nested, *(folder for folder in ours.folders if folder in theirs.folders)}
    counted, left_out = [], []
    for path in dict.fromkeys(paths):
        if is_ignored_path(job, path):
            left_out.append(NotChecked(path, "ignored"))
        elif is_model or path.rpartition("/")[0] in shared or path.startswith(tuple(nested)):
            counted.append(path)
        else:
            left_out.append(NotChecked(path, "in a folder that only one side has"))
    return counted, left_out


def _of_checkpoint(folder: Location) -> list[str]:
    if is_case(folder):
        return []
    return [*find_configs(folder), *find_component_configs(folder, find_tensor_files(folder))]
