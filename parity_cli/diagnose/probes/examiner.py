"""What diagnosis asks of probes, and which of them it examines."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from statistics import median

import numpy as np

from parity_cli.checks.probes.masks import MASKS_DIFFER
from parity_cli.checks.probes.measure import SUMMATION_ERROR, Gap, measure
from parity_cli.checks.probes.tally import REPLICAS_DIFFER
from parity_cli.diagnose.advice import ABOUT_VALUES, after_tensors
from parity_cli.diagnose.examiner import Examiner
from parity_cli.diagnose.probes.frozen import frozen
from parity_cli.diagnose.probes.replica_drift import drifted_replicas, lost_tie
from parity_cli.diagnose.probes.sketches import SketchPair, figures_in, sketched
from parity_cli.diagnose.values.examine import as_cause, background_of, examine, onsets
from parity_cli.diagnose.values.fit import FAINT
from parity_cli.diagnose.values.run_sizes import Size, sizes_of
from parity_cli.diagnose.values.scaled_or_offset import is_same_factor
from parity_cli.diagnose.values.summaries import from_figures
from parity_cli.diagnose.values.suspect import Explanation, Suspect
from parity_cli.diagnose.values.wording import swapped_with
from parity_cli.model import probes as stages
from parity_cli.model.finding import Finding
from parity_cli.model.place import Place
from parity_cli.model.probes import ProbeEvidence, ProbeSet, Summary
from parity_cli.model.report import Cause, Divergence
from parity_cli.model.verdict import Verdict
from parity_cli.numerics.engine import measure_pairs
from parity_cli.numerics.request import Measured, Request
from parity_cli.readers.tensors import from_array

_KINDS = {
    stages.ACTIVATION: "output",
    stages.ACTIVATION_GRAD: "output gradient",
    stages.GRAD_BEFORE_CLIP: "gradient",
    stages.GRAD_AFTER_CLIP: "clipped gradient",
    stages.UPDATE: "update",
}
_NEGLIGIBLE = 1e-4  # of the size of the stage's other tensors


@dataclass(frozen=True)
class _Row:
    place: Place
    baseline: Summary
    candidate: Summary

    @cached_property
    def gap(self) -> Gap | None:
        ours, theirs = self.baseline, self.candidate
        sound = ours.finite and theirs.finite and not (ours.defect or theirs.defect)
        reshaped = ours.form.shape != theirs.form.shape
        is_output = self.place.probe in stages.ACTIVATION_STAGES
        if not sound or (reshaped and (not is_output or ours.differs_in_length(theirs))):
            return None
        return measure(ours, theirs) if ours.lines_up_with(theirs) else None

    @property
    def error(self) -> float:
        return self.gap.relative if self.gap else 0.0

    @property
    def size(self) -> float:
        largest = max(self.baseline.l2 or 0.0, self.candidate.l2 or 0.0)
        return largest / math.sqrt(self.baseline.form.elements or 1)


class ProbeExaminer(Examiner):
    def causes(self, found: Finding) -> Iterable[Cause]:
        runs, result = self.evidence.probes, self.evidence.result_on(ProbeEvidence)
        if runs is None or result is None or found.step is None or found.name is None:
            return
        if found.code == MASKS_DIFFER:
            message = (
                f"both runs draw random numbers for {found.name}, and not the same ones: dropout "
                "masks change with the seed, the kernel and the way the batch is split"
            )
            yield Cause(code="random_masks", name=found.name, message=message, step=found.step)
            return
        if found.code == REPLICAS_DIFFER:
            yield from drifted_replicas(found, runs)
            return
        for shown in (lost_tie(found.name, self.evidence), frozen(found, runs)):
            if shown is not None:
                yield as_cause(shown, found)
                return
        rows = _rows_at(found.step, *runs)
        if (start := _row_of(found, rows)) is None:
            return
        sizes = sizes_of(self.evidence)
        rows = _without_rounding_dust(rows, start)
        failed = {(row.probe, row.name) for row in result.tensors if row.verdict is Verdict.FAIL}
        later = (
            row
            for row in rows
            if row.place.moment > start.place.moment and (row.place.probe, row.place.name) in failed
        )
        errors = [(start, start.error if start.gap else math.inf), *((r, r.error) for r in later)]
        for row in onsets(errors):
            shown = _explain(row, rows, sizes)
            # Past the first difference, Adam's noise would pass for a few wrong elements.
            if shown is not None and (row is start or shown.code != "localized"):
                yield _spread(shown, row, rows)
                return

    def is_faint(self, found: Finding) -> bool:
        if found.code != "out_of_tolerance" or found.step is None or not self.evidence.probes:
            return False
        row = _row_of(found, _rows_at(found.step, *self.evidence.probes))
        return bool(row and row.gap and row.error < FAINT)

    def agreements(self, first: Place) -> Iterable[Place]:
        """Those of the last two steps. Before the first difference, all that was judged agrees."""
        result = self.evidence.result_on(ProbeEvidence)
        if result is None or self.evidence.probes is None:
            return
        baseline, candidate = self.evidence.probes
        judged = {(row.probe, row.name) for row in result.tensors if row.verdict is not None}
        judged -= {(f.probe, f.name) for f in result.findings if f.moment < first.moment}
        steps = sorted(s for s in baseline.steps & candidate.steps if s <= first.moment[0])[-2:]
        for key in chain.from_iterable(map(baseline.keys_at, steps)):
            if key[1:] in judged and self.evidence.probes_line_up(key):
                yield stages.place_of(key, baseline, candidate)

    def reading(self, first: Place) -> str | None:
        result = self.evidence.result_on(ProbeEvidence)
        if result is None or first.probe != stages.GRAD_BEFORE_CLIP:
            return None
        at_step = [f for f in result.findings if f.step == first.step and f.verdict is Verdict.FAIL]
        all_listed = len(at_step) < len(result.findings) or len(at_step) == result.findings_total
        judged = all_listed and self.evidence.probed(first.step, stages.ACTIVATION_GRAD)
        if judged and all(found.probe != stages.ACTIVATION_GRAD for found in at_step):
            return "activation gradients agree, so check how weight gradients are made and reduced"
        return None

    def record_next(self, first: Divergence, code: str, *, explained: bool) -> str | None:
        if code not in ABOUT_VALUES:
            return None
        probed = self.evidence.probed(first.step, stages.ACTIVATION)
        return after_tensors(first, self.evidence, explained=explained, has_activations=probed)


def _row_of(place: Place, rows: list[_Row]) -> _Row | None:
    key = place.probe, place.name
    return next((row for row in rows if (row.place.probe, row.place.name) == key), None)


def _rows_at(step: int, baseline: ProbeSet, candidate: ProbeSet) -> list[_Row]:
    """In order of time. Of several ranks' rows, one that differs stands for all."""
    rows = []
    others = candidate.at(step)
    for key, probes in baseline.at(step).items():
        if key not in others:
            continue
        ours = probes[0].content
        contents = [probe.content for probe in others[key]]
        theirs = next((content for content in contents if content != ours), contents[0])
        if isinstance(ours, dict) and isinstance(theirs, dict):
            named = {f"{key[2]}.{s}": (ours[s], theirs[s]) for s in ours if s in theirs}
        elif isinstance(ours, Summary) and isinstance(theirs, Summary):
            named = {key[2]: (ours, theirs)}
        else:
            continue
        for name, pair in named.items():
            rows.append(_Row(stages.place_of((step, key[1], name), baseline, candidate), *pair))
    return sorted(rows, key=lambda row: row.place.moment)


