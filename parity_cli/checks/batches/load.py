"""The check "batches": recorded input streams, or else the input hashes of two runs."""

from typing import Any

from msgspec.structs import replace

from parity_cli.checks.job import Job, Outcome, Side
from parity_cli.model.batches import BATCHES_FILE, BatchStream, Field
from parity_cli.model.errors import EvidenceError
from parity_cli.model.report import CheckResult, could_not_read, joined
from parity_cli.model.source import Location
from parity_cli.model.wording import some
from parity_cli.readers.batches import find_batch_streams, read_batch_stream
from parity_cli.terms.options import Options

_SHOWN_DIGITS = 12
_PAIRING = "pairing of fields"


def presence(job: Job) -> tuple[bool, bool]:
    """Input hashes do not count here: the curves check has them."""
    return bool(job.baseline.load(find_batch_streams)), bool(job.candidate.load(find_batch_streams))


def run(job: Job) -> Outcome:
    found = None
    if all(presence(job)):
        parts = [_compare_files(job, *names) for names in _paired_names(job)]
    else:
        parts = [_compare(job, *_hashes_of_runs(job))]
        from parity_cli.checks.curves.load import extents

        found = extents(job)
    parted = [step for _, step in parts if step is not None]
    return Outcome(joined([result for result, _ in parts]), None, min(parted, default=None), found)


def describe(side: Side, options: Options) -> dict[str, Any]:
    streams = {name: side.load(_read_named, name) for name in side.load(find_batch_streams)}
    facts = {
        name: {
            "count": len(stream.batches),
            "first_step": min(stream.batches, default=None),
            "last_step": max(stream.batches, default=None),
            "fields": list({path: None for fields in stream.batches.values() for path in fields}),
        }
        for name, stream in streams.items()
    }
    problems = [problem for stream in streams.values() for problem in stream.problems]
    return {"batches": facts, "problems": problems} if streams else {}


def _paired_names(job: Job) -> list[tuple[str, str]]:
    baseline, candidate = (side.load(find_batch_streams) for side in (job.baseline, job.candidate))
    a_file_is_named = not (job.baseline.location.is_dir() and job.candidate.location.is_dir())
    if a_file_is_named and len(baseline) == len(candidate) == 1:
        return [(next(iter(baseline)), next(iter(candidate)))]
    return [(name, name) for name in sorted(baseline | candidate)]


def _read_named(location: Location, name: str) -> BatchStream:
    if (file := find_batch_streams(location).get(name)) is None:
        problem = f"has no {name}, but the other side has"
        raise EvidenceError(location, problem, "add it, or name two files", code="missing")
    return read_batch_stream(file)


def _compare_files(job: Job, ours: str, theirs: str) -> tuple[CheckResult, int | None]:
    try:
        streams = job.baseline.load(_read_named, ours), job.candidate.load(_read_named, theirs)
    except EvidenceError as error:
        return could_not_read("batches", error), None
    result, parts_at = _compare(job, *streams)
    if ours != BATCHES_FILE:  # one of several, such as a rank's
        findings = [
            found if found.file else replace(found, file=ours, message=f"{ours}, {found.message}")
            for found in result.findings
        ]
        result = replace(result, findings=findings)
    return result, parts_at


def _compare(
    job: Job, baseline: BatchStream, candidate: BatchStream
) -> tuple[CheckResult, int | None]:

    from parity_cli.checks.batches.compare import compare_streams

    timeline = job.terms.timeline
    paths = (
        {path for fields in s.batches.values() for path in fields} for s in (baseline, candidate)
    )
    spelling, _ = job.terms.naming.as_baseline(*paths)
    moved = {
        step + timeline.offset: {spelling.get(path, path): field for path, field in fields.items()}
        for step, fields in candidate.batches.items()
    }
    span = timeline.counted(min(moved, default=None))

    def within(stream: BatchStream) -> BatchStream:
        kept = {step: fields for step, fields in stream.batches.items() if step in span}
        return replace(stream, batches=kept)

    streams = within(baseline), within(replace(candidate, batches=moved))
    return compare_streams(*streams, job.terms, span.last)


def _hashes_of_runs(job: Job) -> tuple[BatchStream, BatchStream]:
    from parity_cli.readers.runs import case_metrics, may_hold_input_hashes

    sides = job.baseline, job.candidate
    if not all(side.load(may_hold_input_hashes) for side in sides):
        lacking = (side for side in sides if not side.load(find_batch_streams))
        raise _no_stream(min(lacking, key=lambda side: bool(side.load(case_metrics))))
    streams = _hashes(job, job.baseline, "baseline"), _hashes(job, job.candidate, "candidate")
    _add_pairings(job, *streams)
    return streams


def _add_pairings(job: Job, baseline: BatchStream, candidate: BatchStream) -> None:
    """An input hash takes each field by itself, so it is blind to labels on the wrong inputs."""
    from parity_cli.readers.identities import read_identities

    ours, theirs = (
        {row.step: row.input_identity for row in read_identities(side.location)}
        for side in (job.baseline, job.candidate)
    )
    for step, fields in candidate.batches.items():
        moved = step + job.terms.timeline.offset
        mine, other = ours.get(moved), theirs.get(step)
        if baseline.batches.get(moved) != fields or mine is None or other is None:
            continue
        if mine.sample_fields and mine.sample_fields == other.sample_fields:
            baseline.batches[moved][_PAIRING] = _hash_field(mine.samples_sha256 or "")
            fields[_PAIRING] = _hash_field(other.samples_sha256 or "")


def _hash_field(digest: str) -> Field:
    return Field("hash", digest, preview=digest[:_SHOWN_DIGITS])


def _no_stream(side: Side) -> EvidenceError:
    return EvidenceError(
        side.location,
        "holds no recorded batch stream",
        "record both with parity_cli.testing.record_batches, or both runs with the Recorder",
        code="missing",
    )


def _hashes(job: Job, side: Side, role: str) -> BatchStream:
    from parity_cli.checks.curves.load import load_run

    curves = load_run(side, job.options, role)
    if curves.rows is None:
        raise next(iter(curves.scalars.problems), _no_stream(side))
    digests = dict(zip(curves.rows.steps.tolist(), curves.rows.hashes.tolist(), strict=True))
    batches = {
        step: {"inputs": _hash_field(text)}
        for step, digest in digests.items()
        if (text := digest.decode())
    }
    problems = list(curves.scalars.problems)
    if unhashed := [step for step in digests if step not in batches]:
        problem = f"has no input hash at step {some(unhashed)}"
        next_step = "call the Recorder's batch() in every step"
        problems.append(EvidenceError(side.location, problem, next_step, code="inputs_unknown"))
    return BatchStream(
        label=str(side.location), batches=batches, problems=problems, ends_with_data=False
    )
