"""`calibrate`: control runs into a noise file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parity_cli.checks.controls import measure_controls
from parity_cli.checks.curves.load import loss_curve
from parity_cli.checks.job import Job, Side
from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.readers.stores.locate import Argument, locate
from parity_cli.reports.destinations import write_output
from parity_cli.terms.options import Options
from parity_cli.terms.terms import load_terms

if TYPE_CHECKING:
    from parity_cli.noise.record import Calibration


def calibrate(
    baseline: Argument,
    controls: Sequence[Argument],
    output: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Calibration:
    """Measure how far control runs are from their baseline, and save it as a noise file.

    Raises EvidenceError, and writes nothing, if no control is fit to set limits.
    """
    from parity_cli.noise.account import MAKE_CONTROLS
    from parity_cli.noise.file import noise_file_text, refuse_evidence

    chosen = Options(**options, control=controls)
    if not chosen.control:
        raise UsageError("Calibration needs at least one control run.")
    side = Side(locate(baseline, "baseline"))
    if output is not None:
        refuse_evidence(
            Path(output), [side.location, *(locate(c, "control") for c in chosen.control)]
        )
    job = Job(baseline=side, candidate=side, options=chosen, terms=load_terms(chosen), alone=False)
    if damage := job.declared[0].damage:
        raise damage[0]
    for metric in chosen.metric:
        loss_curve(side, replace(chosen, metric=(metric,)))  # raises if the baseline lacks it
    calibration = measure_controls(job, None)
    if not calibration.usable_controls:
        problem = f"no control is usable: {'; '.join(calibration.remarks)}"
        raise EvidenceError(side.location, problem, MAKE_CONTROLS, code="no_noise")
    if output is not None:
        write_output(os.fspath(output), noise_file_text(calibration).encode())
    return calibration
