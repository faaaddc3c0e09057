"""The finding on a pair that does not agree."""

import math
from collections.abc import Sequence

from parity_cli.checks.tensors.evidence import Pair
from parity_cli.checks.tensors.judging import Judgement, as_bounded, plain, seen_by, worst_element
from parity_cli.checks.tensors.pairing import located
from parity_cli.checks.tensors.storage import described
from parity_cli.checks.wording import MEASURE_NOISE, TOO_WIDE, gap_size, passing_bounds
from parity_cli.model.finding import Finding
from parity_cli.model.tensors import StoredTensor, is_integer
from parity_cli.model.verdict import Verdict
from parity_cli.model.wording import apart, count
from parity_cli.numerics.measurement import Element, Measurement
from parity_cli.numerics.request import Measured
from parity_cli.numerics.storage import stored_type
from parity_cli.terms.tensors import EXACT_LIMIT, STORAGE_LIMIT, MetricBound, TensorLimit
from parity_cli.terms.tolerance import Tolerance

_BY_STORAGE = "to check the quantisation, add --preset storage"


def finding_on(
    pair: Pair, limit: TensorLimit, measured: Measured | None, judgement: Judgement, passes: str
) -> Finding:
    """`passes` is the tolerance that would pass every tensor, where there is one."""
    data: dict[str, object] = {}
    if measured is None:
        message, details = _shapes(pair)
        data = {"baseline_shape": pair.baseline.shape, "candidate_shape": pair.candidate.shape}
    else:
        on_change = judgement.ruling is None and as_bounded(limit, measured) is not measured
        measured = as_bounded(limit, measured) if on_change else measured
        whole = measured.whole
        if judgement.code == "dtype_mismatch":
            message, details = _dtypes(pair, whole)
        elif judgement.code == "non_finite":
            message, details = _non_finite(seen_by(limit, measured))
        elif judgement.stray:
            message, details = _not_rounded(limit, judgement)
        else:
            message, details = _values(pair, limit, measured, judgement, passes)
            message = f"in its change from the base, {message}" if on_change else message
        data = {"max_abs": whole.max_abs, "max_rel": whole.max_rel, "rel_l2": whole.rel_l2}
        if worst := worst_element(whole):
            values = {"baseline": plain(worst.baseline), "candidate": plain(worst.candidate)}
            data |= {"index": worst.index, **values}
        if (stray := judgement.stray) and stray.ratio > 1:
            data |= {"index": stray.index, "baseline": stray.baseline, "candidate": stray.candidate}
    in_file = f" in {pair.sets.file}" if pair.sets.file else ""
    if pair.link and pair.baseline_name != pair.candidate_name:
        names = {"baseline": pair.link.baseline_name, "candidate": pair.link.candidate_name}
        data |= {f"{role}_name": name for role, name in names.items()}
        in_file += "".join(f" (the {r}'s {n})" for r, n in names.items() if n != pair.name)
    return Finding(
        verdict=judgement.verdict or Verdict.BLOCKED,
        code=judgement.code,
        message=f"{pair.name}{in_file}: {message}",
        details=details,
        data=data,
        **located(pair.place, pair.sets.file),
    )


def _shapes(pair: Pair) -> tuple[str, dict[str, str]]:
    b, c = pair.baseline.shape, pair.candidate.shape
    unequal = [axis for axis, sizes in enumerate(zip(b, c, strict=False)) if len(set(sizes)) > 1]
    advice = "check that both sides are of the same model"
    change = None
    if len(b) > 1 and c == (*b[:-2], b[-1], b[-2]):
        change = "transpose = true"
    elif pair.baseline.elements == pair.candidate.elements:
        change = f"reshape = {list(b)}"
    elif len(b) == len(c) and len(unequal) == 1 and _may_be_a_shard(pair, unequal[0]):
        advice = "the smaller may be one rank's shard; give the folder of the whole checkpoint"
    elif len(b) == len(c) and len(unequal) == 1:
        axis = unequal[0]
        side = "candidate" if c[axis] > b[axis] else "baseline"
        change = f'side = "{side}", axis = {axis} and trim = {min(b[axis], c[axis])}'
    if pair.link and not (change and "trim" in change and len(pair.link.shapes) == 1):
        advice = "mend the conversion: these shapes, or the head counts, do not fit the map"
    elif change:
        advice = f"if that is intended, add a [[transforms]] entry with {change}"
        advice += ", which only makes the numbers agree"
    message = f"shape mismatch, {list(b)} in the baseline and {list(c)} in the candidate"
    if pair.link and pair.link.rearranges:
        parts = " and ".join(str(list(shape)) for shape in pair.link.shapes)
        message = f"shape mismatch: the map cannot make {list(pair.link.whole.shape)} from {parts}"
    return message, {"next": advice}


