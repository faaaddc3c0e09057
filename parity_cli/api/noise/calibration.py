"""Limits from measured noise: `--control`, `--noise` and `calibrate`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parity_cli.api.terms import load_terms
from parity_cli.checks.job import EvidenceKind, Job, Outcome, Side
from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.model.source import Location
from parity_cli.readers.stores.locate import Argument, locate
from parity_cli.reports.destinations import write_output
from parity_cli.terms.options import Options

if TYPE_CHECKING:
    from parity_cli.model.calibration import Calibration


def calibrate(
    baseline: Argument,
    controls: Sequence[Argument],
    output: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Calibration:
    """Measure how far control runs are from their baseline, and save it as a noise file.

    Raises EvidenceError, and writes nothing, if no control is fit to set limits.
    """
    from parity_cli.api.noise.controls import measure_controls
    from parity_cli.checks.noise.account import MAKE_CONTROLS
    from parity_cli.readers.noise_file import noise_file_text

    chosen = Options(**options, control=controls)
    if not chosen.control:
        raise UsageError("Calibration needs at least one control run.")
    side = Side(locate(baseline, "baseline"))
    if output is not None:
        _refuse_evidence(
            Path(output), [side.location, *(locate(c, "control") for c in chosen.control)]
        )
    job = Job(baseline=side, candidate=side, options=chosen, terms=load_terms(chosen), alone=False)
    calibration = measure_controls(job, None)
    if not calibration.usable_controls:
        problem = f"no control is usable: {'; '.join(calibration.remarks)}"
        raise EvidenceError(side.location, problem, MAKE_CONTROLS, code="no_noise")
    if output is not None:
        write_output(os.fspath(output), noise_file_text(calibration).encode())
    return calibration


def _refuse_evidence(output: Path, runs: Sequence[Location]) -> None:
    """A noise file may stand inside a run, but it never replaces one of the run's own files."""
    from parity_cli.readers.noise_file import is_noise_file

    folders = [run.local_path.resolve() for run in runs if run.local_path is not None]
    inside = any(output.resolve().is_relative_to(folder) for folder in folders)
    if inside and output.is_file() and not is_noise_file(locate(output)):
        raise UsageError(f"{output} is evidence, which is never changed. Choose another output.")


def attach_noise(job: Job, check: str | None) -> Job:
    """The job with the calibration that its options ask for, if any."""
    options = job.options
    if options.noise is not None and options.control:
        raise UsageError("--noise and --control exclude each other. Calibrate with every control.")
    if options.noise is not None:
        from parity_cli.readers.noise_file import read_noise_file

        return replace(job, noise=read_noise_file(locate(options.noise, "noise file")))
    if options.control:
        from parity_cli.api.noise.controls import measure_controls

        return replace(job, noise=measure_controls(job, check))
    return job


def run_against_noise(kind: EvidenceKind, job: Job, check: str) -> Outcome:
    """Run one check, with its limits from the job's calibration where there is one."""
    if job.noise is None:
        return kind.run(job)
    from parity_cli.api.noise.fingerprints import baseline_fingerprints
    from parity_cli.checks.noise.account import with_account
    from parity_cli.checks.noise.judge import Judge

    options, policy = job.options, job.terms.policy
    judge = Judge(
        calibration=job.noise,
        source="--control" if options.noise is None else str(options.noise),
        check=check,
        policy=policy.noise,
        has_fallback=policy.acceptance != type(policy.acceptance)() or bool(options.preset),
    )
    outcome = kind.run(replace(job, terms=replace(job.terms, noise=judge)))
    judge.verify(baseline_fingerprints(outcome.evidence))
    result = with_account(outcome.result, judge)
    return Outcome(result) if judge.changed else replace(outcome, result=result)
