"""What a Recorder's row shows of a tensor that it did not keep whole."""

import math
from dataclasses import dataclass

import numpy as np

from parity_cli.checks.probes.measure import Gap
from parity_cli.diagnose.values.cast import PRECISIONS
from parity_cli.diagnose.values.fit import fit_factor, norm
from parity_cli.diagnose.values.run_sizes import SMALLEST_FACTOR, Size
from parity_cli.diagnose.values.scaled_or_offset import offset_by, scaled_by
from parity_cli.diagnose.values.summaries import Figures, figures_of, offset_between
from parity_cli.diagnose.values.suspect import Explanation
from parity_cli.diagnose.values.zeroed_or_localized import all_zero, stands_out
from parity_cli.model.numbers import relative_to
from parity_cli.model.probes import SKETCH_LENGTH, Recorded, Summary
from parity_cli.model.run_curves import Values
from parity_cli.numerics.sketch import unpacked

_QUIET_BUCKETS = 0.2  # a dense difference leaves under 2% of them nearly untouched


@dataclass(frozen=True)
class Sketched:
    figures: Figures
    recorded: Recorded
    sketch: Values
    shape: tuple[int, ...]


def figures_in(summary: Summary) -> Figures | None:
    return figures_of(summary, summary.form.elements or 0)


def sketched(summary: Summary) -> Sketched | None:
    figures, recorded = figures_in(summary), summary.recorded
    if figures is None or recorded is None or recorded.sketch is None or not figures.elements:
        return None
    return Sketched(figures, recorded, unpacked(recorded.sketch), summary.form.shape or ())


@dataclass(frozen=True, kw_only=True)
class SketchPair:
    baseline: Sketched
    candidate: Sketched
    gap: Gap
    background: float  # the relative L2 error of the probes before it
    is_activation: bool
    sizes: list[Size]

    def explain(self) -> Explanation | None:
        if self.baseline.figures.l2 and not self.candidate.figures.l2:
            return all_zero(self.baseline.figures.l2)
        tests = (self._cast, self._reordered, self._zero_block, self._scaled, self._offset)
        return next(filter(None, (test() for test in (*tests, self._localized))), None)

    @property
    def _noise(self) -> float:
        """The relative error that may lie on top of a fault."""
        bits = max(self.candidate.recorded.precision_bits or 24, PRECISIONS["bfloat16"])
        return 3 * max(self.background, 2.0**-bits)

    def _cast(self) -> Explanation | None:
        ours, theirs = (side.recorded.precision_bits for side in (self.baseline, self.candidate))
        if ours is None or theirs is None or theirs >= ours:
            return None
        dtype = next((name for name, bits in PRECISIONS.items() if bits == theirs), None)
        # Rounding to nearest leaves a relative L2 error of about 0.42 half-units.
        if dtype is None or not 0.25 < self.gap.relative * 2.0**theirs < 0.6:
            return None
        return Explanation(
            "cast",
            f"fits {dtype} in the candidate only, and differs by as much as that "
            f"rounding does (relative L2 error {self.gap.relative:.2g})",
            data={"dtype": dtype, "side": "candidate", "rel_l2": self.gap.relative},
        )

    def _reordered(self) -> Explanation | None:
        ours, theirs = self.baseline, self.candidate
        apart = ours.figures.apart_from(theirs.figures)
        if self.gap.relative < max(0.02, 30 * apart) or apart > self._noise:
            return None
        same = (
            f"the same norm, sum and extremes, at a relative L2 distance of {self.gap.relative:.2g}"
        )
        data = {"rel_l2": self.gap.relative}
        if self._keeps_its_diagonal(max(3 * self.background, 10 * apart, 1e-6)):
            statement = f"looks transposed: it has the baseline's diagonal, and {same}"
            return Explanation("transposed", statement, data=data)
        statement = f"holds the baseline's values in another order: {same}"
        return Explanation("permuted", statement, data=data)

    def _keeps_its_diagonal(self, noise: float) -> bool:
        """Moving only a few rows may leave the diagonal too, but then little else differs."""
        ours, theirs = self.baseline.recorded.diagonal, self.candidate.recorded.diagonal
        if ours is None or theirs is None or not self.baseline.shape or self.gap.relative < 0.2:
            return False
        typical = self.baseline.figures.l2 / math.sqrt(self.baseline.shape[0])
        return abs(theirs - ours) <= noise * typical

    def _zero_block(self) -> Explanation | None:
        """Zeroing takes out of the squared norm just what it adds to the squared distance."""
        ours, theirs = self.baseline, self.candidate
        more = theirs.recorded.zeros - ours.recorded.zeros
        lost = np.square(ours.figures.l2) - np.square(theirs.figures.l2)  # `**` raises on overflow
        if more < 4 or not math.isclose(lost, np.square(self.gap.distance), rel_tol=0.35):
            return None
        share = more / ours.figures.elements
        if np.square(self.gap.relative) < 0.1 * share:  # small values that underflow
            return None
        doubt = "a shard that was never filled?"
        return Explanation(
            "zeroed",
            f"has {more:,} more zeros in the candidate, {share:.0%} of its elements, "
            f"and they account for the difference: {'a mask?' if self.is_activation else doubt}",
            data={"elements": more},
            share=share,
        )

    def _scaled(self) -> Explanation | None:
        ours, theirs = self.baseline, self.candidate
        if self.gap.slope is None or self.gap.relative < SMALLEST_FACTOR:
            return None
        fit = fit_factor(ours.sketch, theirs.sketch)
        rest = fit.rest / (norm(theirs.sketch) or math.inf)
        if fit.holds and rest < 0.25 and (fit.left < 0.005 or rest <= self._noise):
            return scaled_by(self.gap.slope, rest, self.sizes)
        return None

    def _offset(self) -> Explanation | None:
        offset = offset_between(self.baseline.figures, self.candidate.figures)
        if offset is None:
            return None
        distance = abs(offset) * math.sqrt(self.baseline.figures.elements)
        return offset_by(offset) if self.gap.distance < 1.25 * distance else None

    def _localized(self) -> Explanation | None:
        """Each element goes to one bucket, so a few elements leave many buckets as they were."""
        gaps = np.abs(self.candidate.sketch - self.baseline.sketch)
        quiet = gaps <= 0.02 * norm(gaps) / math.sqrt(SKETCH_LENGTH)
        if quiet.all() or np.mean(quiet & (self.baseline.sketch != 0)) < _QUIET_BUCKETS:
            return None
        figures, touched = self.baseline.figures, int((~quiet).sum())
        typical = figures.l2 / math.sqrt(figures.elements)
        each = relative_to(self.gap.distance / math.sqrt(touched), typical)
        # Adam makes a full step of a gradient that is nearly zero, so noise is sparse too.
        if each < (0.25 if self.background else 10 * self._noise) or not stands_out(
            each, self.background
        ):
            return None
        return Explanation(
            "localized",
            f"differs in few of its {figures.elements:,} elements, since only {touched} "
            f"of the {SKETCH_LENGTH} buckets of its sketch do: one row, or a corrupt write?",
            data={"buckets": touched},
        )
