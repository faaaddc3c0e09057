"""The `checkpoints` check: the values of real checkpoints, and the layout records of cases."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from msgspec import structs

from parity_cli.checks.checkpoints import events, weights
from parity_cli.checks.job import Job, Outcome, Side
from parity_cli.checks.tensors.matching import nested_paths
from parity_cli.model.errors import EvidenceError
from parity_cli.model.report import CheckResult, could_not_read, joined
from parity_cli.model.wording import some
from parity_cli.readers.case import is_case
from parity_cli.readers.tensors import find_tensor_files
from parity_cli.terms.options import Options
from parity_cli.terms.terms import Terms


def _asks_for_values(job: Job) -> bool:
    return job.options.values or job.options.weights_only


def _wants_layouts(job: Job) -> bool:
    if not (job.alone or job.options.resume or "checkpoints" in job.options.only):
        return False
    sides = (job.baseline, job.candidate)
    if any(map(events.has_records, sides)):
        return True
    # Cases that lack their records are BLOCKED, unless only values can have been meant.
    values_instead = _asks_for_values(job) or any(weights.presence(job))
    of_cases = any(is_case(side.location) for side in sides)
    return of_cases and (job.options.resume or not values_instead)


def presence(job: Job) -> tuple[bool, bool]:
    if _asks_for_values(job) or _wants_layouts(job):
        return True, True  # `run` names what is missing
    return weights.presence(job)


def run(job: Job) -> Outcome:
    if not _wants_layouts(job):
        return weights.run(job)
    records = _attempt(lambda job: Outcome(events.run(job)), job).result
    if not (_asks_for_values(job) or any(weights.presence(job))):
        return Outcome(records, unmet=("gates",))
    values = _attempt(weights.run, job)
    return replace(values, result=joined([values.result, _without_values_caveat(records)]))


def _attempt(part: Callable[[Job], Outcome], job: Job) -> Outcome:
    try:
        return part(job)
    except EvidenceError as error:
        return Outcome(could_not_read("checkpoints", error))


def _without_values_caveat(result: CheckResult) -> CheckResult:
    left_out = [item for item in result.not_checked if item.name != "values"]
    return structs.replace(result, not_checked=left_out)


def tell(job: Job) -> Terms:
    if (step := events.restored_step(job.candidate)) is None:
        return job.terms
    return replace(job.terms, timeline=replace(job.terms.timeline, restored=step))


def why_absent(job: Job) -> str | None:
    reasons = []
    if (job.candidate.location / "checkpoint").is_dir():
        reasons.append("layout records are checked only with --resume")
    if nested := nested_paths(job):
        reasons.append(f"--values compares the nested ones: {some(nested)}")
    if unread := [path for side in job.sides for path in side.load(find_tensor_files).unread]:
        reasons.append(f"the weights in {some(list(dict.fromkeys(unread)))} were not read")
    skipped = (side.load(find_tensor_files).not_checked.items() for side in job.sides)
    if others := {path: why for items in skipped for path, why in items if path not in unread}:
        reasons.append(f"not read: {some([f'{path} ({why})' for path, why in others.items()], 3)}")
    return "; ".join(reasons) or None


def describe(side: Side, options: Options) -> dict[str, Any]:
    values, records = weights.describe(side, options), events.describe(side)
    problems = [*values.get("problems", ()), *records.get("problems", ())]
    return values | records | {"problems": problems}
