"""The values of real checkpoints: one half of the check "checkpoints"."""

from dataclasses import replace
from functools import partial
from typing import Any

from parity_cli.checks.job import Job, Outcome, Side
from parity_cli.checks.tensors.files import (
    compare_matches,
    describe_items,
    run_alone,
    with_findings,
)
from parity_cli.checks.tensors.matching import (
    NESTED,
    Matching,
    latest_of,
    match_sides,
    presence_of,
    rests_on_curves,
)
from parity_cli.model.errors import EvidenceError
from parity_cli.model.finding import Finding, blocked
from parity_cli.model.report import conclude
from parity_cli.model.wording import some
from parity_cli.readers.tensors import find_tensor_files
from parity_cli.readers.tensors.unread import OPAQUE, UNREAD
from parity_cli.terms.options import Options

_CHECK = "checkpoints"
_BLOCK_BYTES = 8 << 20


def presence(job: Job) -> tuple[bool, bool]:
    if _unread(job):
        return True, True  # `run` names them
    return presence_of(match_sides(job).select(weights=True))


def run(job: Job) -> Outcome:
    matching = match_sides(job)
    has_weights = bool(matching.select(weights=True))
    unread = _unread(job, unless_identical=has_weights)
    if unread and not (matching.matches if job.alone else has_weights):
        return Outcome(conclude(_CHECK, unread, compared=0))
    outcome = _with_settings(job, _compare(job, matching))
    return replace(outcome, result=with_findings(outcome.result, unread)) if unread else outcome


def _with_settings(job: Job, outcome: Outcome) -> Outcome:
    result = outcome.result
    for sets in getattr(outcome.evidence, "sets", ()):
        if sets.baseline.state.settings or sets.candidate.state.settings:
            from parity_cli.checks.checkpoints.settings import with_settings_judged

            result = with_settings_judged(result, sets, job)
    return replace(outcome, result=result)


def _compare(job: Job, matching: Matching) -> Outcome:
    from parity_cli.checks.tensors.gated import run_gated

    if job.alone:
        return run_gated(job, _CHECK, partial(run_alone, job, _CHECK))
    options = job.options
    compare = partial(
        compare_matches, job, _CHECK, matching.select(weights=True), matching.not_checked
    )
    others_follow = "tensors" in (options.only or ["tensors"]) and "tensors" not in options.skip
    last = not (others_follow and matching.select(weights=False))
    return run_gated(job, _CHECK, compare, last=last)


def _is_identical(job: Job, path: str) -> bool:
    ours, theirs = (side.location / path for side in job.sides)
    try:
        size = ours.size()
        blocks = ((at, min(_BLOCK_BYTES, size - at)) for at in range(0, size, _BLOCK_BYTES))
        return size == theirs.size() and all(ours.read(*b) == theirs.read(*b) for b in blocks)
    except EvidenceError:
        return False


def _unread(job: Job, *, unless_identical: bool = False) -> list[Finding]:
    """Weights that cannot be read leave a verdict nothing to rest on, unless it has curves."""
    matching = match_sides(job)
    if not matching.unread or rests_on_curves(job):
        return []
    unsure = {path for path in matching.unread if matching.not_checked.get(path) == OPAQUE}
    paths = [
        path
        for path in matching.unread
        if not (path in unsure and job.of_cases)
        and not ((unless_identical or path in unsure) and _is_identical(job, path))
    ]
    if not paths:
        return []
    message = f"the weights in {some(paths)} are {UNREAD}"
    if unsure.issuperset(paths):
        message = f"the sides differ in {some(paths)}: {OPAQUE}, which may be the weights"
    advice = "save them as safetensors; --ignore PATH gives a verdict that says nothing of them"
    holder = job.baseline if (job.baseline.location / paths[0]).is_file() else job.candidate
    return [blocked("unknown_format", message, advice, file=str(holder.location / paths[0]))]


def describe(side: Side, options: Options) -> dict[str, Any]:
    found = side.load(find_tensor_files)
    if found.latest and not found.parts:
        found = latest_of(found)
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
