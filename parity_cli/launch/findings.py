"""What `parity run` itself adds to a comparison: findings, advice and the float32 check."""

from msgspec.structs import replace

from parity_cli.api.assembly import assemble, extended
from parity_cli.checks.probes.tally import REPLICAS_DIFFER
from parity_cli.launch.bench import Run, RunFailed, end_of
from parity_cli.model.finding import Finding, blocked, fail
from parity_cli.model.probes import ProbeSet, place_of
from parity_cli.model.report import Divergence, Report, conclude, joined
from parity_cli.model.urls import without_credentials
from parity_cli.model.wording import count
from parity_cli.terms.terms import Terms

FLOAT32 = "float32"
REPLICAS = "replicas"
_SAME_START = (
    "if only the initialisation differs, add --same-start, which leaves initialisation unchecked"
)
_ASSUME = (
    "give both runs the same batches; if the difference cannot matter, as with masked padding, "
    "--assume-same-inputs lets the numbers decide"
)


def blocked_by(finding: Finding) -> Report:
    return assemble([conclude("commands", [finding], compared=0)])


def _without(found: Finding, label: str) -> Finding:
    return replace(
        found, details={key: text for key, text in found.details.items() if key != label}
    )


def _output(run: Run | RunFailed) -> dict[str, str]:
    return {"output": "\n".join(end_of(run.log)) or "none", "log": str(run.log)}


def as_finding(failure: RunFailed) -> Finding:
    error = failure.error
    message = without_credentials(f"{failure.name}: {error.file} {error.problem}")
    return blocked(error.code, message, error.next_step, details=_output(failure))


def unequal_lengths(runs: tuple[Run, Run]) -> Finding | None:
    (fewer, role, short), (more, _, _) = sorted(
        zip((run.seen.steps for run in runs), ("baseline", "candidate"), runs, strict=True)
    )
    if fewer == more:
        return None
    message = f"the {role} ended after {count(fewer, 'step')}, and the other run made {more}"
    advice = f"let both train as long; --max-steps {fewer} would check those steps alone"
    return blocked("ended_early", message, advice, details=_output(short))


def with_advice(report: Report, probe: str | None, step: int | None) -> Report:
    """The report, with this command's own flags as the next step."""

    def advised(found: Finding) -> Finding:
        if probe is not None and (found.probe, found.step) == (probe, step):
            advice = _SAME_START
        elif found.code == "inputs_differ":
            advice = _ASSUME
        else:
            return found
        return _without(replace(found, details=found.details | {"next": advice}), "passes")

    checks = [replace(c, findings=list(map(advised, c.findings))) for c in report.checks]
    first = report.first_divergence
    if probe is not None and first is not None:
        first = replace(first, record_next=f"the runs start from other weights: {_SAME_START}")
    return replace(report, checks=checks, first_divergence=first)


def with_float32(report: Report, wide: Report) -> Report:
    """16-bit noise hides small faults, and blurs the place of larger ones."""
    first, finer = report.first_divergence, wide.first_divergence
    parts = [check for check in wide.checks if check.name in ("curves", "probes")]
    check = replace(joined(parts[::-1]), name=FLOAT32, curves=[])
    check = replace(check, findings=[_without(found, "size") for found in check.findings])
    report = extended(report, check)
    if finer is None or (first is not None and first.moment[:2] < finer.moment[:2]):
        return report
    causes = wide.causes or (report.causes if first and first.name == finer.name else [])
    return replace(report, first_divergence=replace(finer, check=FLOAT32), causes=causes)


def with_replicas(report: Report, unseeded: ProbeSet, terms: Terms) -> Report:
    """`unseeded` holds the candidate's weights, in a run whose ranks each had their own seed."""
    keys = [key for key in unseeded.probes if not terms.ignores(key[2])]
    summaries = ((key, unseeded.summary(*key)) for key in keys)
    apart = [key for key, summary in summaries if summary and summary.replicas_equal is False]
    if not apart:
        passed = conclude(REPLICAS, [], compared=len(keys), unit="probes")
        return extended(report, passed) if keys else report
    place = min((place_of(key, unseeded) for key in apart), key=lambda place: place.moment)
    fields = {name: getattr(place, name) for name in ("step", "stage", "name", "probe", "order")}
    advice = "reduce its gradient over all ranks: alike seeds gave them the same samples"
    if place.step == min(unseeded.steps):
        advice = "broadcast the initial weights, or seed every rank alike before making the model"
    message = f"{place.name}: replicas differ in the candidate, unless parity seeds its ranks alike"
    found = fail(REPLICAS_DIFFER, message, details={"next": advice}, **fields)
    report = extended(report, conclude(REPLICAS, [found], compared=len(keys), unit="probes"))
    return replace(report, first_divergence=Divergence(check=REPLICAS, message=message, **fields))
