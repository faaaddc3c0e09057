"""The baseline's values in another arrangement: transposed, permuted and padded.

Each guess is a list of the policy's own transforms, so what is tested is what is printed.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations, tee

import numpy as np

from parity_cli.checks.tensors.transforms import Leaves, apply_transform
from parity_cli.diagnose.values.cast import allowance, find_rounding
from parity_cli.diagnose.values.fit import Match, match_of, norm
from parity_cli.diagnose.values.suspect import Explanation, Suspect
from parity_cli.model.errors import UsageError
from parity_cli.model.run_curves import Values
from parity_cli.model.sides import Role
from parity_cli.model.tensors import StoredTensor
from parity_cli.model.wording import count
from parity_cli.numerics import row_orders, samples
from parity_cli.numerics.measurement import Index
from parity_cli.terms.names import Transform

_MOST_AXES = 5
_BAND_WIDTH = 64
_TRANSPOSE = Transform("*", transpose=True)
_Bands = Iterator[tuple[int, Values, Values]]  # an axis, and both sides along it


@dataclass(frozen=True)
class _Guess:
    code: str
    statement: str
    transforms: tuple[Transform, ...]


def rearranged(suspect: Suspect) -> Explanation | None:
    if not suspect.may_be_rearranged or not _keeps_its_spread(suspect):
        return None
    tried = []
    bands, bands_again = tee(_bands(suspect))
    for guess in _guesses(suspect, bands):
        if match := _try(guess.transforms, suspect):
            tried.append((match, guess))
            if not match.rest:
                break
    best = min(tried, key=lambda item: item[0].rest, default=None)
    if best and best[0].close:
        return _with_rule(*best, suspect)
    if best:
        statement = f"{best[1].statement}, and has changed besides (correlation "
        statement += f"{best[0].correlation:.2f} once that is undone)"
        return Explanation(best[1].code, statement, data={"residual": best[0].rest})
    return _without_pattern(suspect, bands_again) if suspect.whole else None


def _keeps_its_spread(suspect: Suspect) -> bool:
    whole = suspect.whole
    return whole is None or 0.5 < whole.candidate.spread / whole.baseline.spread < 2


def _transformed(transforms: Sequence[Transform], suspect: Suspect) -> list[StoredTensor]:
    sides: dict[Role, Leaves] = {
        "baseline": {"": suspect.baseline},
        "candidate": {"": suspect.candidate},
    }
    for transform in transforms:
        sides[transform.side] = apply_transform(transform, sides[transform.side])[0]
    return [leaf for side in sides.values() if isinstance(leaf := side[""], StoredTensor)]


def _try(transforms: Sequence[Transform], suspect: Suspect) -> Match | None:
    try:
        baseline, candidate = _transformed(transforms, suspect)
    except UsageError:  # they do not fit this shape
        return None
    if baseline.shape != candidate.shape or not baseline.elements:
        return None
    before = suspect.values[1] if suspect.whole else None
    return match_of(suspect.sample_of(baseline), suspect.sample_of(candidate), before)


def _fits(transforms: Sequence[Transform], dtypes: tuple[str, str], other: Suspect) -> bool:
    if dtypes != (other.baseline.dtype, other.candidate.dtype):
        return False
    match = _try(transforms, other)
    return match is not None and match.close


def _with_rule(match: Match, guess: _Guess, suspect: Suspect) -> Explanation:
    dtypes = suspect.baseline.dtype, suspect.candidate.dtype
    rounding = find_rounding(*map(suspect.sample_of, _transformed(guess.transforms, suspect)))
    cast_error = None if dtypes[0] == dtypes[1] else 0.0
    rest = f"; undoing that leaves a relative L2 error of {match.rest:.1g}" if match.rest else ""
    if rounding is not None:
        cast_error = allowance(rounding, match.rest)
        rest = f", and the {rounding.side} is rounded to {rounding.dtype}"
    return Explanation(
        guess.code,
        guess.statement + rest,
        data={"residual": match.rest},
        also_fits=partial(_fits, guess.transforms, dtypes),
        transforms=guess.transforms,
        cast_error=cast_error,
    )


def _guesses(suspect: Suspect, bands: _Bands) -> Iterator[_Guess]:
    ours, theirs = suspect.baseline.shape, suspect.candidate.shape
    yield from _transpositions(ours, theirs)
    if len(ours) == len(theirs) and ours != theirs:
        yield from _paddings(ours, theirs)
    for axis, baseline, candidate in bands:
        if regrouping := row_orders.best_regrouping(baseline, candidate):
            yield _regrouped(ours, axis, regrouping)
        if runs := row_orders.runs_in_order(baseline, candidate):
            yield _reordered(ours, axis, runs)


def _bands(suspect: Suspect) -> _Bands:
    if (worst := suspect.worst) is None:
        return
    for axis in samples.band_axes(suspect.baseline):
        most = min(_BAND_WIDTH * suspect.baseline.shape[axis], samples.LONGEST_BAND)
        sides = suspect.baseline, suspect.candidate
        baseline, candidate = (samples.band(tensor, axis, worst, most) for tensor in sides)
        yield axis, baseline, candidate


def _transpositions(ours: Index, theirs: Index) -> Iterator[_Guess]:
    statement = "is the transpose of the baseline's"
    if len(theirs) > 1:
        yield _Guess("transposed", statement, (_TRANSPOSE,))
    if len(ours) == 2 and ours == theirs and ours[0] != ours[1]:
        there, back = Transform("*", reshape=ours[::-1]), Transform("*", reshape=ours)
        yield _Guess("transposed", f"{statement}, under the old shape", (there, _TRANSPOSE))
        yield _Guess("transposed", "was read in column-major order", (_TRANSPOSE, back))
    if 2 < len(theirs) <= _MOST_AXES:
        for axes in list(permutations(range(len(theirs))))[2:]:
            statement = f"is the baseline's with its axes in the order {np.argsort(axes).tolist()}"
            yield _Guess("transposed", statement, (Transform("*", permute=axes),))


def _paddings(ours: Index, theirs: Index) -> Iterator[_Guess]:
    trims, words = [], []
    for axis, (mine, other) in enumerate(zip(ours, theirs, strict=True)):
        side: Role = "candidate" if other > mine else "baseline"
        if mine != other:
            trims.append(Transform("*", side, trim=max(min(mine, other), 1), axis=axis))
            words.append(f"{count(abs(other - mine), f'more {_noun(ours, axis)}')} in the {side}")
    statement = f"has {' and '.join(words)}, as padding would add, and the rest matches"
    yield _Guess("localized", statement, tuple(trims))


def _noun(shape: Index, axis: int) -> str:
    if len(shape) > 2 and axis:
        return f"axis-{axis} slice"
    return "element" if len(shape) == 1 else "column" if axis else "row"


def _regrouped(shape: Index, axis: int, regrouping: row_orders.Regrouping) -> _Guess:
    outer, first, second = regrouping
    inner = shape[axis] // math.prod(regrouping)
    guess = ""
    if inner == 1 and 2 in (first, second):
        guess = ", as interleaving two halves does" if outer == 1 else ", as RoPE's two layouts do"
    old, new = (
        "×".join(str(size) for size in (outer, *middle, inner) if size > 1)
        for middle in ((second, first), (first, second))
    )
    transforms = (
        Transform("*", reshape=(math.prod(shape[:axis]) * outer, first, second, -1)),
        Transform("*", permute=(0, 2, 1, 3)),
        Transform("*", reshape=shape),
    )
    how = f"regrouped from {old} to {new}"
    if first == second:
        how = f"grouped as {old}, with two axes of {first} exchanged"
    statement = f"holds the baseline's {_noun(shape, axis)}s {how}{guess}"
    return _Guess("permuted", statement, transforms)


def _reordered(shape: Index, axis: int, runs: list[row_orders.Run]) -> _Guess:
    stored = sorted(runs)
    parts = tuple(f"*#{number}" for number in range(len(runs)))
    order = [stored.index(run) for run in runs]
    transforms = (
        Transform("*", split=parts, sizes=tuple(length for _, length in stored), axis=axis),
        Transform("*", concatenate=tuple(parts[number] for number in order), axis=axis),
    )
    blocks = f"{len(runs)} blocks of {_noun(shape, axis)}s"
    listed = f"the order {np.argsort(order).tolist()}" if len(runs) <= 8 else "another order"
    statement = f"holds the baseline's {blocks} in {listed}, as shards out of order would"
    return _Guess("permuted", statement, transforms)


def _without_pattern(suspect: Suspect, bands: _Bands) -> Explanation | None:
    """No transform can undo these."""
    moved = Explanation("permuted", "holds the baseline's values in another order")
    for axis, baseline, candidate in bands:
        if row_orders.are_reordered(baseline, candidate):
            noun = _noun(suspect.baseline.shape, axis)
            return replace(moved, statement=f"holds the baseline's {noun}s in another order")
    return moved if _has_the_same_values(suspect) else None


def _has_the_same_values(suspect: Suspect) -> bool:
    """Two draws from one distribution are also close once sorted, but less so than this."""
    whole = suspect.measured
    if whole.elements > suspect.effort:
        return whole.rel_l2 > 0.1 and suspect.keeps_its_moments
    ours, theirs = (np.sort(side, axis=None) for side in suspect.values)
    rest, by_chance = norm(theirs - ours), 2 * whole.gap_norm / math.sqrt(whole.elements)
    same_sum = abs(float(np.sum(theirs - ours))) < 0.03 * whole.gap_norm
    return whole.rel_l2 > 0.01 and rest < min(0.02 * whole.gap_norm, 0.15 * by_chance) and same_sum
