"""Bringing two curves onto the same steps."""

import numpy as np
from msgspec.structs import replace

from parity_cli.checks.curves.epochs import by_epoch, counted_alike, starts_later
from parity_cli.checks.curves.first_lines import readings_of_first_lines, with_first_lines
from parity_cli.checks.curves.means import align_means, needs_averaging
from parity_cli.checks.curves.request import Pair, Remarks
from parity_cli.checks.curves.resolution import storage_gap
from parity_cli.model.curves import Curve
from parity_cli.model.finding import blocked
from parity_cli.model.run_curves import AlignedCurve
from parity_cli.model.steps import StepRange
from parity_cli.terms.steps import among


def with_steps(pair: Pair, remarks: Remarks, *, resume: bool) -> Pair | None:
    """Rows with no step pair by epoch, or else by order where the counts are equal."""
    stepless = [side for side, curve in pair.sides.items() if not curve.has_steps]
    if not stepless:
        return counted_alike(pair) if resume else pair
    lack = f"the {' and the '.join(stepless)} logged no steps"
    if paired := by_epoch(pair, resume=resume):
        remarks.notes.append(f"{lack}, so rows are paired by epoch")
        return paired
    counts = [len(curve.steps) for curve in pair.sides.values()]
    problem = None
    if counts[0] != counts[1]:
        problem = f"{lack}, and {counts[0]:,} values cannot be paired with {counts[1]:,}"
    elif resume and starts_later(pair):
        problem = f"{lack}, and the epochs do not tell which rows the resumed run repeats"
    if problem:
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
    readings = list(readings_of_first_lines(pair))
    if len(readings) == 1 and readings[0] is pair:
        return _align(pair, span, remarks)
    tried = [(own := Remarks(), _align(reading, span, own)) for reading in readings]
    # No reading wins by leaving a step uncompared.
    tried = [(own, with_first_lines(curve, pair, span)) for own, curve in tried]
    own, curve = min(tried, key=lambda one: (len(one[0].findings), *_misfit(one[1])))
    remarks.findings += own.findings
    remarks.notes += own.notes
    remarks.not_checked += own.not_checked
    return curve


def _misfit(curve: AlignedCurve) -> tuple[int, float]:
    gaps = np.abs(curve.candidate - curve.baseline) - curve.rounding
    return -len(gaps), float(np.nansum(gaps.clip(min=0)))


def _align(pair: Pair, span: StepRange, remarks: Remarks) -> AlignedCurve:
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
