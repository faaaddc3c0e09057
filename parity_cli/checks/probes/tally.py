"""What the probes of two runs came to, kept by tensor so that its size is set by the model."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

from msgspec import Struct

from parity_cli.checks.probes.bounds import held_against, limit_on
from parity_cli.checks.probes.measure import Gap, Mode, slope_of
from parity_cli.model.finding import Finding, blocked, fail
from parity_cli.model.place import Place
from parity_cli.model.probes import (
    PROBE_STAGES,
    SKETCH_LENGTH,
    Probe,
    ProbeKey,
    ProbeSet,
    Summary,
    place_of,
)
from parity_cli.model.report import NotChecked
from parity_cli.terms.limits import GapLimit, Limits
from parity_cli.terms.noise import Ruling, TensorGap
from parity_cli.terms.rules import matches, spelt_for
from parity_cli.terms.terms import Terms

MAP_COLUMNS = 50
REPLICAS_DIFFER = "replicas_differ"
_SAMPLES = {"values": None, "sketch": SKETCH_LENGTH, "summary": 1}

Figures = tuple[float, float, int]  # a gap as a multiple of its limit, its relative size, its step


class Pair(Struct, frozen=True, gc=False):
    """One tensor of both runs. The name in `key` ends in the state's, for an optimizer state."""

    key: ProbeKey
    parameter: str
    baseline_row: Probe
    candidate_row: Probe
    baseline: Summary
    candidate: Summary

    def tensor_gap(self, gap: Gap) -> TensorGap:
        step, stage, name = self.key
        state = name.removeprefix(self.parameter).replace(".", "/", 1)
        return TensorGap(
            group=stage + state,
            name=self.parameter,
            step=step,
            stage=PROBE_STAGES.get(stage),
            dtype=self.baseline.form.dtype,
            elements=self.baseline.form.elements or 0,
            norm=gap.scale,
            error=gap.distance,
            slope=slope_of(gap, self.baseline, self.candidate),
            max_abs=gap.absolute if gap.mode == "values" else None,
            samples=_SAMPLES[gap.mode],
        )

    def sides(self) -> Iterator[tuple[str, Probe, Summary]]:
        yield "baseline", self.baseline_row, self.baseline
        yield "candidate", self.candidate_row, self.candidate


class Reading(Struct, frozen=True, gc=False):
    pair: Pair
    gap: Gap
    over_limit: float
    ruling: Ruling | None = None  # where measured noise set the limit

    @property
    def slope(self) -> float | None:
        return slope_of(self.gap, self.pair.baseline, self.pair.candidate)


@dataclass(slots=True)
class Track:
    """One tensor at one stage, over all steps."""

    bounds: GapLimit
    worst: Reading
    worst_figures: Figures
    compared: int = 0
    failed: int = 0
    first_failure: Reading | None = None
    agreed_steps: "array[int]" = field(default_factory=lambda: array("q"))
    columns: dict[int, Figures] = field(default_factory=dict)  # the worst of each run of steps
    bounds_applied: bool = False  # as opposed to measured noise


class Trouble(Struct):
    """One kind of problem with one tensor at one stage, at the first step that has it."""

    key: ProbeKey
    row: Probe
    problem: str
    next_step: str | None  # None: a FAIL
    times: int = 1


