"""Where the checks meet measured noise: they run on the controls, then against their noise."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from parity_cli.checks.job import Job, Outcome, Side
from parity_cli.checks.registry import CHECKS
from parity_cli.checks.spec import Evidence
from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.model.finding import unreadable
from parity_cli.model.source import Location
from parity_cli.readers.stores.locate import locate
from parity_cli.terms.coverage import Coverage

if TYPE_CHECKING:
    from parity_cli.noise.measuring import Control
    from parity_cli.noise.record import Calibration

NUMERIC_CHECKS = [name for name, spec in CHECKS.items() if spec.honours("control")]


def attach_noise(job: Job, check: str | None) -> Job:
    """The job with the calibration that its options ask for, if any."""
    options = job.options
    if options.noise is not None and options.control:
        raise UsageError("--noise and --control exclude each other. Calibrate with every control.")
    if options.noise is not None:
        from parity_cli.noise.file import read_noise_file

        return replace(job, noise=read_noise_file(locate(options.noise, "noise file")))
    return replace(job, noise=measure_controls(job, check)) if options.control else job


def run_against_noise(kind: Evidence, job: Job, check: str) -> Outcome:
    """Run one check, with its limits from the job's calibration where there is one."""
    if job.noise is None:
        return kind.run(job)
    from parity_cli.noise.account import with_account
    from parity_cli.noise.judge import Judge

    options, policy = job.options, job.terms.policy
    judge = Judge(
        calibration=job.noise,
        source="--control" if options.noise is None else str(options.noise),
        check=check,
        policy=policy.noise,
        has_fallback=policy.acceptance != type(policy.acceptance)() or bool(options.preset),
    )
    outcome = kind.run(replace(job, terms=replace(job.terms, noise=judge)))
    judge.verify(outcome.evidence)
    result = with_account(outcome.result, judge)
    return Outcome(result) if judge.changed else replace(outcome, result=result)


def measure_controls(job: Job, check: str | None) -> Calibration:
    """The noise of `job.options.control`, for one check or for all that are selected."""
    from parity_cli.noise.controls import calibration_of

    only, skip = job.options.only, job.options.skip
    chosen = [check] if check else [name for name in only or NUMERIC_CHECKS if name not in skip]
    checks = [name for name in NUMERIC_CHECKS if name in chosen]
    sides = job.baseline.location, job.candidate.location
    return calibration_of(*sides, control_locations(job), checks, partial(_measure, job))


def control_locations(job: Job) -> list[Location]:
    given = job.options.control
    locations = list(dict.fromkeys(locate(control, "control") for control in given))
    if job.candidate.location in locations and job.candidate.location != job.baseline.location:
        raise UsageError(
            f"{job.candidate.location} is both the candidate and a control, so it could only pass. "
            "A control is a rerun of the baseline."
        )
    return locations


def _control_job(job: Job, first: Location, second: Location) -> Job:
    """A control is laid out like the baseline, and no declared limit may hide it from the notes."""
    options = replace(
        job.options,
        metric=_baseline_halves(job.options.metric),
        run=_baseline_halves(job.options.run[:1]),
        step_offset=0,
        gates=None,
        require_inputs=False,
        trust_inputs=False,
        allow_structure=True,
    )
    terms = job.terms.for_control()
    read = {side.location: side for side in (job.candidate, job.baseline)}
    baseline, candidate = (read.get(place) or Side(place) for place in (first, second))
    return replace(job, baseline=baseline, candidate=candidate, options=options, terms=terms)


def _baseline_halves(pairs: Sequence[str]) -> tuple[str, ...]:
    return tuple(pair.partition("=")[0] for pair in pairs)


def _inputs_part_at(job: Job) -> int | None:
    for spec in CHECKS.values():
        if spec.tells == "inputs":
            job = replace(job, terms=spec.evidence.tell(job))
    return job.terms.inputs_part_at


def _measure(job: Job, first: Location, second: Location, checks: Sequence[str]) -> Control:
    from parity_cli.noise.fingerprints import baseline_fingerprints
    from parity_cli.noise.measuring import Control, NoteTaker

    job = _control_job(job, first, second)
    control = Control(str(second), inputs_part_at=_inputs_part_at(job))
    coverage = Coverage(job.declared, job.terms.timeline)
    control.lacks += map(unreadable, job.declared[1].damage)
    for check in checks if control.inputs_part_at is None else ():
        kind = CHECKS[check].evidence
        terms = replace(job.terms, noise=NoteTaker(control, check))
        try:
            if job.alone or all(kind.presence(job)):
                outcome = kind.run(replace(job, terms=terms))
                control.findings += outcome.result.findings
                control.lacks += coverage.lost(outcome.found) if outcome.found else ()
                control.fingerprints |= baseline_fingerprints(outcome.evidence)
        except EvidenceError as error:
            control.findings.append(unreadable(error))
    return control
