"""Values that are means over their logging interval, averaged again to match."""

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from parity_cli.checks.curves.request import Pair, Remarks
from parity_cli.checks.curves.resolution import half_unit, storage_gap
from parity_cli.model.curves import Curve
from parity_cli.model.finding import blocked
from parity_cli.model.run_curves import AlignedCurve, Mask, Steps, Values
from parity_cli.model.steps import StepRange
from parity_cli.terms.steps import among, spell, usual_interval

# Trainers sum an interval's losses in float32, so a mean of means is not quite the mean.
_SUMMING_ERROR = 2.0**-22


class _Windows(Struct, frozen=True):
    """One side's means over the windows that end at the shared steps."""

    means: Values
    half_units: Values
    starts: Steps  # the step before the first that each mean covers
    whole: Mask  # every step since the start is covered
    single: Mask  # only one logged value went in


def needs_averaging(pair: Pair) -> bool:
    """Whether some value is a mean of several steps, and the sides logged at different steps."""
    curves = list(pair.sides.values())
    if not all(len(curve.steps) for curve in curves):
        return False
    if any(curve.origin is not None for curve in curves):
        return True
    if not any(curve.interval_mean and (_lengths(curve) > 1).any() for curve in curves):
        return False
    common = StepRange(last=min(curve.steps[-1] for curve in curves))
    first, second = (common.clip(curve).steps for curve in curves)
    return not np.array_equal(first, second)


def _lengths(curve: Curve) -> Steps:
    """How many steps each value covers."""
    if not curve.interval_mean:
        return np.ones(len(curve.steps), np.int64)
    lengths = np.diff(curve.steps, prepend=0).clip(min=1)
    # A longer stretch than usual has lost rows, or precedes a resume.
    interval = usual_interval(curve.steps)
    lengths = lengths if interval is None else lengths.clip(max=interval)
    if curve.origin is not None:
        lengths[0] = curve.steps[0] - curve.origin
    return lengths


def _windows(curve: Curve, ends: Steps, origin: int) -> _Windows:
    lengths = _lengths(curve)
    used = (curve.steps > origin) & (curve.steps <= ends[-1])
    steps, values, lengths = curve.steps[used], curve.values[used], lengths[used]
    firsts = np.searchsorted(steps, np.concatenate([[origin], ends[:-1]]), side="right")
    covered = np.add.reduceat(lengths, firsts)
    single = np.diff(firsts, append=len(steps)) == 1
    means = np.add.reduceat(values * lengths, firsts) / covered
    starts = (steps - lengths)[firsts]
    return _Windows(
        means=np.where(single, values[firsts], means),
        half_units=np.add.reduceat(half_unit(values, curve.precision) * lengths, firsts) / covered,
        starts=starts,
        whole=covered == ends - starts,
        single=single,
    )


def align_means(pair: Pair, span: StepRange, remarks: Remarks) -> AlignedCurve:
    """Compare the means between shared steps, wherever both sides cover the same steps."""
    ends = pair.baseline.steps[among(pair.baseline.steps, pair.candidate.steps)]
    if not len(ends):
        none = np.empty(0)
        return AlignedCurve(
            name=pair.name, steps=ends, baseline=none, candidate=none, rounding=none
        )
    origin = max(int(curve.steps[0] - _lengths(curve)[0]) for curve in pair.sides.values())
    first, second = (_windows(curve, ends, origin) for curve in pair.sides.values())
    untouched = first.single & second.single
    matched = first.whole & second.whole & (first.starts == second.starts)
    opening = np.isin(ends, [c.steps[0] for c in pair.sides.values() if c.origin is not None])
    if _same_cadence(pair):  # a copy of a mean, in a format that does not say what it is
        matched |= untouched & ~opening
    summing = _SUMMING_ERROR * np.sqrt(ends - first.starts) * np.abs(np.nan_to_num(first.means))
    stored = storage_gap(
        replace(pair.baseline, steps=ends, values=first.means),
        replace(pair.candidate, steps=ends, values=second.means),
    )
    rounding = np.where(untouched, stored, first.half_units + second.half_units + summing)
    wanted = span.holds(ends)
    if (wanted & matched & ~untouched).any():
        remarks.notes.append(f"{pair.name} is a mean over each logging interval; averaged to match")
    # A run that was loaded between two logs has only a part of that interval.
    if (partial := wanted & ~matched & opening & (ends == ends[0]) & (origin > 0)).any():
        reason = "one side's mean covers only the steps since it was loaded"
        remarks.skip(f"{pair.name} at {spell(ends[partial])}", reason)
    excused = partial & (wanted & matched).any()
    _report_unmatched(pair, ends[wanted & ~matched & ~excused], remarks)
    curve = AlignedCurve(
        name=pair.name, steps=ends, baseline=first.means, candidate=second.means, rounding=rounding
    )
    return curve.where(wanted & matched)


def _same_cadence(pair: Pair) -> bool:
    return usual_interval(pair.baseline.steps) == usual_interval(pair.candidate.steps)


def _report_unmatched(pair: Pair, steps: Steps, remarks: Remarks) -> None:
    if not len(steps):
        return
    problem = (
        f"values are means over a logging interval, and at {spell(steps)} "
        "the two sides do not cover the same steps"
    )
    if not pair.required:
        remarks.skip(pair.name, problem)
        return
    next_step = "log both runs at the same interval, or one of them at every step"
    place = {"step": int(steps[0]), "stage": pair.stage, "name": pair.name}
    remarks.findings.append(blocked("interval_mean", f"{pair.name}: {problem}", next_step, **place))
