"""Two folders that each hold many runs or golden files: one verdict, with a row for each."""

from collections.abc import Iterator
from dataclasses import replace

from msgspec import Struct, structs

from parity_cli.api.assembly import assemble, case_finding
from parity_cli.api.runner import run_checks
from parity_cli.checks.job import Job, Side
from parity_cli.checks.registry import CHECKS
from parity_cli.model.errors import EvidenceError
from parity_cli.model.finding import blocked
from parity_cli.model.names import in_natural_order
from parity_cli.model.report import Case, NotChecked, Report, conclude
from parity_cli.model.sides import SIDES
from parity_cli.model.source import Location
from parity_cli.readers.many_runs import MAX_DEPTH, TEXT_FILE, RunFinder, has_own_run, members
from parity_cli.readers.stores.locate import locate

_RUN, _OTHER = "run", "other evidence"


class _Row(Struct, frozen=True):
    path: str
    sides: tuple[Location | None, Location | None]
    kind: str


def compare_folders(job: Job, check: str | None) -> Report | None:
    """None where the sides are single runs, or where no run has the same path in both."""
    options = job.options
    has_rows = check in ("curves", "configs") or (
        check is None and "curves" in (options.only or ("curves",)) and "curves" not in options.skip
    )
    ours, theirs = (side.location for side in job.sides)
    if not has_rows or options.run or options.gates or not (ours.is_dir() and theirs.is_dir()):
        return None
    finder = RunFinder(options.pattern)
    try:
        if not (finder.holds_many(ours, theirs) or finder.holds_many(theirs, ours)):
            return None
        rows = list(_rows("", ours, theirs, finder))
    except EvidenceError:  # the checks report what cannot be listed
        return None
    runs = [row for row in rows if row.kind == _RUN]
    if len(runs) < 2 or not any(all(row.sides) for row in runs):
        return None
    cases, left_out = [], []
    for row in rows:
        if any(map(job.terms.ignores, _paths_above(row.path))):
            left_out.append(NotChecked(row.path, "ignored"))
        elif (row.kind == _RUN and check != "configs") or _is_evidence(row, job, check):
            cases.append(Case(name=row.path, kind=row.kind, report=_compare(row, job, check)))
        elif check == "configs":
            left_out += [NotChecked(row.path, "it has no config")] if row.kind == _RUN else []
        elif check is None or TEXT_FILE.fullmatch(row.path):
            left_out.append(NotChecked(row.path, "no run was recognised in it"))
    if check == "configs" and not any(case.kind == _RUN for case in cases):
        return None
    findings = [case_finding(case) for case in cases if not case.report.passed]
    return assemble(
        [conclude("runs", findings, compared=len(cases), unit="runs")],
        job.terms,
        baseline=str(ours),
        candidate=str(theirs),
        not_checked=left_out,
        notes=["both sides are the same path"] if ours == theirs else [],
        cases=cases,
    )


def _paths_above(path: str) -> list[str]:
    return [path.rsplit("/", up)[0] for up in range(path.count("/") + 1)]


def _rows(prefix: str, ours: Location, theirs: Location, finder: RunFinder) -> Iterator[_Row]:
    here, there = members(ours), members(theirs)
    if has_own_run(ours) or has_own_run(theirs):  # then its files belong together
        yield _Row(prefix.rstrip("/") or ".", (ours, theirs), _RUN)
        here, there = ({n: m for n, m in side.items() if m.is_dir()} for side in (here, there))
    for name in sorted(here | there, key=in_natural_order):
        mine, other = here.get(name), there.get(name)
        present = [side for side in (mine, other) if side is not None]
        folders = [side for side in present if side.is_dir()]
        both = len(folders) == 2 and prefix.count("/") < MAX_DEPTH
        if mine and other and both and finder.must_be_opened(mine, other):
            yield from _rows(f"{prefix}{name}/", mine, other, finder)
        else:
            kind = _RUN if any(map(finder.holds_any, present)) else _OTHER
            yield _Row(prefix + name, (mine, other), kind)


def _is_evidence(row: _Row, job: Job, check: str | None) -> bool:
    """A config or weights beside the runs count too."""
    present = [Side(side) for side in row.sides if side is not None]
    own = replace(job, baseline=present[0], candidate=present[-1])
    asked = [check] if check else job.options.only or CHECKS
    chosen = [name for name in asked if name not in job.options.skip]
    try:
        return any(any(CHECKS[n].evidence.presence(own)) for n in chosen if n != "curves")
    except EvidenceError:
        return True


def _compare(row: _Row, job: Job, check: str | None) -> Report:
    ours, theirs = row.sides
    if ours is None or theirs is None:
        lacking = SIDES[ours is not None]
        advice = f"add it to the {lacking}, or leave it out with --ignore {row.path}"
        found = blocked("missing", f"the {lacking} lacks it", advice, name=row.path)
        return assemble([conclude("evidence", [found], compared=0)])
    controls = [locate(control, "control") / row.path for control in job.options.control]
    options = replace(job.options, control=controls)
    if row.kind == _OTHER:  # what is asked of curves is asked of the runs
        options = replace(options, metric=(), pattern=None, require_inputs=False)
    report = run_checks(
        replace(job, baseline=Side(ours), candidate=Side(theirs), options=options), check
    )
    command = options.command_line(CHECKS[check].command if check else "compare", ours, theirs)
    return structs.replace(report, command=command)
