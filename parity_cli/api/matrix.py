"""`parity compare-matrix`: every case of a validation output against its baseline."""

from dataclasses import replace
from typing import Any

from msgspec import structs

from parity_cli.api.assembly import assemble, case_finding
from parity_cli.api.runner import run_checks
from parity_cli.checks.job import Job, Side
from parity_cli.checks.launches import judge_launches
from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.model.finding import unreadable
from parity_cli.model.report import Case, NotChecked, Report, conclude
from parity_cli.model.source import Location
from parity_cli.model.verdict import Verdict, combine
from parity_cli.readers import matrix
from parity_cli.readers.matrix import BASELINE, CaseRecord, Launch
from parity_cli.readers.stores.locate import Argument, locate
from parity_cli.terms.acceptance import Topology
from parity_cli.terms.options import Options
from parity_cli.terms.terms import Terms, load_terms

_TIERS: dict[str | None, Topology] = {"same_topology": "same", "cross_topology": "cross"}
_TOPOLOGY_DEFAULTS = {"tp": 1, "cp": 1, "ep": 1, "fsdp": 1, "sequence_parallel": False}


def compare_matrix(path: Argument, **options: Any) -> Report:
    """Compare every case with the baseline, under the manifest's tolerances or `policy`."""
    given = Options(**options)
    if given.topology is not None or given.resume:
        raise UsageError("Each case names its own topology and says whether it is a resume.")
    folder = locate(path, "validation output")
    manifest = folder / matrix.MANIFEST
    chosen = (
        replace(given, policy=manifest) if given.policy is None and manifest.is_file() else given
    )
    terms = load_terms(chosen)
    problems: list[EvidenceError] = []
    records = _case_records(folder, problems)
    launches = _launches(folder, problems)
    baseline = Side(folder / f"cases/{BASELINE}")
    reference = next((record for record in records if record.name == BASELINE), None)
    cases = [
        _compare_case(baseline, record, _tier(record, reference), launches, chosen, terms)
        for record in records
        if record.name != BASELINE
    ]
    compared = {case.name for case in cases}
    stray = [launch for launch in launches if launch.name not in compared]
    findings = [
        *map(unreadable, problems),
        *(judge_launches(stray).findings if stray else ()),
        *(case_finding(case) for case in cases if case.report.verdict is not Verdict.PASS),
    ]
    return assemble(
        [conclude("matrix", findings, compared=len(cases), unit="cases")],
        terms,
        command=given.command_line("compare-matrix", folder),
        baseline=str(baseline.location),
        candidate=str(folder),
        not_checked=_left_out(folder, compared, launches),
        cases=cases,
    )


def _case_records(folder: Location, problems: list[EvidenceError]) -> list[CaseRecord]:
    """Without the list a lost case would go unseen, so that is BLOCKED whatever the others say."""
    try:
        return matrix.read_cases(folder)
    except EvidenceError as error:
        problems.append(error)
    return [case for case in map(matrix.case_in, matrix.case_folders(folder)) if case is not None]


def _launches(folder: Location, problems: list[EvidenceError]) -> list[Launch]:
    try:
        return matrix.read_launches(folder)
    except EvidenceError as error:
        problems.append(error)
        return []


def _tier(record: CaseRecord, baseline: CaseRecord | None) -> Topology | None:
    if record.metadata is not None and record.metadata.acceptance is not None:
        return _TIERS[record.metadata.acceptance]
    if baseline is None or baseline.topology is None or record.topology is None:
        return None
    ours, theirs = (_TOPOLOGY_DEFAULTS | table for table in (baseline.topology, record.topology))
    return "same" if all(ours[axis] == theirs[axis] for axis in _TOPOLOGY_DEFAULTS) else "cross"


def _compare_case(
    baseline: Side,
    record: CaseRecord,
    tier: Topology | None,
    launches: list[Launch],
    options: Options,
    terms: Terms,
) -> Case:
    resume = record.kind == "resume"
    options = replace(options, topology=tier, resume=resume)
    restored = _TIERS.get(record.metadata.resume if record.metadata else None)
    candidate = Side(baseline.location.parent / record.name)
    terms = replace(
        terms, timeline=replace(terms.timeline, resume=resume), restore_topology=restored
    )
    report = run_checks(
        Job(
            baseline=baseline,
            candidate=candidate,
            options=options,
            terms=terms,
            alone=False,
            as_cases=True,
        )
    )
    recorded = launches or (baseline.location.parent.parent / matrix.RESULTS).is_file()
    own = [launch for launch in launches if launch.name in (BASELINE, record.name)]
    launched = [judge_launches(own, (BASELINE, record.name))] if recorded else []
    report = structs.replace(
        report,
        verdict=combine([report.verdict, *(result.verdict for result in launched)]),
        checks=[*launched, *report.checks],
        command=options.command_line("compare", baseline.location, candidate.location),
        topology_source=matrix.CASE_LIST if tier else report.topology_source,
    )
    return Case(name=record.name, kind=record.kind, report=report)


def _left_out(folder: Location, compared: set[str], launches: list[Launch]) -> list[NotChecked]:
    left_out = [
        NotChecked(f"cases/{case.name}", f"not listed in {matrix.CASE_LIST}")
        for case in matrix.case_folders(folder)
        if case.name not in (BASELINE, *compared)
    ]
    if not launches:
        left_out.append(NotChecked("launches", f"{matrix.RESULTS} records none"))
    return left_out
