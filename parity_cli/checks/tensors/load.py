"""The check "tensors": goldens, taps, step traces and every tensor file but the weights."""

from typing import TYPE_CHECKING, Any

from parity_cli.checks.job import Job, Outcome, Side
from parity_cli.checks.tensors.files import compare_matches, describe_items, run_alone
from parity_cli.checks.tensors.matching import match_sides, presence_of
from parity_cli.readers.tensors import find_tensor_files
from parity_cli.terms.options import Options

if TYPE_CHECKING:
    from parity_cli.checks.tensors.limits import LimitOf


def presence(job: Job) -> tuple[bool, bool]:
    return presence_of(match_sides(job).select(weights=False))


def run(job: Job) -> Outcome:
    from parity_cli.checks.tensors.gated import run_gated

    return run_gated(job, "tensors", lambda limit_of: _run(job, limit_of))


def _run(job: Job, limit_of: "LimitOf | None") -> Outcome:
    if job.alone:
        return run_alone(job, "tensors", limit_of)
    matching = match_sides(job)
    listed_with_weights = all(presence_of(matching.select(weights=True)))
    not_checked = {} if listed_with_weights else matching.not_checked
    return compare_matches(job, "tensors", matching.select(weights=False), not_checked, limit_of)


def describe(side: Side, options: Options) -> dict[str, Any]:
    found = side.load(find_tensor_files)
    several = len(found.items) > 1
    return describe_items(
        side, {f"{name}:" if several else "": item for name, item in found.others.items()}
    )