class Tally:
    def __init__(self, baseline: ProbeSet, candidate: ProbeSet, terms: Terms) -> None:
        self._runs = (baseline, candidate)
        self.terms = terms
        self._limits = Limits(terms, "probes")
        self.findings: list[Finding] = []
        self.notes: list[str] = []
        self.left_out: list[NotChecked] = []
        self.tracks: dict[tuple[str, str, Mode], Track] = {}
        self.troubles: dict[tuple[str, str, str], Trouble] = {}
        self.ignored: set[str] = set()
        self.unjudged: dict[str, dict[str, None]] = {}  # names, by reason
        self.waived_states = 0
        self.ignores = cache(self._ignores)
        ordered = sorted(baseline.steps)
        width = len(ordered) // MAP_COLUMNS + 1
        self._column = {step: ordered[i - i % width] for i, step in enumerate(ordered)}

    def _ignores(self, stage: str, name: str) -> bool:
        for glob in self.terms.ignored_globs:
            if matches(spelt := spelt_for(glob, stage, name), glob):
                self.ignored.add(spelt)
                return True
        return False

    def place(self, key: ProbeKey) -> Place:
        return place_of(key, *self._runs)

    def judge(self, pair: Pair, gap: Gap) -> tuple[bool, bool]:
        """Whether the gap is within its bounds, and whether those demand equality."""
        step, stage, name = pair.key
        track = self.tracks.get((stage, name, gap.mode))
        if track is None:
            # A rule for a parameter also covers its optimizer states.
            bounds = limit_on(self._limits, stage, (name, pair.parameter), gap.mode)
            track = Track(bounds, Reading(pair, gap, 0.0), (0.0, gap.relative, step))
            self.tracks[stage, name, gap.mode] = track
        noise = track.bounds.noise
        ruling = None if noise is None else noise.tensor(pair.tensor_gap(gap))
        if ruling is None:
            track.bounds_applied = True
            within, over_limit = held_against(track.bounds, gap, pair.baseline, pair.candidate)
        elif ruling.over_limit is None:
            return True, False
        else:
            within, over_limit = ruling.over_limit <= 1, ruling.over_limit
        track.compared += 1
        relative, column = gap.relative, self._column[step]
        figures, known = (over_limit, relative, step), track.columns.get(column)
        if known is None or _is_worse(figures, known):
            track.columns[column] = figures
            if _is_worse(figures, track.worst_figures):
                track.worst, track.worst_figures = Reading(pair, gap, over_limit, ruling), figures
        use = track.bounds.use
        if gap.absolute and (gap.absolute > use.absolute or relative > use.relative):
            use.passed(gap.absolute, relative)
        if within:
            track.agreed_steps.append(step)
        elif self.terms.after_inputs_part(step):
            self.drift(pair, "out_of_tolerance", "outside tolerance")
        else:
            track.failed += 1
            if track.first_failure is None or step < track.first_failure.pair.key[0]:
                track.first_failure = Reading(pair, gap, over_limit, ruling)
        return within, ruling is None and track.bounds.exact

    def drift(self, pair: Pair, code: str, problem: str) -> None:
        """A difference in values, which different inputs would explain."""
        if self.terms.after_inputs_part(pair.key[0]):
            problem += f", but the inputs differ from step {self.terms.inputs_part_at}"
            next_step = "feed both runs the same batches"
            self.block(pair.key, pair.candidate_row, "drift_after_inputs", problem, next_step)
        else:
            self.fail(pair.key, pair.candidate_row, code, problem)

    def fail(self, key: ProbeKey, row: Probe, code: str, problem: str) -> None:
        self.block(key, row, code, problem, None)

    def block(
        self, key: ProbeKey, row: Probe, code: str, problem: str, next_step: str | None
    ) -> None:
        trouble = Trouble(key, row, problem, next_step)
        known = self.troubles.setdefault((code, *key[1:]), trouble)
        if known is not trouble:
            earliest = trouble if key < known.key else known
            earliest.times = known.times + 1
            self.troubles[code, *key[1:]] = earliest

    def fail_step(self, step: int, code: str, message: str) -> None:
        details = {"next": "run both to the same step; if the candidate was resumed, add --resume"}
        self.findings.append(fail(code, message, step=step, details=details))

    def block_step(self, step: int, code: str, message: str, next_step: str) -> None:
        self.findings.append(blocked(code, message, next_step, step=step))

    def leave_unjudged(self, name: str, reason: str) -> None:
        self.unjudged.setdefault(reason, {})[name] = None

    def not_checked(self, name: str, reason: str) -> None:
        self.left_out.append(NotChecked(name, reason))


def _is_worse(figures: Figures, known: Figures) -> bool:
    """Ties go to the larger gap, then to the earlier step, whatever the order of the rows."""
    if figures[0] != known[0]:
        return figures[0] > known[0]
    if figures[0] and figures[1] != known[1]:
        return figures[1] > known[1]
    return figures[2] < known[2]
