"""Sorted arrays of steps, and moving them by an offset."""

import numpy as np
from msgspec.structs import replace

from parity_cli.model.curves import CurveSet
from parity_cli.model.run_curves import CaseRows, Mask, RunCurves, Steps
from parity_cli.model.wording import count


def among(steps: Steps, others: Steps) -> Mask:
    """Which of `steps` are in `others`."""
    if len(steps) == len(others) and (steps == others).all():
        return np.ones(len(steps), bool)
    if not len(others):
        return np.zeros(len(steps), bool)
    found: Mask = others[np.searchsorted(others, steps).clip(max=len(others) - 1)] == steps
    return found


def usual_interval(steps: Steps) -> int | None:
    """The distance between most neighbours. None for one step, or for irregular logging."""
    distances, counts = np.unique(np.diff(steps), return_counts=True)
    if not len(counts) or 2 * counts.max() < counts.sum():
        return None
    # Of two equally common distances, the shorter is the odd one out: 1, 10, 20.
    return int(distances[counts == counts.max()][-1])


def spell(steps: Steps) -> str:
    if len(steps) == 0:
        return "no steps"
    if len(steps) == 1:
        return f"step {steps[0]}"
    if steps[-1] - steps[0] + 1 == len(steps):
        return f"steps {steps[0]} to {steps[-1]}"
    return f"{count(len(steps), 'step')} from {steps[0]} to {steps[-1]}"


def shifted(run: RunCurves, offset: int) -> RunCurves:
    if not offset:
        return run
    rows = run.rows and CaseRows(
        run.rows.steps + offset, run.rows.hashes, run.rows.skipped + offset
    )
    return replace(run, scalars=_moved(run.scalars, offset), rows=rows)


def _moved(scalars: CurveSet, offset: int) -> CurveSet:
    curves = {key: curve.moved(offset) for key, curve in scalars.curves.items()}
    ranks = {rank: _moved(own, offset) for rank, own in scalars.ranks.items()}
    return replace(scalars, curves=curves, ranks=ranks)
