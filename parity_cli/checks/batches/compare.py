"""Whether two streams hold the same batches. Data is exact: no tolerance applies to it."""

from collections.abc import Iterator

from msgspec.structs import replace

from parity_cli.model.batches import BatchStream, Field
from parity_cli.model.finding import Finding, blocked, fail, unreadable
from parity_cli.model.place import Place, Stage
from parity_cli.model.report import MAX_LISTED_FINDINGS, CheckResult, NotChecked, conclude
from parity_cli.model.wording import count, some
from parity_cli.terms.terms import Terms

CHECK = "batches"
_SAME_DATA = "give both runs the same data, order, seed and padding"

Fields = dict[str, Field]


def differing_paths(baseline: Fields, candidate: Fields, terms: Terms) -> list[str]:
    return [
        path
        for path in baseline | candidate
        if not (
            path in baseline and path in candidate and _same(baseline[path], candidate[path], terms)
        )
        and not terms.ignores(path)
    ]


def _same(ours: Field, theirs: Field, terms: Terms) -> bool:
    return ours.same_as(replace(theirs, type=ours.type) if terms.allow_cast else theirs)


def compare_streams(
    baseline: BatchStream, candidate: BatchStream, terms: Terms, last_step: int | None = None
) -> tuple[CheckResult, int | None]:
    """The verdict, and the first step whose batches differ. Both must reach `last_step`."""
    shared = [step for step in baseline.batches if step in candidate.batches]
    paths = {step: baseline.batches[step] | candidate.batches[step] for step in shared}
    ignored = sorted(filter(terms.ignores, {path for found in paths.values() for path in found}))
    judged = [step for step in shared if paths[step].keys() - set(ignored)]
    differing = [
        (step, path)
        for step in judged
        for path in differing_paths(baseline.batches[step], candidate.batches[step], terms)
    ]
    findings = [
        _difference(baseline, candidate, *at, terms) for at in differing[:MAX_LISTED_FINDINGS]
    ]
    unlisted = len(differing) - len(findings)
    parts_at = differing[0][0] if differing else None
    if parts_at is not None and (cause := _shift(baseline, candidate, parts_at)):
        details = findings[0].details
        details.update(cause=cause, next=details.pop("next"))
    findings += map(unreadable, [*baseline.problems, *candidate.problems])
    findings += _on_lengths(baseline, candidate, last_step)
    agreed = [step for step in judged if parts_at is not None and step < parts_at]
    result = conclude(
        CHECK,
        findings,
        compared=len(judged),
        unlisted=unlisted,
        unit="batches",
        limits=["exact equality (data has no tolerance)"],
        not_checked=[NotChecked(some(ignored), "ignored")] if ignored else [],
        last_agreed=Place(step=agreed[-1], stage=Stage.DATA) if agreed else None,
    )
    return result, parts_at


def _kind(field: Field) -> str:
    return field.type if field.shape is None else f"{field.type} {list(field.shape)}"


def _difference(
    baseline: BatchStream, candidate: BatchStream, step: int, path: str, terms: Terms
) -> Finding:
    ours, theirs = baseline.batches[step].get(path), candidate.batches[step].get(path)
    details = {}
    if ours is None or theirs is None:
        has, lacks = ("baseline", "candidate") if ours else ("candidate", "baseline")
        code = "missing_field" if ours else "extra_field"
        problem = f"is in the {has} but not in the {lacks}"
    elif _kind(ours) != _kind(theirs):
        code = "dtype_mismatch" if ours.type != theirs.type else "shape_mismatch"
        problem = f"is {_kind(ours)} in the baseline and {_kind(theirs)} in the candidate"
    else:
        code, problem = "batch_differs", "differs"
        if ours.preview != theirs.preview:
            details["first"] = f"baseline {ours.preview}  candidate {theirs.preview}"
    message = f"step {step}: {'item ' * path[:1].isdigit()}{path} {problem}"
    if (
        terms.allow_cast
        and ours
        and theirs
        and ours.type != theirs.type
        and ours.shape == theirs.shape
    ):
        advice = "digests cannot compare values across dtypes: record this field in one dtype"
        return blocked(
            "hash_not_comparable", message, advice, step=step, stage=Stage.DATA, name=path
        )
    details["next"] = _SAME_DATA
    return fail(code, message, step=step, stage=Stage.DATA, name=path, details=details)


def _shift(baseline: BatchStream, candidate: BatchStream, step: int) -> str | None:
    """Where else a batch of this step occurs: the mark of a skipped or repeated batch."""
    sides = {"baseline": baseline.batches, "candidate": candidate.batches}
    for role, other in (("candidate", "baseline"), ("baseline", "candidate")):
        for elsewhere, fields in sides[other].items():
            if fields and fields == sides[role][step]:
                return f"the {role}'s batch is the {other}'s batch of step {elsewhere}"
    return None


def _extent(stream: BatchStream) -> str:
    steps = list(stream.batches)
    if stream.goes_on:
        return f"at least {count(len(steps), 'batch', 'batches')}"
    span = f" (steps {steps[0]} to {steps[-1]})" if len(steps) > 1 else ""
    return count(len(steps), "batch", "batches") + span


def _on_lengths(
    baseline: BatchStream, candidate: BatchStream, last_step: int | None
) -> Iterator[Finding]:
    lengths = f"the baseline has {_extent(baseline)} and the candidate {_extent(candidate)}"
    data = {"baseline_batches": len(baseline.batches), "candidate_batches": len(candidate.batches)}
    lone = baseline.batches.keys() ^ candidate.batches.keys()
    # Damage, which is reported by itself, may have cost a stream the steps that it lacks.
    lacked = [s for s in lone if not (candidate if s in baseline.batches else baseline).problems]
    if lacked:
        fields = {"step": min(lacked), "stage": Stage.DATA, "data": data}
        advice = "record the same steps on both sides, or choose some with --steps A:B"
        if baseline.ends_with_data and candidate.ends_with_data:
            yield fail("length_differs", lengths, details={"next": advice}, **fields)
        else:
            yield blocked("missing_steps", lengths, advice, **fields)
    elif not lone and last_step is not None and last_step not in baseline.batches:
        message = f"both streams end before step {last_step}: {lengths}"
        yield blocked("ended_early", message, "ask for fewer steps", stage=Stage.DATA, data=data)
