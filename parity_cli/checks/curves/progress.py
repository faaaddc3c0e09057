"""What a log says of its run besides the values: where it ended, and which steps it skipped."""

from collections.abc import Iterator

import numpy as np

from parity_cli.checks.curves.request import Pair
from parity_cli.model.curves import Curve
from parity_cli.model.finding import Finding, blocked, fail
from parity_cli.model.place import Stage
from parity_cli.model.run_curves import GRAD_NORM, SKIPPED, RunCurves, Steps, Values
from parity_cli.model.sides import SIDES
from parity_cli.model.steps import StepRange
from parity_cli.terms.steps import among, spell, usual_interval


def ends_early(pair: Pair, span: StepRange, *, resume: bool) -> Iterator[Finding]:
    """A run may stop between two logs. Then only its declared last step tells."""
    curves = (pair.baseline, pair.candidate)
    for side, own, other in zip(SIDES, curves, curves[::-1], strict=True):
        if own.reached is None or not len(other.steps):
            continue
        end = max(int(other.steps[-1]), other.reached or 0)
        if own.reached < (end if span.last is None else min(end, span.last)):
            message = f"the {side} ends early: at step {own.reached}, and the other at {end}"
            next_step = f"to compare the common part, add --steps :{own.reached}"
            place = {"step": own.reached + 1, "data": {"side": side, "missing": end - own.reached}}
            if resume and side == "candidate":
                yield blocked("missing_steps", message, next_step, **place)
            else:
                yield fail("missing_steps", message, details={"next": next_step}, **place)
        elif own.unrun and other.reached is None and own.reached + 1 in span:
            planned = own.reached + own.unrun
            if planned < other.steps[-1] + (usual_interval(other.steps) or 0):
                message = (
                    f"the {side} stopped at step {own.reached} of {planned}, "
                    "and the other's log is that of a finished run"
                )
                next_step = f"to compare the common part, add --steps :{own.reached}"
                yield blocked("missing_steps", message, next_step, step=own.reached + 1)


def skipped_in_one_log(runs: tuple[RunCurves, RunCurves], span: StepRange) -> Iterator[Finding]:
    """Each line counts the steps that were skipped since the line before."""
    if not all(SKIPPED in run.scalars.curves for run in runs):
        return
    curves = [run.scalars.curves[SKIPPED] for run in runs]
    ends = curves[0].steps[among(curves[0].steps, curves[1].steps)]
    first, second = (_counts(curve, ends) for curve in curves)
    judged = span.holds(ends)
    judged[:1] &= len({_origin(curve) for curve in curves}) == 1
    for side, own, other in zip(SIDES, (first, second), (second, first), strict=True):
        if len(steps := ends[judged & (own > other)]):
            yield fail(
                "step_skipped",
                f"the {side} skipped more iterations than the other, as logged at {spell(steps)}",
                step=int(steps[0]),
                stage=Stage.REDUCTION,
                name=GRAD_NORM,
                details={"next": "compare the loss scales, and the gradients of the step before"},
            )


def _counts(curve: Curve, ends: Steps) -> Values:
    return np.diff(np.cumsum(curve.values)[curve.steps.searchsorted(ends)], prepend=0)


def _origin(curve: Curve) -> int:
    """The step after which it began to count."""
    first = int(curve.steps[0])
    return max(first - (usual_interval(curve.steps) or first), 0)
