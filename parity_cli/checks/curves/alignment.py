"""Bringing two curves onto the same steps."""

from dataclasses import replace

import numpy as np

from parity_cli.checks.curves.means import align_means, needs_averaging
from parity_cli.checks.curves.request import Pair, Remarks
from parity_cli.checks.curves.resolution import storage_gap
from parity_cli.model.curves import Curve
from parity_cli.model.finding import blocked
from parity_cli.model.run_curves import AlignedCurve
from parity_cli.model.steps import StepRange
from parity_cli.terms.steps import among


def with_steps(pair: Pair, remarks: Remarks) -> Pair | None:
    """Rows with no step pair by order, but only where the counts are equal."""
    stepless = [side for side, curve in pair.sides.items() if not curve.has_steps]
    if not stepless:
        return pair
    lack = f"the {' and the '.join(stepless)} logged no steps"
    counts = [len(curve.steps) for curve in pair.sides.values()]
    if counts[0] != counts[1]:
        problem = f"{lack}, and {counts[0]:,} values cannot be paired with {counts[1]:,}"
        if pair.required:
            next_step = "give a source that has steps, or read them from the log with --pattern"
            finding = blocked("no_steps", f"{pair.name}: {problem}", next_step, name=pair.name)
            remarks.findings.append(finding)
        else:
            remarks.skip(pair.name, problem)
        return None
    remarks.notes.append(f"{lack}, so rows are paired by order")
    steps = pair.candidate.steps if stepless == ["baseline"] else pair.baseline.steps
    return replace(
        pair,
        baseline=replace(pair.baseline, steps=steps),
        candidate=replace(pair.candidate, steps=steps),
    )


def align(pair: Pair, span: StepRange, remarks: Remarks) -> AlignedCurve:
    """The pair at its shared steps within `span`."""
    if needs_averaging(pair):
        return align_means(pair, span, remarks)
    first, second = span.clip(pair.baseline), span.clip(pair.candidate)
    if not np.array_equal(first.steps, second.steps):
        first, second = _shared(first, second), _shared(second, first)
    return AlignedCurve(
        name=pair.name,
        steps=first.steps,
        baseline=first.values,
        candidate=second.values,
        rounding=storage_gap(first, second),
    )


def _shared(curve: Curve, other: Curve) -> Curve:
    kept = among(curve.steps, other.steps)
    return replace(curve, steps=curve.steps[kept], values=curve.values[kept])
