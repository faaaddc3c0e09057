"""Measuring control runs, by running the ordinary checks between the baseline and each."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec

from parity_cli.api.noise.fingerprints import baseline_fingerprints
from parity_cli.api.runner import evidence_kind
from parity_cli.checks.curves.load import inputs_part_at
from parity_cli.checks.job import Job, Side
from parity_cli.checks.noise.measuring import Control, NoteTaker
from parity_cli.checks.noise.screening import screened
from parity_cli.model.calibration import Calibration
from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.model.finding import unreadable
from parity_cli.model.source import Location
from parity_cli.readers.stores.locate import locate

NUMERIC_CHECKS = ("curves", "probes", "checkpoints", "tensors", "ops")


def measure_controls(job: Job, check: str | None) -> Calibration:
    """The noise of `job.options.control`, for one check or for all that are selected."""
    only, skip = job.options.only, job.options.skip
    chosen = [check] if check else [name for name in only or NUMERIC_CHECKS if name not in skip]
    checks = [name for name in NUMERIC_CHECKS if name in chosen]
    locations = control_locations(job)
    controls = [_measure(_control_job(job, Side(place)), checks) for place in locations]
    if failures := [failure for place in locations for failure in place.failures()]:
        raise failures[0]  # what was not fetched may have shown that the control is unfit
    by_path = {str(place): place for place in locations}

    def between(first: str, second: str) -> Control:
        pair = replace(_control_job(job, Side(by_path[second])), baseline=Side(by_path[first]))
        return _measure(pair, [name for name in checks if name != "curves"])

    return screened(
        str(job.baseline.location), controls, _candidate(job, checks, controls), between
    )


def _candidate(job: Job, checks: Sequence[str], controls: Sequence[Control]) -> Control | None:
    """The candidate measured as a control, unless its curves already show that it is none."""
    if job.candidate.location == job.baseline.location:
        return None
    as_control = _control_job(job, job.candidate)
    try:
        curves = _measure(as_control, [check for check in checks if check == "curves"]).curves
        if any(control.curves == curves for control in controls):
            return _measure(as_control, checks)
    except UsageError:
        pass  # it names things differently, so no control is a copy of it
    return None


def control_locations(job: Job) -> list[Location]:
    given = job.options.control
    locations = list(dict.fromkeys(locate(control, "control") for control in given))
    if job.candidate.location in locations and job.candidate.location != job.baseline.location:
        raise UsageError(
            f"{job.candidate.location} is both the candidate and a control, so it could only pass. "
            "A control is a rerun of the baseline."
        )
    return locations


def _control_job(job: Job, control: Side) -> Job:
    """A control is laid out like the baseline, and no declared limit may hide it from the notes."""
    options = replace(
        job.options,
        metric=_baseline_halves(job.options.metric),
        run=_baseline_halves(job.options.run[:1]),
        step_offset=0,
        rename=(),
        gates=None,
        preset=None,
        require_inputs=False,
        allow_cast=True,
        allow_structure=True,
    )
    policy = job.terms.policy
    curves = msgspec.structs.replace(policy.curves, metrics=_baseline_halves(policy.curves.metrics))
    policy = msgspec.structs.replace(policy, rules=(), renames=(), transforms=(), curves=curves)
    terms = replace(job.terms, policy=policy, quick=None)
    return replace(job, candidate=control, options=options, terms=terms)


def _baseline_halves(pairs: Sequence[str]) -> tuple[str, ...]:
    return tuple(pair.partition("=")[0] for pair in pairs)


def _measure(job: Job, checks: Sequence[str]) -> Control:
    control = Control(str(job.candidate.location))
    control.inputs_part_at = inputs_part_at(job)
    for check in checks if control.inputs_part_at is None else ():
        kind = evidence_kind(check)
        terms = replace(job.terms, noise=NoteTaker(control, check))
        try:
            if job.alone or all(kind.presence(job)):
                outcome = kind.run(replace(job, terms=terms))
                control.findings += outcome.result.findings
                control.fingerprints |= baseline_fingerprints(outcome.evidence)
        except EvidenceError as error:
            control.findings.append(unreadable(error))
    return control