def _without_rounding_dust(rows: list[_Row], keep: _Row) -> list[_Row]:
    """A parameter whose true gradient is zero, such as a key bias, can look like anything."""
    gradients = [row for row in rows if row.place.probe == stages.GRAD_BEFORE_CLIP]
    smallest = _NEGLIGIBLE * median(row.size for row in gradients) if gradients else 0.0
    dust = {row.place.name for row in gradients if row.size < smallest}
    return [row for row in rows if row is keep or row.place.name not in dust]


def _explain(row: _Row, rows: list[_Row], sizes: list[Size]) -> Explanation | None:
    if row.gap is None:
        return _other_form(row)
    before = [other.error for other in rows if other.place.moment < row.place.moment]
    background = background_of(before[-16:])
    if swap := _swapped(row, rows):
        return swap
    if row.gap.mode == "values":
        return examine(_suspect(row, background, sizes))
    ours, theirs = sketched(row.baseline), sketched(row.candidate)
    if ours and theirs:
        return SketchPair(
            baseline=ours,
            candidate=theirs,
            gap=row.gap,
            background=background,
            is_activation=row.place.probe in stages.ACTIVATION_STAGES,
            sizes=sizes,
        ).explain()
    baseline, candidate = figures_in(row.baseline), figures_in(row.candidate)
    if baseline is None or candidate is None:
        return None
    if (
        row.baseline.differs_by_hash(row.candidate)
        and baseline.apart_from(candidate) < SUMMATION_ERROR
    ):
        statement = "has the baseline's norm, sum and extremes, but another hash: reordered?"
        return Explanation("permuted", statement)
    return from_figures(baseline, candidate, sizes)


