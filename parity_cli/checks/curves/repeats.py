"""Steps with several values. Each is judged, but for those that a restart replaced."""

from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from parity_cli.checks.curves.inputs import InputDoubt
from parity_cli.checks.curves.judging import Judged, judge
from parity_cli.checks.curves.means import align_means, needs_averaging
from parity_cli.checks.curves.request import Pair, Remarks
from parity_cli.checks.curves.resolution import storage_gap
from parity_cli.checks.curves.values import non_finite
from parity_cli.model.curves import Curve, Pass
from parity_cli.model.finding import Finding, blocked
from parity_cli.model.run_curves import AlignedCurve, Steps
from parity_cli.model.sides import SIDES
from parity_cli.model.steps import StepRange
from parity_cli.model.verdict import Verdict
from parity_cli.terms.steps import among, spell
from parity_cli.terms.terms import Terms

_SEPARATE = "if those rows are of another run or rank, give each its own file or a `run` column"


def as_it_stands(pair: Pair, remarks: Remarks, *, strict: bool) -> Pair:
    """The pair without what restarts replaced. Its `passes` are those that both sides have."""
    curves = (pair.baseline, pair.candidate)
    if not any(curve.passes for curve in curves):
        return pair
    shared = _shared_passes(*curves)
    staged = bool(shared)
    for index, side in enumerate(SIDES) if not (strict or staged) else ():
        other = _standing(curves[1 - index])
        for one in _finished_passes(curves[index]):
            shared.append((other, one) if index else (one, other))
            pair = replace(pair, ran_twice=side)
    settled = []
    for index, (side, curve) in enumerate(pair.sides.items()):
        standing, kept = _standing(curve), [both[index] for both in shared]
        paired = set(map(id, kept))
        dropped = [one for one in curve.passes[:-1] if id(one) not in paired]
        remarks.notes += _notes(side, curve, dropped) if pair.required else ()
        if not strict and (doubt := _not_a_restart(standing, dropped, staged=staged)):
            message = f"{pair.name}: the {side} logged {spell(standing.steps)} before, {doubt}"
            remarks.findings.append(blocked("repeated_steps", message, _SEPARATE, name=pair.name))
        several = bool(kept) or _has_several(standing)
        passes = (*kept, standing) if several else ()
        repeated = sum(len(one.steps) for one in dropped) if several else curve.repeated
        settled.append(replace(_one_each(curve, standing), passes=passes, repeated=repeated))
    return replace(pair, baseline=settled[0], candidate=settled[1])


def _standing(curve: Curve) -> Pass:
    return curve.passes[-1] if curve.passes else Pass(curve.steps, curve.values)


def _has_several(one: Pass) -> bool:
    return not np.diff(one.steps).all()


def _one_each(curve: Curve, one: Pass) -> Curve:
    """The largest value of each step, unless another is not finite."""
    steps, first, counts = np.unique(one.steps, return_index=True, return_counts=True)
    least, most = one.values[first], one.values[first + counts - 1]
    return replace(curve, steps=steps, values=np.where(np.isinf(least), least, most), passes=())


def _shared_passes(baseline: Curve, candidate: Curve) -> list[tuple[Pass, Pass]]:
    """Passes from the first step, newest with newest; others only over the very same steps."""
    whole: tuple[list[Pass], list[Pass]] = ([], [])
    partial: dict[bytes, tuple[list[Pass], list[Pass]]] = {}
    for index, curve in enumerate((baseline, candidate)):
        first = _standing(curve).steps[:1]
        for one in reversed(curve.passes[:-1]):
            if len(one.steps) and (one.steps[0] <= first).all():
                whole[index].append(one)
            elif len(one.steps):
                partial.setdefault(np.unique(one.steps).tobytes(), ([], []))[index].append(one)
    return [both for group in (whole, *partial.values()) for both in zip(*group, strict=False)]


def _is_complete(one: Pass, standing: Pass) -> bool:
    return len(one.steps) > 0 and bool(among(standing.steps, one.steps).all())


def _is_finished(one: Pass, standing: Pass) -> bool:
    """Whether it is another run over the same range, at whatever logging interval."""
    if not (len(one.steps) and len(standing.steps)) or np.array_equal(one.values, standing.values):
        return False
    return bool(one.steps[0] <= standing.steps[0] and one.steps[-1] >= standing.steps[-1])


def _finished_passes(curve: Curve) -> list[Pass]:
    """No restart purged these, so they are held against the other side too."""
    earlier = (one for one in curve.passes[:-1] if np.isfinite(one.values).all())
    return [one for one in earlier if _is_finished(one, curve.passes[-1])]


def _not_a_restart(standing: Pass, dropped: Sequence[Pass], *, staged: bool) -> str | None:
    """A run that got to its end had no need to restart: it may be a rank, a stage or an epoch."""
    if not dropped or not len(standing.steps):
        return None
    steps, values = (np.concatenate(part) for part in zip(*dropped, strict=True))
    if not np.isfinite(values).all() and np.isin(standing.steps, steps).all():
        return "with values that are not finite"
    if staged and any(_is_finished(one, standing) for one in dropped):
        return "in a pass that the other side lacks"
    return None


def _notes(side: str, curve: Curve, dropped: Sequence[Pass]) -> Iterator[str]:
    standing = _standing(curve).steps
    if dropped and len(stale := curve.steps[~among(curve.steps, standing)]):
        yield f"{side}: left out {spell(stale)}, logged only before its steps started again"


