"""The earliest difference across all evidence, and the last agreement before it."""

from collections.abc import Iterator

from msgspec.structs import replace

from parity_cli.diagnose.advice import reading_of, record_next, suspect_of
from parity_cli.diagnose.evidence import (
    TIMED_CHECKS,
    UNTIMED_CHECKS,
    Difference,
    Evidence,
    differences,
    shows_difference,
)
from parity_cli.diagnose.guard import optional
from parity_cli.model.place import Place
from parity_cli.model.probes import place_of
from parity_cli.model.report import CheckResult, Divergence
from parity_cli.model.run_curves import LR, STAGE_OF_ROLE, role_of
from parity_cli.model.verdict import Verdict


def in_order_of_time(results: dict[str, CheckResult]) -> list[Difference]:
    """A differing setting has no place in time, so it comes after all that has one."""
    return sorted(differences(results), key=_time)


def _time(difference: Difference) -> tuple[float, ...]:
    """Each check numbers its own places, so `order` decides only within one check."""
    check, found = difference.check, difference.finding
    step, stage, order = found.moment
    rank = TIMED_CHECKS.index(check) if check in TIMED_CHECKS else len(TIMED_CHECKS)
    if check == "curves" and role_of(found.name or "") == LR:
        rank = -1  # the optimizer reads it before it changes anything
    return check in UNTIMED_CHECKS, step, stage, rank, order


def describe_divergence(first: Difference, evidence: Evidence, *, explained: bool) -> Divergence:
    found = first.finding
    place = {field: getattr(found, field) for field in Place.__struct_fields__}
    divergence = Divergence(check=first.check, message=found.message, **place)
    if first.check in UNTIMED_CHECKS:
        return divergence
    with optional():
        last = _last_agreed(first, evidence)
        divergence = replace(
            divergence,
            last_agreed=last,
            suspect=suspect_of(found, last),
            consequences=sum(map(_count_differences, evidence.results.values())) - 1,
        )
        return replace(
            divergence,
            message="; ".join(filter(None, (found.message, reading_of(divergence, evidence)))),
            record_next=record_next(divergence, found, evidence, explained=explained),
        )
    return divergence


def _count_differences(result: CheckResult) -> int:
    if result.name in UNTIMED_CHECKS:
        return 0
    listed = sum(shows_difference(f) or f.code == "drift_after_inputs" for f in result.findings)
    return listed + result.findings_total - len(result.findings) if listed else 0


def _last_agreed(first: Difference, evidence: Evidence) -> Place | None:
    found, own = first.finding, evidence.results[first.check].last_agreed
    agreed = [*_agreeing_tensors(evidence), *_agreeing_probes(found, evidence)]
    agreed += _agreeing_curves(found, evidence)
    agreed += filter(None, (result.last_agreed for result in evidence.results.values()))
    earlier = [place for place in agreed if place.moment[:2] < found.moment[:2]]
    if own is not None and own.moment < found.moment:
        earlier.insert(0, own)
    return max(earlier, key=_finest_last, default=None)


def _finest_last(place: Place) -> tuple[float, ...]:
    return *place.moment[:2], -1 if place.order is None else place.order


def _agreeing_tensors(evidence: Evidence) -> Iterator[Place]:
    return (item.pair.place for item in evidence.tensors if item.row.verdict is Verdict.PASS)


def _agreeing_probes(first: Place, evidence: Evidence) -> Iterator[Place]:
    """Those of the last two steps. Before the first difference, all that was judged agrees."""
    if evidence.probes is None:
        return
    baseline, candidate = evidence.probes
    result = evidence.results["probes"]
    judged = {(row.probe, row.name) for row in result.tensors if row.verdict is not None}
    judged -= {(f.probe, f.name) for f in result.findings if f.moment < first.moment}
    steps = sorted(s for s in baseline.steps & candidate.steps if s <= first.moment[0])[-2:]
    for key in baseline.probes:
        if key[0] in steps and key[1:] in judged and evidence.probes_line_up(key):
            yield place_of(key, baseline, candidate)


def _agreeing_curves(first: Place, evidence: Evidence) -> Iterator[Place]:
    if evidence.curves is None:
        return
    result = evidence.results["curves"]
    for name in (plot.name for plot in result.curves if plot.name in evidence.curves.aligned):
        steps = evidence.curves.aligned[name].steps
        doubts = [f.step for f in result.findings if f.name == name and f.step is not None]
        steps = steps[steps <= min([first.moment[0], *(step - 1 for step in doubts)])]
        for step in steps[-2:].tolist():
            yield Place(step=step, stage=STAGE_OF_ROLE.get(name), name=name)
