"""The performance check. Without a budget it is a note, and never decides a `compare`."""

import re
from typing import Any

from msgspec.structs import replace

from parity_cli.checks.curves.load import load_run
from parity_cli.checks.job import Job, Outcome, Side
from parity_cli.model.errors import EvidenceError
from parity_cli.model.run_curves import PERFORMANCE_ROLES, Timings
from parity_cli.model.source import Location
from parity_cli.readers.case import runtime_file
from parity_cli.readers.runs import case_metrics, has_curves
from parity_cli.terms.options import Options

_FILES = ("performance.jsonl", "performance_rank0.jsonl")
_ROWS_FILE = re.compile(r"performance(_rank\d+)?\.jsonl")


def presence(job: Job) -> tuple[bool, bool]:
    """Both or neither: whether one side's lack matters is for the check to say."""
    found = job.terms.policy.performance.has_budget or any(
        _has_timings(side, job.options, role) for role, side in _sides(job).items()
    )
    return found, found


def run(job: Job) -> Outcome:
    from parity_cli.checks.performance.compare import compare_performance

    baseline, candidate = (_timings(side, job.options, role) for role, side in _sides(job).items())
    chose, unmet = _chosen_runs(job) if job.options.run else (True, [])
    if not (baseline.problems or candidate.problems):
        baseline = replace(baseline, problems=unmet)
    needed = job.alone or "performance" in (*job.options.only, *job.terms.policy.required)
    span = job.options.step_range
    result = compare_performance(baseline, candidate, job.terms, span, needed=needed)
    return Outcome(result, unmet=() if chose else ("run",))


def describe(side: Side, options: Options) -> dict[str, Any]:
    if not _has_timings(side, options, "baseline"):
        return {}
    timings = _timings(side, options, "baseline")
    rows = {role: {"count": len(values)} for role, (_, values) in timings.series.items()}
    return {"performance": rows, "problems": timings.problems}


def _chosen_runs(job: Job) -> tuple[bool, list[EvidenceError]]:
    """Whether --run chose anything, and what it asked for in vain."""
    from parity_cli.checks.curves.selection import unmet_runs

    try:
        runs = [load_run(side, job.options, role).scalars for role, side in _sides(job).items()]
    except EvidenceError as error:
        return False, [error]
    return any(scalars.run for scalars in runs), list(unmet_runs(*runs))


def _sides(job: Job) -> dict[str, Side]:
    return {"baseline": job.baseline, "candidate": job.candidate}


def _rows_file(location: Location) -> Location | None:
    """The performance rows of case evidence."""
    if location.is_dir():
        return next(filter(None, (runtime_file(location, name) for name in _FILES)), None)
    return location if _ROWS_FILE.fullmatch(location.name) else None


def _has_timings(side: Side, options: Options, role: str) -> bool:
    if side.load(_rows_file) is not None:
        return True
    if side.load(case_metrics) is not None or not side.load(has_curves):
        return False
    try:
        roles = load_run(side, options, role).scalars.roles
    except EvidenceError:  # the curves check reports it
        return False
    return any(known in roles for known in PERFORMANCE_ROLES)


def _timings(side: Side, options: Options, role: str) -> Timings:
    from parity_cli.readers.performance import timings_of

    try:
        if side.load(_rows_file) or side.load(case_metrics):
            timings = side.load(_read_rows)
        elif side.location.is_dir() and not (options.pattern or side.load(has_curves)):
            timings = Timings("", {}, [])
        else:
            timings = timings_of(load_run(side, options, role).scalars)
    except EvidenceError as error:
        return Timings("", {}, [error])
    offset = options.step_offset if role == "candidate" else 0
    series = {key: (steps + offset, values) for key, (steps, values) in timings.series.items()}
    return replace(timings, series=series)


def _read_rows(location: Location) -> Timings:
    """Metrics rows hold the same fields, and stand in where there is no performance file."""
    from parity_cli.readers.performance import read_performance
    from parity_cli.readers.recording import recording_damage

    file = _rows_file(location) or case_metrics(location) or location
    timings = read_performance(file, with_ranks=location.is_dir())
    return replace(timings, problems=[*recording_damage(location), *timings.problems])
