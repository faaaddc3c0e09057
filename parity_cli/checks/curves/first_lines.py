"""Megatron-LM prints the first iteration of a process, and does not reset its sums after it."""

from collections.abc import Iterator
from itertools import product

import numpy as np
from msgspec.structs import replace

from parity_cli.checks.curves.request import Pair
from parity_cli.checks.curves.resolution import storage_gap
from parity_cli.model.curves import Curve
from parity_cli.model.run_curves import AlignedCurve
from parity_cli.model.steps import StepRange
from parity_cli.terms.steps import usual_interval


def readings_of_first_lines(pair: Pair) -> Iterator[Pair]:
    """The pair as each version that could have printed it means it."""
    baseline, candidate = pair.baseline, pair.candidate
    same_start = np.array_equal(baseline.steps[:2], candidate.steps[:2])
    if same_start and baseline.interval_mean and candidate.interval_mean:
        yield pair
        return
    for ours, theirs in product(_readings(baseline), _readings(candidate)):
        unchanged = ours is baseline and theirs is candidate
        yield pair if unchanged else replace(pair, baseline=ours, candidate=theirs)


def _readings(curve: Curve) -> list[Curve]:
    """Only a first line off the logging interval shows the version. Older ones print none."""
    if not curve.keeps_first or len(curve.steps) < 2:
        return [curve]
    first, second = curve.steps[:2].tolist()
    kept = replace(curve, steps=curve.steps[1:], values=curve.values[1:], origin=first - 1)
    interval = usual_interval(kept.steps)
    if interval is None:
        return [curve, kept]
    if second - first < interval:
        return [kept]
    return [curve, kept] if interval == 1 else [curve]


def with_first_lines(aligned: AlignedCurve, pair: Pair, span: StepRange) -> AlignedCurve:
    """Add a first line that a reading left out, where both sides hold that one step's value."""
    step = max(int(curve.steps[0]) for curve in pair.sides.values())
    ours, theirs = (StepRange(step, step).clip(curve) for curve in pair.sides.values())
    alone = all(_is_one_step(curve, step) for curve in pair.sides.values())
    if not alone or step not in span or step in aligned.steps:
        return aligned
    return replace(
        aligned,
        steps=np.concatenate([ours.steps, aligned.steps]),
        baseline=np.concatenate([ours.values, aligned.baseline]),
        candidate=np.concatenate([theirs.values, aligned.candidate]),
        rounding=np.concatenate([storage_gap(ours, theirs), aligned.rounding]),
    )


def _is_one_step(curve: Curve, step: int) -> bool:
    if step not in curve.steps:
        return False
    if not curve.interval_mean:
        return True
    if step == curve.steps[0]:
        return len(_readings(curve)[-1].steps) < len(curve.steps)
    return step - 1 in curve.steps and not (curve.keeps_first and step == curve.steps[1])
