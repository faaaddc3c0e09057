"""A difference that is confined to a part of a tensor: zeroed and localized."""

import math

import numpy as np

from parity_cli.diagnose.values.cast import rounding_error
from parity_cli.diagnose.values.fit import norm
from parity_cli.diagnose.values.suspect import Explanation, Suspect
from parity_cli.model.numbers import relative_to
from parity_cli.model.run_curves import Mask, Values
from parity_cli.model.wording import apart, count, some
from parity_cli.numerics import samples

_SMALLEST_BLOCK = 4
_MOST_RUNS = 4
_CONTRAST = 10  # of a region's error to that of the rest
_SMALLEST_AMID_NOISE = 1e-3  # relative error; below it, noise itself is patchy


def all_zero(baseline_l2: float) -> Explanation:
    return Explanation(
        "zeroed",
        f"is all zeros in the candidate, and has an L2 norm of {baseline_l2:.4g} in the "
        "baseline: never filled, or reset?",
        share=1.0,
        also_fits=_is_all_zero,
    )


def _is_all_zero(suspect: Suspect) -> bool:
    whole = suspect.whole
    return whole is not None and not whole.candidate_norm and whole.baseline_norm > 0


def stands_out(error: float, background: float) -> bool:
    """Whether a relative error is well above what comparable tensors have."""
    return error > max(2 * background, min(30 * background, 0.5))


def region(suspect: Suspect) -> Explanation | None:
    whole, worst = suspect.measured, suspect.worst
    if whole.unmatched:
        return _not_finite(suspect)
    if _is_all_zero(suspect):
        return all_zero(whole.baseline_norm)
    typical = whole.baseline_norm / math.sqrt(whole.elements)
    if whole.elements == 1:
        return None
    if whole.differing == 1:
        alone = not suspect.background or whole.max_abs > 0.5 * typical
        return _outliers(suspect, 1, "the rest are equal") if alone else None
    if not worst or (typical and not stands_out(whole.max_abs / typical, suspect.background)):
        return None
    pair = suspect.baseline, suspect.candidate
    baseline, candidate = (samples.window(tensor, worst)[1] for tensor in pair)
    found = [_few_elements(suspect, baseline, candidate), _zero_box(baseline, candidate)]
    for axis in samples.band_axes(suspect.baseline):
        ours, theirs = (samples.band(tensor, axis, worst, samples.LONGEST_BAND) for tensor in pair)
        found.insert(0, _zero_slices(suspect, axis, ours, theirs))
        found.append(_hot_slices(suspect, axis, ours, theirs))
    ranked = (item for item in found if item is not None)
    return min(ranked, key=lambda item: (item.code != "zeroed", item.share), default=None)


def _not_finite(suspect: Suspect) -> Explanation | None:
    whole = suspect.whole
    assert whole is not None and whole.first_unmatched is not None
    first = whole.first_unmatched
    on_one_side = math.isfinite(abs(first.baseline)) != math.isfinite(abs(first.candidate))
    if not on_one_side or whole.unmatched > whole.elements / 8:
        return None
    return Explanation(
        "localized",
        f"is not finite at only {whole.unmatched:,} of {whole.elements:,} elements, "
        f"first at {list(first.index)}",
        data={"elements": whole.unmatched, "index": first.index},
    )


def _runs(chosen: Mask) -> list[tuple[int, int]]:
    """The first and last position of each stretch of chosen ones."""
    edges = np.flatnonzero(np.diff(chosen, prepend=False, append=False))
    return list(zip(edges[::2].tolist(), (edges[1::2] - 1).tolist(), strict=True))


def _slices(suspect: Suspect, axis: int, chosen: Mask) -> str:
    rank = len(suspect.baseline.shape)
    noun = "element" if rank == 1 else "row" if axis == 0 else "column" if rank == 2 else "slice"
    spans = [str(a) if a == b else f"{a} to {b}" for a, b in _runs(chosen)]
    along = f" along axis {axis}" if noun == "slice" else ""
    return f"{noun}{'s' if chosen.sum() > 1 else ''} {some(spans, 4)} of {len(chosen):,}{along}"


def _holds_the_gap(chosen: Mask, baseline: Values, candidate: Values) -> bool:
    return norm(baseline[chosen]) > 0.8 * norm(candidate - baseline)