def _may_be_a_shard(pair: Pair, axis: int) -> bool:
    """By its file, or by being no more than one of two ranks would hold."""
    sides = (pair.baseline, pair.sets.baseline.state), (pair.candidate, pair.sets.candidate.state)
    (smaller, state), (larger, _) = sorted(sides, key=lambda side: side[0].shape[axis])
    is_half = smaller.shape[axis] <= -(-larger.shape[axis] // 2)
    return is_half or state.is_shard or state.open_ended


def _not_rounded(limit: TensorLimit, judgement: Judgement) -> tuple[str, dict[str, str]]:
    assert limit.rounding and judgement.stray
    message, details = described(judgement.stray, limit.rounding.grid)
    if judgement.stray.ratio <= 1 and (share := judgement.share):
        message = f"it holds {share.value:.2f} of the baseline's change from the base"
        details = {"allowed": f"{max(1 - share.allowed, 0):.2f} to {1 + share.allowed:.2f}"}
    return message, {**details, "limit": str(limit)}


def _is_quantised(tensor: StoredTensor) -> bool:
    return stored_type(tensor) != tensor.dtype


def _dtypes(pair: Pair, whole: Measurement) -> tuple[str, dict[str, str]]:
    ours, theirs = stored_type(pair.baseline), stored_type(pair.candidate)
    dtypes = f"{ours} in the baseline and {theirs} in the candidate"
    worst = whole.first_unmatched or whole.worst
    details = {"worst": _element(worst)} if worst else {}
    details["next"] = "if the cast is intended, add --allow-cast"
    if _is_quantised(pair.candidate):
        details["next"] = _BY_STORAGE
    gap = f"differ by up to {whole.max_abs:.3g}" if whole.differing else "are equal"
    return f"the dtype is {dtypes}; the values {gap}", details


def _non_finite(seen: Measurement) -> tuple[str, dict[str, str]]:
    first = seen.first_unmatched
    assert first is not None
    both_nan = first.baseline != first.baseline and first.candidate != first.candidate
    advice = "if NaN belongs there, add --equal-nan" if both_nan else "find where it arises"
    message = f"NaN or infinity at {seen.unmatched:,} of {count(seen.elements, 'element')}"
    return message, {"first": _element(first), "next": advice}


def _values(
    pair: Pair, limit: TensorLimit, measured: Measured, judgement: Judgement, passes: str
) -> tuple[str, dict[str, str]]:
    whole, ruling = measured.whole, judgement.ruling
    by_element = limit.elements if ruling is None and whole.outside else None
    reasons = [_broken(bound, measured.metric(bound.metric)) for bound in judgement.broken]
    details = {}
    worst = worst_element(whole) if by_element else whole.worst
    if by_element is not None:
        reasons.insert(0, _outside(whole, by_element))
        if whole.first and worst and whole.first.index != worst.index:
            details["first"] = _element(whole.first, by_element)
    if worst:
        details["worst"] = _element(worst, by_element)
    if not is_integer(pair.baseline.dtype):
        details["size"] = gap_size(whole.relative_gap)
    details["limit"] = ruling.limit if ruling else str(limit)
    if passes and ruling is None and limit.source != STORAGE_LIMIT.source:
        details["passes"] = passes
    if judgement.verdict is Verdict.BLOCKED:
        details["next"] = "the inputs differ by then, so give both runs the same data"
    elif judgement.broken and all(bound.implied_by for bound in judgement.broken):
        details["cause"] = (
            f"the slope is {whole.slope:.4g}; a correlation cannot see scale or offset"
        )
        details["next"] = "if that is intended, declare a rel_l2 bound, or pcc_guard = false"
    elif _is_quantised(pair.baseline) and not _is_quantised(pair.candidate):
        details["next"] = "the quantised side is the candidate of --preset storage: put it second"
    elif ruling is None and limit is EXACT_LIMIT and _is_quantised(pair.candidate):
        details["next"] = _BY_STORAGE
    elif ruling is None and limit is EXACT_LIMIT and not is_integer(pair.baseline.dtype):
        details["next"] = MEASURE_NOISE
    return ruling.measured if ruling else "; ".join(reasons), details


def _outside(whole: Measurement, tolerance: Tolerance) -> str:
    one, many = ("differs", "differ")
    if not tolerance.exact:
        one, many = "is outside tolerance", "are outside tolerance"
    subject = (
        "the value" if whole.elements == 1 else f"{whole.outside:,} of {whole.elements:,} elements"
    )
    return f"{subject} {one if whole.outside == 1 else many}"


def _broken(bound: MetricBound, value: float) -> str:
    shown, threshold = apart(value, bound.threshold)
    implied = f", which the {bound.implied_by} bound implies" if bound.implied_by else ""
    side = "under" if bound.is_minimum else "over"
    return f"{bound.metric} {shown} is {side} {threshold}{implied}"


def _element(element: Element, tolerance: Tolerance | None = None) -> str:
    b, c = element.baseline, element.candidate
    both_floats = isinstance(b, float) and isinstance(c, float)
    shown = apart(b.real, c.real) if both_floats else (plain(b), plain(c))
    text = f"baseline {shown[0]}  candidate {shown[1]}"
    if element.index:
        text = f"{list(element.index)}  {text}"
    gap = math.hypot((c - b).real, (c - b).imag)
    if not math.isfinite(gap):
        return text
    if tolerance is None or tolerance.exact:
        return f"{text}  gap {gap:.3g}"
    gap_text, allowed = apart(gap, tolerance.allowance(abs(b)), 3)
    return f"{text}  gap {gap_text}, allowed {allowed}"


def passing_tolerance(differing: Sequence[Measurement]) -> str:
    """The flags under which these all agree. Flags override rules, so that is every tensor."""
    atol = max((whole.max_abs for whole in differing), default=math.inf)
    rtol = max((whole.max_rel for whole in differing), default=math.inf) * (1 + 1e-5)
    size = max((whole.relative_gap for whole in differing), default=math.inf)
    return passing_bounds(rtol=rtol, atol=atol, size=size) or (TOO_WIDE if differing else "")
