"""Taking out of activation gradients the factors that only the layout put there.

Each data-parallel rank starts its backward pass from its own mean loss, a pipeline schedule
divides by its micro-batches afterwards, and a GradScaler multiplies by a power of two. None of
these reaches the optimizer, and a factor that does is left in.
"""

import math
from collections.abc import Iterator
from operator import itemgetter
from statistics import median

from msgspec.structs import replace

from parity_cli.model.probes import (
    ACTIVATION_GRAD,
    GRAD_BEFORE_CLIP,
    PACKED_SKETCH,
    ProbeKey,
    ProbeRows,
    ProbeSet,
    Recorded,
    RowsByStep,
    Summary,
)

_NEAR = math.log(1.1)


def on_baseline_scale(baseline: ProbeSet, candidate: ProbeSet) -> ProbeSet:
    """The candidate, with activation gradients that can be held against the baseline's."""
    if baseline.recording is None or candidate.recording is None:
        return candidate
    if isinstance(candidate.probes, RowsByStep):
        return _step_by_step(baseline, candidate, candidate.probes)
    ranks = candidate.recording.data_parallel_size / baseline.recording.data_parallel_size
    gradients: dict[int, list[float]] = {}
    factors: dict[int, float] = {}
    for key, ratio, _, _ in _norm_ratios(baseline, candidate, GRAD_BEFORE_CLIP):
        gradients.setdefault(key[0], []).append(ratio)
    for (step, _, _), ratio, ours, theirs in _norm_ratios(baseline, candidate, ACTIVATION_GRAD):
        if step not in factors:  # rows are in execution order, so this is nearest to the loss
            factors[step] = known = theirs.scale / ours.scale
            rest = _nearest_factor(ratio / known, ranks, theirs.micro_batches / ours.micro_batches)
            carried = median(gradients.get(step, [rest]))
            if abs(math.log(carried)) < abs(math.log(carried / rest)):
                factors[step] *= rest
    factors = {step: factor for step, factor in factors.items() if factor != 1}
    if not factors:
        return candidate
    probes = dict(candidate.probes)
    for key, (row, *others) in candidate.probes.items():
        if key[1] == ACTIVATION_GRAD and key[0] in factors and isinstance(row.content, Summary):
            probes[key] = (replace(row, content=_divided(row.content, factors[key[0]])), *others)
    return replace(candidate, probes=probes, divided_by=factors)


def _step_by_step(baseline: ProbeSet, candidate: ProbeSet, own: RowsByStep) -> ProbeSet:
    """A step's factor is known once its rows have been read."""
    factors: dict[int, float] = {}

    def scaled(step: int) -> ProbeRows:
        rows = own.at(step)
        if ACTIVATION_GRAD not in map(itemgetter(1), rows):
            return rows
        found = on_baseline_scale(
            *(replace(run, probes=run.at(step)) for run in (baseline, candidate))
        )
        factors.update(found.divided_by)
        return found.at(step)

    return replace(candidate, probes=own.with_values(scaled), divided_by=factors)


def _norm_ratios(
    baseline: ProbeSet, candidate: ProbeSet, stage: str
) -> Iterator[tuple[ProbeKey, float, Recorded, Recorded]]:
    for key in (key for key in baseline.probes if key[1] == stage and key in candidate.probes):
        ours, theirs = baseline.probes[key][0].content, candidate.probes[key][0].content
        if isinstance(ours, dict) or isinstance(theirs, dict) or not ours.lines_up_with(theirs):
            continue
        if (
            ours.recorded
            and theirs.recorded
            and ours.l2
            and 1e-30 < (theirs.l2 or 0) / ours.l2 < 1e30
        ):
            yield key, (theirs.l2 or 0) / ours.l2, ours.recorded, theirs.recorded


def _nearest_factor(ratio: float, ranks: float, micro_batches: float) -> float:
    """The product of layout sizes and a power of two that is nearest to `ratio`, or else 1."""
    sizes = [
        by_rank * by_batch for by_rank in (1, ranks, 1 / ranks) for by_batch in (1, micro_batches)
    ]
    factors = [size * 2.0 ** round(math.log2(ratio / size)) for size in sizes]
    nearest = min(factors, key=lambda factor: abs(math.log(ratio / factor)))
    return nearest if abs(math.log(ratio / nearest)) < _NEAR else 1.0


def _divided(summary: Summary, factor: float) -> Summary:
    if summary.recorded is None or summary.recorded.sketch is None:
        return summary
    figures = {name: getattr(summary, name) for name in ("l2", "sum", "min", "max")}
    buckets = PACKED_SKETCH.unpack(summary.recorded.sketch)
    sketch = PACKED_SKETCH.pack(*(bucket / factor for bucket in buckets))
    return replace(
        summary,
        recorded=replace(summary.recorded, sketch=sketch, checksum=None),
        **{name: figure and figure / factor for name, figure in figures.items()},
    )
