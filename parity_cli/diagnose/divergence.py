"""The earliest difference across all evidence, and the last agreement before it."""

from collections.abc import Mapping

from msgspec.structs import replace

from parity_cli.checks.probes.masks import MASKS_DIFFER
from parity_cli.diagnose.batches.data_repeat import baseline_step_of_batch
from parity_cli.diagnose.evidence import Evidence
from parity_cli.diagnose.examiner import Difference, Examiner
from parity_cli.diagnose.guard import optional
from parity_cli.model.finding import Finding
from parity_cli.model.names import ACT_GRAD, GRAD
from parity_cli.model.place import Place, Stage
from parity_cli.model.probes import ACTIVATION_GRAD
from parity_cli.model.report import CheckResult, Divergence
from parity_cli.model.verdict import Verdict


def in_order_of_time(evidence: Evidence, examiners: Mapping[str, Examiner]) -> list[Difference]:
    ranks = {name: rank for rank, name in enumerate(examiners)}

    def time(difference: Difference) -> tuple[float, ...]:
        """Each check numbers its own places, so `order` decides only within one check."""
        found, examiner = difference.finding, difference.examiner
        step, stage, order = found.moment
        rank = -1 if examiner.opens_its_stage(found) else ranks[difference.check.result.name]
        return not examiner.is_timed, step, stage, rank, order

    differences = (
        Difference(found, check, examiner)
        for check in evidence.checks
        if (examiner := examiners[check.result.name]).parts_runs
        for found in filter(_shows_difference, check.result.findings)
    )
    return sorted(differences, key=time)


def _shows_difference(finding: Finding) -> bool:
    """Other batches or masks only block a verdict, but they are where the runs part."""
    return finding.verdict is Verdict.FAIL or finding.code in ("inputs_differ", MASKS_DIFFER)


def describe_divergence(
    first: Difference, evidence: Evidence, examiners: Mapping[str, Examiner], *, explained: bool
) -> Divergence:
    found = first.finding
    place = {field: getattr(found, field) for field in Place.__struct_fields__}
    divergence = Divergence(check=first.check.result.name, message=found.message, **place)
    if not first.examiner.is_timed:
        return divergence
    with optional():
        last = _last_agreed(first, evidence, examiners)
        timed = (c.result for c in evidence.checks if examiners[c.result.name].is_timed)
        divergence = replace(
            divergence,
            last_agreed=last,
            suspect=_suspect_of(found, last),
            consequences=sum(map(_count_differences, timed)) - 1,
        )
        reading = _reading_of(divergence, evidence) or first.examiner.reading(divergence)
        return replace(
            divergence,
            message="; ".join(filter(None, (found.message, reading))),
            record_next=first.examiner.record_next(divergence, found.code, explained=explained),
        )
    return divergence


def _count_differences(result: CheckResult) -> int:
    listed = sum(_shows_difference(f) or f.code == "drift_after_inputs" for f in result.findings)
    return listed + result.findings_total - len(result.findings) if listed else 0


def _last_agreed(
    first: Difference, evidence: Evidence, examiners: Mapping[str, Examiner]
) -> Place | None:
    found, own = first.finding, first.check.result.last_agreed
    agreed = [at for kind in dict.fromkeys(examiners.values()) for at in kind.agreements(found)]
    agreed += filter(None, (check.result.last_agreed for check in evidence.checks))
    earlier = [place for place in agreed if place.moment[:2] < found.moment[:2]]
    if own is not None and own.moment < found.moment:
        earlier.insert(0, own)
    return max(earlier, key=_finest_last, default=None)


def _finest_last(place: Place) -> tuple[float, ...]:
    return *place.moment[:2], -1 if place.order is None else place.order


def _reading_of(first: Divergence, evidence: Evidence) -> str | None:
    """What the place implies, whichever check saw it."""
    if first.stage is Stage.DATA and first.step is not None:
        step = baseline_step_of_batch(evidence, first.step)
        return None if step is None else f"the candidate got the baseline's batch of step {step}"
    if first.suspect:
        return (
            f"it is the gradient of this module's output, so check the backward pass of "
            f"{first.suspect}, which ran just before, and of any code between the two"
        )
    return None


def _suspect_of(first: Place, last: Place | None) -> str | None:
    """A wrong backward pass gets a sound gradient, and hands a wrong one to the module before."""
    if last is None or last.name is None or last.moment[:2] != first.moment[:2]:
        return None
    if not _is_output_gradient(first):
        return None
    if _is_output_gradient(last):
        return last.name.removeprefix(ACT_GRAD)
    return last.name.removeprefix(GRAD).rpartition(".")[0] or None


def _is_output_gradient(place: Place) -> bool:
    return place.probe == ACTIVATION_GRAD or (place.name or "").startswith(ACT_GRAD)
