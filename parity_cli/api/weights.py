"""The values of real checkpoints: one half of the check "checkpoints"."""

from dataclasses import replace
from typing import Any

from parity_cli.api.job import Job, Outcome, Side
from parity_cli.api.options import Options
from parity_cli.api.tensor_files import compare_matches, describe_items, run_alone
from parity_cli.api.tensor_matching import Match, match_folders, match_sides, presence_of
from parity_cli.model.source import Location
from parity_cli.readers.tensors import find_tensor_files

_CHECK = "checkpoints"


def presence(job: Job) -> tuple[bool, bool]:
    return presence_of(match_sides(job).select(weights=True))


def run(job: Job) -> Outcome:
    if job.alone:
        return run_alone(job, _CHECK)
    matching = match_sides(job)
    return compare_matches(job, _CHECK, matching.select(weights=True), matching.not_checked)


def run_nested(job: Job) -> Outcome:
    """For --values: the checkpoints below the two sides, paired by path."""
    baseline, candidate = (s.load(find_tensor_files).nested for s in (job.baseline, job.candidate))
    matches, not_checked = [], {}
    for path in baseline | candidate:
        if job.terms.ignores(path):
            not_checked[path] = "ignored"
        elif path in baseline and path in candidate:
            matches += _inside(path, baseline[path], candidate[path])
        else:
            not_checked[path] = "a checkpoint that only one side has"
    return compare_matches(job, _CHECK, matches, not_checked)


def _inside(path: str, baseline: Location, candidate: Location) -> list[Match]:
    matching = match_folders(find_tensor_files(baseline), find_tensor_files(candidate))
    return [
        replace(match, name=f"{path}/{match.name}".rstrip("/"), weights=True)
        for match in matching.matches
    ]


def describe(side: Side, options: Options) -> dict[str, Any]:
    found = side.load(find_tensor_files)
    described: dict[str, Any] = describe_items(side, {"": found.weights} if found.weights else {})
    skipped = {
        **found.not_checked,
        **dict.fromkeys(found.spare, "the weights again"),
        **dict.fromkeys(found.nested, "a nested checkpoint"),
    }
    described["notes"] += [f"not read: {path} ({reason})" for path, reason in skipped.items()]
    return described