def judge_repeats(
    pair: Pair,
    span: StepRange,
    terms: Terms,
    doubt: InputDoubt,
    remarks: Remarks,
    *,
    strict: bool,
) -> Judged | None:
    """Hold the further values of a pair from `as_it_stands` against its limit."""
    if not (pair.baseline.passes or pair.candidate.passes):
        return None
    own = Remarks()
    sides = [curve.passes or (_standing(curve),) for curve in pair.sides.values()]
    parts = []
    for number, both in enumerate(zip(*sides, strict=True), 1):
        baseline, candidate = map(_one_each, pair.sides.values(), both)
        plain = replace(pair, baseline=baseline, candidate=candidate)
        if earlier := number < len(sides[0]):
            own.findings += [*non_finite(plain, span), *_cut_short(plain, both, sides)]
        if not needs_averaging(plain):
            if earlier or any(map(_has_several, both)):
                parts.append(_side_by_side(pair, *both))
        elif any(map(_has_several, both)):
            message = f"{pair.name}: steps have several means, over intervals that differ"
            own.findings.append(blocked("repeated_steps", message, _SEPARATE, name=pair.name))
        elif earlier:
            parts.append(align_means(plain, span, own))
    judged = judge(_joined(parts, span), pair, terms, doubt, own, strict=strict) if parts else None
    remarks.notes.append("some steps have several values; all that both sides have were paired")
    failed = [f.step for f in remarks.findings if f.name == pair.name and f.verdict is Verdict.FAIL]
    for found in own.findings[:1]:
        if not any(step is not None and step <= (found.step or step) for step in failed):
            remarks.findings.append(_among_repeats(found, pair, rerun=strict and len(sides[0]) > 1))
    return judged and replace(judged, compared=np.unique(judged.compared), limits=[])


def _cut_short(
    pair: Pair, both: Sequence[Pass], sides: Sequence[Sequence[Pass]]
) -> Iterator[Finding]:
    """Two runs may die at different steps, but a pass that one side completed is owed by both."""
    complete = [_is_complete(one, passes[-1]) for one, passes in zip(both, sides, strict=True)]
    for index, side in enumerate(SIDES):
        own, other = both[index], both[1 - index]
        replayed = np.array_equal(other.values, sides[1 - index][-1].values)
        lacking = np.unique(other.steps[~among(other.steps, own.steps)])
        if complete[1 - index] and not complete[index] and not replayed and len(lacking):
            message = f"{pair.name}: an earlier pass of the {side} lacks {spell(lacking)}"
            yield blocked("repeated_steps", message, _SEPARATE, name=pair.name)


def _side_by_side(pair: Pair, baseline: Pass, candidate: Pass) -> AlignedCurve:
    """Every value at a shared step, beside its partner on the other side."""
    forward = np.flatnonzero(among(baseline.steps, candidate.steps))
    backward = np.flatnonzero(among(candidate.steps, baseline.steps))
    partners = _partners(baseline, forward, candidate)
    backward = np.setdiff1d(backward, partners)
    first = np.concatenate([forward, _partners(candidate, backward, baseline)])
    second = np.concatenate([partners, backward])
    steps, ours, theirs = baseline.steps[first], baseline.values[first], candidate.values[second]
    rounding = storage_gap(
        replace(pair.baseline, steps=steps, values=ours),
        replace(pair.candidate, steps=steps, values=theirs),
    )
    return AlignedCurve(
        name=pair.name, steps=steps, baseline=ours, candidate=theirs, rounding=rounding
    )


def _partners(own: Pass, rows: Steps, other: Pass) -> Steps:
    """By size, since ranks print in any order; or the nearest, where a step's counts differ."""
    steps, values = own.steps[rows], own.values[rows]
    start, end = own.steps.searchsorted(steps), own.steps.searchsorted(steps, "right")
    low, high = other.steps.searchsorted(steps), other.steps.searchsorted(steps, "right")
    # Complex numbers sort by their real part and then their imaginary one.
    places = other.steps + 1j * np.nan_to_num(other.values, nan=np.finfo(float).max)
    above = places.searchsorted(steps + 1j * np.nan_to_num(values)).clip(low, high - 1)
    below = (above - 1).clip(low)
    nearer = np.abs(other.values[below] - values) < np.abs(other.values[above] - values)
    return np.where(end - start == high - low, low + rows - start, np.where(nearer, below, above))


def _joined(parts: list[AlignedCurve], span: StepRange) -> AlignedCurve:
    order = np.argsort(np.concatenate([part.steps for part in parts]), kind="stable")
    columns = {
        name: np.concatenate([getattr(part, name) for part in parts])[order]
        for name in ("steps", "baseline", "candidate", "rounding")
    }
    return AlignedCurve(name=parts[0].name, **columns).where(span.holds(columns["steps"]))


def _among_repeats(found: Finding, pair: Pair, *, rerun: bool) -> Finding:
    """A case counts optimizer steps, so its earlier pass is likely an older run's."""
    if found.code == "repeated_steps":
        return found
    rerun = rerun or pair.ran_twice is not None
    where = "among the values of repeated steps"
    if pair.ran_twice:
        where = f"in an earlier pass over the steps that only the {pair.ran_twice} has"
    return replace(
        found,
        verdict=Verdict.BLOCKED if rerun else found.verdict,
        code="repeated_steps" if rerun else found.code,
        message=f"{found.message}, {where}",
        details=found.details | {"next": _SEPARATE},
    )