def _other_form(row: _Row) -> Explanation | None:
    ours, theirs = row.baseline.form.shape, row.candidate.form.shape
    baseline, candidate = figures_in(row.baseline), figures_in(row.candidate)
    if not (ours and theirs and baseline and candidate) or baseline.apart_from(candidate) > 0.01:
        return None
    if ours != theirs and theirs == ours[::-1]:
        statement = "has the baseline's shape reversed, with the same norm, sum and extremes"
        return Explanation("transposed", statement)
    return None


def _suspect(row: _Row, background: float, sizes: list[Size]) -> Suspect:
    ours, theirs = (np.asarray(side.values) for side in (row.baseline, row.candidate))
    shape = row.baseline.form.shape or ()
    shape = shape if math.prod(shape) == ours.size else (ours.size,)
    baseline, candidate = from_array(ours.reshape(shape)), from_array(theirs.reshape(shape))
    (measured,) = measure_pairs([Request(baseline, candidate)])
    assert isinstance(measured, Measured)
    return Suspect(
        baseline=baseline,
        candidate=candidate,
        whole=measured.whole,
        background=background,
        sizes=sizes,
    )


def _swapped(row: _Row, rows: list[_Row]) -> Explanation | None:
    held = row.candidate
    if held.min == held.max or (held.form.elements or 0) < 4:  # constants are equal by chance
        return None
    rivals = [
        replace(row, place=other.place, baseline=other.baseline)
        for other in rows
        if other is not row
        and other.place.probe == row.place.probe
        and other.baseline.form.shape == held.form.shape
        and math.isclose(other.baseline.l2 or 0.0, held.l2 or 0.0, rel_tol=0.01)
    ]
    best = min((rival for rival in rivals if rival.gap), key=lambda r: r.error, default=None)
    if best is None or best.gap is None or row.gap is None or not row.gap.distance:
        return None
    # Summaries give only a floor on the distance, which similar tensors come close to.
    closer = 1e-3 if best.gap.mode == "summary" else 0.05
    if best.gap.distance > closer * row.gap.distance:
        return None
    return swapped_with(best.place.name or "", best.error)


def _spread(found: Explanation, row: _Row, rows: list[_Row]) -> Cause:
    kind = _KINDS.get(row.place.probe or "", "tensor")
    similar = [other for other in rows if other.place.probe == row.place.probe]
    fitting = 1
    if (factor := found.factor) is not None:
        ratios = ((o.candidate.l2 or 0.0) / o.baseline.l2 for o in similar if o.baseline.l2)
        fitting = sum(is_same_factor(abs(factor), ratio) for ratio in ratios) if factor > 0 else 1
    return as_cause(found, row.place, fitting=max(fitting, 1), among=len(similar), kind=kind)
