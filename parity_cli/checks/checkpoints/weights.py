"""The values of real checkpoints: one half of the check "checkpoints"."""

from functools import partial
from typing import Any

from parity_cli.checks.job import Job, Outcome, Side
from parity_cli.checks.tensors.files import compare_matches, describe_items, run_alone
from parity_cli.checks.tensors.matching import NESTED, match_sides, presence_of
from parity_cli.readers.tensors import find_tensor_files
from parity_cli.terms.options import Options

_CHECK = "checkpoints"


def presence(job: Job) -> tuple[bool, bool]:
    return presence_of(match_sides(job).select(weights=True))


def run(job: Job) -> Outcome:
    from parity_cli.checks.tensors.gated import run_gated

    if job.alone:
        return run_gated(job, _CHECK, partial(run_alone, job, _CHECK))
    matching, options = match_sides(job), job.options
    compare = partial(
        compare_matches, job, _CHECK, matching.select(weights=True), matching.not_checked
    )
    others_follow = "tensors" in (options.only or ["tensors"]) and "tensors" not in options.skip
    last = not (others_follow and matching.select(weights=False))
    return run_gated(job, _CHECK, compare, last=last)


def describe(side: Side, options: Options) -> dict[str, Any]:
    found = side.load(find_tensor_files)
    items = {"": found.weights} if found.weights else {}
    items |= {f"{path}:": item for path, item in found.parts.items()}
    described: dict[str, Any] = describe_items(side, items)
    skipped = {
        **found.not_checked,
        **dict.fromkeys(found.spare, "the weights again"),
        **dict.fromkeys(found.nested, NESTED),
    }
    described["notes"] += [f"not read: {path} ({reason})" for path, reason in skipped.items()]
    return described
