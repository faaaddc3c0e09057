"""Reading, comparing and describing the tensor files of the sides."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from parity_cli.checks.job import Job, Outcome, Side
from parity_cli.checks.tensors.matching import (
    TRAINING_STATE,
    Match,
    is_ignored_path,
    match_sides,
    presence_of,
)
from parity_cli.checks.wording import one_sided_code
from parity_cli.model.errors import EvidenceError
from parity_cli.model.finding import Finding, blocked, unreadable
from parity_cli.model.report import CheckResult, NotChecked, conclude, joined
from parity_cli.model.sides import SIDES
from parity_cli.model.source import Location
from parity_cli.model.steps import StepRange
from parity_cli.model.tensors import TensorSet
from parity_cli.model.verdict import Verdict
from parity_cli.model.wording import some
from parity_cli.readers.tensors import TensorItem, find_tensor_files, read_tensors, step_in_name
from parity_cli.readers.tensors.repeated import forget_headers

if TYPE_CHECKING:
    from parity_cli.checks.tensors.limits import LimitOf

_WEIGHTS_FORM = re.compile(r"-\*-of-\d+|\.index\.json$")  # one file, or shards
_UNPAIRED = tuple(map(one_sided_code, SIDES))


def read_item(_: Location, item: TensorItem) -> TensorSet:
    """For `Side.load`."""
    content = item.read()
    return content if content.step is not None else replace(content, step=step_in_name(item.name))


def run_alone(job: Job, check: str, limit_of: "LimitOf | None" = None) -> Outcome:
    """A check that was asked for by name takes every tensor file, or says why there is none."""
    matching = match_sides(job, for_weights=check == "checkpoints")
    for side, present in zip(
        (job.baseline, job.candidate), presence_of(matching.matches), strict=True
    ):
        found = side.load(find_tensor_files)
        if not (present or found.items or (matching.unread and check == "checkpoints")):
            side.load(read_tensors)  # raises, with the reason
    return compare_matches(job, check, matching.matches, matching.not_checked, limit_of)


def compare_matches(
    job: Job,
    check: str,
    matches: Sequence[Match],
    not_checked: dict[str, str],
    limit_of: "LimitOf | None" = None,
) -> Outcome:
    from parity_cli.checks.tensors.engine import compare_sets
    from parity_cli.checks.tensors.evidence import SetPair

    sets, findings, notes = [], [], []
    left_out = _outside_the_steps(job, matches)
    for match in (match for match in matches if match.name not in left_out):
        if match.baseline is None or match.candidate is None:
            findings.append(_one_sided(job, match))
            continue
        baseline = _read(job.baseline, match.baseline, findings)
        candidate = _read(job.candidate, match.candidate, findings)
        if baseline is not None and candidate is not None:
            findings += _steps_apart(job, baseline, candidate)
            sets.append(
                SetPair(baseline, candidate, match.name, _is_saved_state(job, check, match))
            )
        if match.name and match.baseline.name != match.candidate.name:
            notes.append(f"{match.baseline.name} was paired with {match.candidate.name}")
    forget_headers()
    outcome = compare_sets(
        sets,
        job.terms,
        job.options,
        check=check,
        alone=job.alone,
        limit_of=limit_of,
        findings=findings,
        not_checked=[NotChecked(*entry) for entry in (not_checked | left_out).items()],
        notes=notes,
    )
    if outcome.result.verdict is not Verdict.PASS:
        return outcome
    kept = [match for match in matches if match.name not in left_out]
    return _vouched_by_copies(job, outcome, kept, limit_of)


def _vouched_by_copies(
    job: Job, outcome: Outcome, matches: Sequence[Match], limit_of: "LimitOf | None"
) -> Outcome:
    """Where a folder holds its weights twice, the one that passed may be a leftover."""
    from parity_cli.checks.tensors.engine import compare_sets
    from parity_cli.checks.tensors.evidence import SetPair

    result = outcome.result
    for match, copy in [(held, copy) for held in matches for copy in held.copies]:
        in_baseline = copy.baseline != match.baseline
        taken = match.baseline if in_baseline else match.candidate
        if not (taken and copy.baseline and copy.candidate) or is_ignored_path(job, copy.name):
            continue
        against: list[Finding] = []
        ours = _read(job.baseline, copy.baseline, against)
        theirs = _read(job.candidate, copy.candidate, against)
        sets = [SetPair(ours, theirs, match.name, True)] if ours and theirs else []
        second = compare_sets(
            sets, job.terms, job.options, check=result.name, alone=False, limit_of=limit_of
        ).result
        against += second.findings
        if _WEIGHTS_FORM.sub("", taken.name) != _WEIGHTS_FORM.sub("", copy.name):
            # Another format may name, keep or drop tensors in its own way, or not be fetched.
            against = [f for f in against if f.verdict is Verdict.FAIL and f.code not in _UNPAIRED]
        if against:
            side = (job.baseline if in_baseline else job.candidate).location
            message = (
                f"{side} holds its weights twice: {taken.name} agrees with the other side, "
                f"but {copy.name} does not ({against[0].message})"
            )
            advice = "remove the one that is left over, or name the file to compare"
            doubt = blocked("ambiguous", message, advice, file=str(side / copy.name))
            result = with_findings(result, [doubt])
        if against or second.verdict is Verdict.PASS:
            listed = [item for item in result.not_checked if item.name != copy.name]
            result = replace(result, not_checked=listed)
    return dataclasses.replace(outcome, result=result)


def with_findings(result: CheckResult, findings: Sequence[Finding]) -> CheckResult:
    return joined([result, conclude(result.name, findings, compared=0)])


def _outside_the_steps(job: Job, matches: Sequence[Match]) -> dict[str, str]:
    """The files of steps that --steps leaves out, or that precede a resumed candidate."""
    timeline = job.terms.timeline
    if timeline.span == StepRange() and not timeline.resume:
        return {}
    steps = {}
    for match in matches:
        side, item = (
            (job.baseline, match.baseline) if match.baseline else (job.candidate, match.candidate)
        )
        content = _read(side, item, []) if item and match.name else None
        if content is not None and content.step is not None:
            steps[match] = content.step + (0 if match.baseline else timeline.offset)
    counted = timeline.counted(
        min((s for match, s in steps.items() if match.candidate), default=None)
    )
    return {
        match.name: "before the resume" if step in timeline.span else "outside --steps"
        for match, step in steps.items()
        if step not in counted
    }


def _steps_apart(job: Job, baseline: TensorSet, candidate: TensorSet) -> Iterator[Finding]:
    """Files whose names tell no step pair by name alone, which an offset may contradict."""
    offset, ours, theirs = job.terms.timeline.offset, baseline.step, candidate.step
    if offset and ours is not None and theirs is not None and theirs + offset != ours:
        message = f"{baseline.label} is of step {ours}, and {candidate.label} of step {theirs}"
        advice = f"give files whose steps lie {offset} apart, or leave out --step-offset"
        yield blocked("no_shared_step", message, advice, step=ours, file=candidate.label)


def _is_saved_state(job: Job, check: str, match: Match) -> bool:
    in_folder = match.weights and job.baseline.location.is_dir()
    lone = check == "checkpoints" and (match.weights or not match.name)
    return in_folder or lone or TRAINING_STATE.fullmatch(match.name) is not None


def _read(side: Side, item: TensorItem, findings: list[Finding]) -> TensorSet | None:
    try:
        return side.load(read_item, item)
    except EvidenceError as error:
        findings.append(unreadable(error))
        return None


def _one_sided(job: Job, match: Match) -> Finding:
    role, side = ("candidate", job.candidate) if match.baseline else ("baseline", job.baseline)
    if match.name:
        message = f"the {role} {side.location} has no {match.name}, but the other side has"
        advice = f"add it, or leave it out with --ignore {match.name!r}"
    else:
        held = [item.name for item in side.load(find_tensor_files).items]
        message = f"the {role} {side.location} has no weights" + (
            f", only {some(held)}" if held else ""
        )
        advice = "name the file or the checkpoint itself"
    return blocked("missing", message, advice, file=str(side.location / match.name))


def describe_items(side: Side, items: dict[str, TensorItem]) -> dict[str, object]:
    """The keys of `parity inspect`. `items` maps the prefix of each one's names to it."""
    tensors, files = {}, {}
    values: dict[str, str] = {}
    notes: list[str] = []
    problems: list[EvidenceError] = []
    for prefix, item in items.items():
        try:
            content = side.load(read_item, item)
        except EvidenceError as error:
            problems.append(error)
            continue
        for name, tensor in content.tensors.items():
            tensors[prefix + name] = {"shape": list(tensor.shape), "dtype": tensor.dtype}
        values |= {prefix + name: type(value).__name__ for name, value in content.values.items()}
        count = len(content.tensors)
        files[item.name] = {"format": content.format, "tensors": count, "step": content.step}
        notes += content.notes
        problems += [*content.problems, *content.unreadable.values()]
    found = {"tensors": tensors, "values": values, "tensor_files": files}
    return {key: part for key, part in found.items() if part} | {
        "notes": notes,
        "problems": problems,
    }