def _zero_slices(
    suspect: Suspect, axis: int, baseline: Values, candidate: Values
) -> Explanation | None:
    """Weights of zero leave a layer's output at its bias, so there a constant counts too."""
    flat = "zero"
    if suspect.kind == "activation" and baseline.shape[1] >= 16 and candidate.any(axis=1).all():
        flat = "constant"
        baseline, candidate = (side - side[:, :1] for side in (baseline, candidate))
    dead = np.asarray(~candidate.any(axis=1))
    lost = dead & baseline.any(axis=1)
    if dead.all() or baseline[lost].size < _SMALLEST_BLOCK:
        return None
    scattered = baseline.shape[1] < 8 and len(_runs(dead)) > max(1, dead.sum() // 8)
    if scattered or not _holds_the_gap(lost, baseline, candidate):
        return None
    return Explanation(
        "zeroed",
        f"is {flat} in {_slices(suspect, axis, lost)} in the candidate only: "
        "a shard that was never filled?",
        data={"axis": axis, "ranges": _runs(lost)[:_MOST_RUNS]},
        share=float(lost.mean()),
    )


def _zero_box(baseline: Values, candidate: Values) -> Explanation | None:
    """Zeros that fill a box, or a stretch of memory. Those of a ReLU or of dropout do neither."""
    lost = (candidate == 0) & (baseline != 0)
    if lost.sum() < _SMALLEST_BLOCK or not _holds_the_gap(lost, baseline, candidate):
        return None
    box = tuple(slice(at.min(), at.max() + 1) for at in np.nonzero(lost))
    flat = np.flatnonzero(lost)
    if candidate[box].any() and candidate.ravel()[flat[0] : flat[-1]].any():
        return None
    return Explanation(
        "zeroed",
        f"has a block of at least {len(flat):,} zeros in the candidate only: "
        "a shard that was never filled?",
        data={"elements": len(flat)},
        share=1.0,
    )


def _hot_slices(
    suspect: Suspect, axis: int, baseline: Values, candidate: Values
) -> Explanation | None:
    gap = candidate - baseline
    energy = np.square(gap).sum(axis=1)
    hot = energy > 0.02 * energy.max()
    if not hot.any():
        return None
    if gap.shape[1] < _SMALLEST_BLOCK:  # single elements scatter too much to be hot each
        first, last = np.flatnonzero(hot)[[0, -1]]
        hot[first:last] = True
    if hot.mean() > 0.5 or len(_runs(hot)) > _MOST_RUNS or gap[hot].size < _SMALLEST_BLOCK:
        return None
    inside, outside = (relative_to(norm(gap[part]), norm(baseline[part])) for part in (hot, ~hot))
    smallest = _SMALLEST_AMID_NOISE if outside or suspect.background else 0.0
    if not inside > max(_CONTRAST * max(outside, rounding_error(suspect)), smallest):
        return None
    spread = np.square(gap[hot]).sum() ** 2 / np.sum(gap[hot] ** 4)
    if spread < min(3, gap[hot].size / 4) or not stands_out(inside, suspect.background):
        return None  # one element is not its row
    rest = f"differs by {outside:.1g}" if outside else "is equal"
    return Explanation(
        "localized",
        f"differs in {_slices(suspect, axis, hot)}, by a relative L2 of {inside:.2g}, "
        f"and the rest {rest}: one shard, padding or a corrupt write?",
        data={"axis": axis, "ranges": _runs(hot)},
        share=float(hot.mean()),
    )


def _few_elements(suspect: Suspect, baseline: Values, candidate: Values) -> Explanation | None:
    whole = suspect.whole
    assert whole is not None and whole.worst is not None
    few = min(math.ceil(baseline.size / 8), max(16, baseline.size // 200))
    gaps = np.sort(np.abs(candidate - baseline), axis=None)[::-1][: few + 1]
    if len(gaps) < 2 or baseline.size < _SMALLEST_BLOCK:
        return None
    contrasts = np.nan_to_num(gaps[:-1] / gaps[1:], posinf=np.inf)
    number = int(contrasts.argmax()) + 1
    if not _is_outlier(suspect, float(contrasts[number - 1])):
        return None
    exact = not gaps[number]
    if exact and whole.differing > whole.elements / 8 + 1:
        return None
    number = whole.differing if exact else number
    rest = "the rest are equal" if exact else f"its neighbours differ by {gaps[number]:.1g} at most"
    return _outliers(suspect, number, rest)


def _outliers(suspect: Suspect, number: int, rest: str) -> Explanation | None:
    whole = suspect.whole
    assert whole is not None and whole.worst is not None
    if suspect.kind == "activation gradient" and 0 in (whole.worst.baseline, whole.worst.candidate):
        return None  # a ReLU or a maximum fell the other way, as rounding can make it
    ours, theirs = apart(whole.worst.baseline.real, whole.worst.candidate.real)
    return Explanation(
        "localized",
        f"differs in {count(number, 'element')} of {whole.elements:,}: "
        f"{list(whole.worst.index)} is {theirs} and not {ours}, and {rest}: "
        "a corrupt write or a flipped bit?",
        data={"elements": number, "index": whole.worst.index},
        share=number / whole.elements,
    )


def _is_outlier(suspect: Suspect, contrast: float) -> bool:
    """Noise has outliers too: Adam makes a full step of a gradient that is nearly zero."""
    whole = suspect.whole
    assert whole is not None and whole.worst is not None
    typical = whole.baseline_norm / math.sqrt(whole.elements)
    if whole.max_abs <= 8 * rounding_error(suspect) * max(typical, abs(whole.worst.baseline)):
        return False
    return contrast >= (_CONTRAST / 2 if whole.max_abs > 0.5 * typical else _CONTRAST**3)
