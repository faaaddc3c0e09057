"""One run may log to several folders, but then they hold the same loss."""

import numpy as np

from parity_cli.model.curves import Curve, CurveSet
from parity_cli.model.run_curves import Values
from parity_cli.readers.curves.names import LOG_CALLS

_ROUNDING = 1e-4  # the most by which two loggers' copies of one loss differ
Slack = tuple[float, float]  # relative and absolute


def losses_differ(first: CurveSet, second: CurveSet) -> bool:
    """Whether two sources are shown to be different runs. False where nothing lines up."""
    if "loss" not in first.roles or "loss" not in second.roles:
        return False
    ours, theirs = (found.curves[found.roles["loss"]] for found in (first, second))
    if _is_averaged(ours) != _is_averaged(theirs):
        return False
    relative, absolute = zip(*map(_printed_slack, (ours, theirs)), strict=True)
    slack = max(_ROUNDING, *relative), max(_ROUNDING, *absolute)
    if len(ours.values) == len(theirs.values):  # loggers may number the same points differently
        return not _alike(ours.values, theirs.values, slack)
    if any(not curve.has_steps or curve.step_key == LOG_CALLS for curve in (ours, theirs)):
        return False
    _, left, right = np.intersect1d(ours.steps, theirs.steps, return_indices=True)
    return not _alike(ours.values[left], theirs.values[right], slack)


def is_another_run(first: CurveSet, second: CurveSet) -> bool:
    """Whether the losses differ, or are of different stretches of steps."""
    if "loss" not in first.roles or "loss" not in second.roles:
        return False
    ours, theirs = (found.curves[found.roles["loss"]] for found in (first, second))
    numbered = all(curve.has_steps and curve.step_key != LOG_CALLS for curve in (ours, theirs))
    apart = numbered and (ours.steps[-1] < theirs.steps[0] or theirs.steps[-1] < ours.steps[0])
    return bool(apart) or losses_differ(first, second)


def _printed_slack(curve: Curve) -> Slack:
    kind, digits = curve.precision.kind, curve.precision.digits
    relative = 10.0 ** (1 - digits) if kind == "significant" else 0.0
    return relative, 10.0**-digits if kind == "decimals" else 0.0


def _is_averaged(curve: Curve) -> bool:
    return curve.interval_mean and bool((np.diff(curve.steps) > 1).any())


def _alike(ours: Values, theirs: Values, slack: Slack) -> bool:
    return np.allclose(ours, theirs, rtol=slack[0], atol=slack[1], equal_nan=True)
