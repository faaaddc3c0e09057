"""One function for each two-sided command.

Each takes the fields of `Options` as keywords and returns a Report. A bad argument or policy
raises UsageError. Bad evidence never raises: it is BLOCKED in the report.
"""

from typing import Any, Protocol

from msgspec import structs

from parity_cli.api.assembly import unread
from parity_cli.api.runner import run_checks
from parity_cli.checks.job import Job, Side
from parity_cli.checks.registry import CHECKS
from parity_cli.checks.spec import CheckSpec
from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.model.report import Report
from parity_cli.readers.stores.locate import Argument, locate
from parity_cli.terms.options import Options
from parity_cli.terms.terms import load_terms


class Command(Protocol):
    def __call__(self, baseline: Argument, candidate: Argument, **options: Any) -> Report: ...


def compare(baseline: Argument, candidate: Argument, **options: Any) -> Report:
    """Run every check that has evidence, for one verdict."""
    return compare_sides(baseline, candidate, Options(**options), check=None)


def compare_sides(
    baseline: Argument, candidate: Argument, options: Options, *, check: str | None
) -> Report:
    """Run one named check, or every check that has evidence."""
    if baseline == candidate == "-":
        raise UsageError("Only one side can be read from standard input.")
    terms = load_terms(options)
    try:
        sides = Side(locate(baseline, "baseline")), Side(locate(candidate, "candidate"))
    except EvidenceError as error:
        return unread(check or "evidence", error)
    job = Job(
        baseline=sides[0], candidate=sides[1], options=options, terms=terms, alone=bool(check)
    )
    named = [
        "-" if argument == "-" else side.location
        for argument, side in zip((baseline, candidate), sides, strict=True)
    ]
    command = options.command_line(CHECKS[check].command if check else "compare", *named)
    rows = None
    if check in (None, "curves", "configs") and all(side.location.is_dir() for side in job.sides):
        from parity_cli.api.folders import compare_folders

        rows = compare_folders(job, check)
    return structs.replace(run_checks(job, check) if rows is None else rows, command=command)


def _command(spec: CheckSpec) -> Command:
    def command(baseline: Argument, candidate: Argument, **options: Any) -> Report:
        return compare_sides(baseline, candidate, Options(**options), check=spec.name)

    # Named as the package offers it, so that it can be pickled.
    command.__name__ = command.__qualname__ = f"compare_{spec.name}"
    command.__module__, command.__doc__ = "parity_cli", spec.summary
    return command


COMMANDS = {name: _command(spec) for name, spec in CHECKS.items()}
