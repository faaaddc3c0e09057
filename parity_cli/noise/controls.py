"""From control runs to a calibration. Comparing two runs is the caller's part."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise

from parity_cli.model.errors import UsageError
from parity_cli.model.source import Location
from parity_cli.noise.measuring import Control
from parity_cli.noise.merging import merged_curves, merged_tensors
from parity_cli.noise.record import Calibration, ControlRun
from parity_cli.noise.screening import distinct, rejections, warnings_on

# Runs the named checks between two runs that are laid out alike, and takes down their gaps.
Measure = Callable[[Location, Location, Sequence[str]], Control]


def calibration_of(
    baseline: Location,
    candidate: Location,
    places: Sequence[Location],
    checks: Sequence[str],
    measure: Measure,
) -> Calibration:
    """The noise of the fit controls, with the reason for each one that is left out."""
    controls = [measure(baseline, place, checks) for place in places]
    if failures := [failure for place in places for failure in place.failures()]:
        raise failures[0]  # what was not fetched may have shown that the control is unfit
    on_tensors = [c for c in checks if any(n.check == c for run in controls for n in run.tensors)]
    copy = None
    if candidate != baseline:
        with suppress(UsageError):  # it names things differently, so no control is a copy of it
            curves = measure(baseline, candidate, [c for c in checks if c not in on_tensors]).curves
            if any(control.curves == curves for control in controls):
                copy = measure(baseline, candidate, checks)
    rejected = rejections(controls, copy)
    used = [control for control in controls if control.path not in rejected]
    unlike = distinct(used)
    by_path = {str(place): place for place in places}
    ring = [by_path[control.path] for control in unlike if control.tensors]
    between = {
        (str(first), str(second)): measure(first, second, on_tensors)
        for first, second in pairwise(ring + ring[:1] if len(ring) > 2 else ring)
    }
    return Calibration(
        baseline=str(baseline),
        fingerprints={file: mark for each in used for file, mark in each.fingerprints.items()},
        cross_checked=len(unlike) > 1,
        curves=list(merged_curves(unlike)),
        tensors=merged_tensors(unlike, between),
        controls=[  # last, since merging notes what it did not count
            ControlRun(path=c.path, rejected=rejected.get(c.path), warnings=warnings_on(c, used))
            for c in controls
        ],
    )
