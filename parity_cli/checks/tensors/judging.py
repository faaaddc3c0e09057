"""The verdict on one measured pair."""

import math
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from parity_cli.checks.tensors.evidence import Pair
from parity_cli.model.exhibits import TensorRow
from parity_cli.model.verdict import Verdict
from parity_cli.numerics.measurement import Element, Measurement, Number
from parity_cli.numerics.request import Measured
from parity_cli.numerics.rounding import Stray
from parity_cli.numerics.storage import stored_type
from parity_cli.terms.limits import Standard
from parity_cli.terms.noise import Ruling, TensorGap
from parity_cli.terms.tensors import MetricBound, TensorLimit
from parity_cli.terms.terms import Terms

if TYPE_CHECKING:
    from parity_cli.checks.tensors.change import Share

PASS, FAIL = Verdict.PASS, Verdict.FAIL  # a member of an enum is slow to look up for every tensor
_ALWAYS_LISTED = ("max_abs", "mean_abs", "rel_l2", "pcc", "cosine")
_OF_NO_ELEMENTS = (0.0, 0.0, 0.0, None, None, None)
_NO_METRICS: dict[str, float] = {}


class Judgement(Struct, frozen=True, kw_only=True, gc=False):
    verdict: Verdict | None  # None: measured but not judged
    code: str = ""  # of the finding, where it is not PASS
    over_limit: float | None = None
    broken: tuple[MetricBound, ...] = ()
    ruling: Ruling | None = None  # where measured noise decided
    stray: Stray | None = None  # where the stored type decided
    share: "Share | None" = None  # of the change from the base, in quantised weights


def judge(
    pair: Pair, standard: Standard, measured: Measured | None, terms: Terms, weighted: bool = False
) -> Judgement:
    """Shape, then dtype, then NaN and infinity, then the limit.

    `weighted` says that the file's quantiser did more than round.
    """
    if measured is None:
        return _failed("shape_mismatch")
    if pair.baseline.dtype != pair.candidate.dtype and not standard.allow_cast:
        return _failed("dtype_mismatch")
    limit, whole = standard.limit, measured.whole
    if whole.unmatched and seen_by(limit, measured).unmatched:
        return _failed("non_finite")
    if not limit.judges:
        return Judgement(verdict=None)
    if standard.use and whole.differing:
        standard.use.passed(whole.max_abs, whole.rel_l2)
    by_noise = whole.elements and not standard.declared
    ruling = terms.noise.tensor(_gap(pair, measured)) if terms.noise and by_noise else None
    if ruling is not None and ruling.over_limit is None:
        return Judgement(verdict=None, ruling=ruling)
    broken: tuple[MetricBound, ...] = ()
    stray = share = None
    if ruling is not None and ruling.over_limit is not None:
        agrees, over_limit = ruling.over_limit <= 1, ruling.over_limit
    elif limit.rounding and measured.rounded:
        from parity_cli.checks.tensors.change import share_of_change

        stray = measured.rounded.if_weighted if weighted else measured.rounded.plain
        quantised = limit.rounding.grid.half and not limit.rounding.of_baseline
        share = share_of_change(measured) if quantised else None
        over_limit = max(stray.ratio, share.over_limit if share else 0.0)
        agrees = over_limit <= 1
    else:
        bounded = as_bounded(limit, measured)
        broken, over_limit = _against_limit(limit, bounded)
        agrees = not broken and not (limit.elements and bounded.whole.outside)
    if agrees:
        return Judgement(verdict=PASS, over_limit=over_limit, ruling=ruling, share=share)
    from_inputs = terms.after_inputs_part(pair.place.step)
    return Judgement(
        verdict=Verdict.BLOCKED if from_inputs else FAIL,
        code="drift_after_inputs" if from_inputs else "out_of_tolerance",
        over_limit=over_limit,
        broken=broken,
        ruling=ruling,
        stray=stray,
        share=share,
    )


def as_bounded(limit: TensorLimit, measured: Measured) -> Measured:
    """With --base, a relative limit holds for the change from it."""
    return measured.change if measured.change and limit.is_relative else measured


def _failed(code: str) -> Judgement:
    return Judgement(verdict=Verdict.FAIL, code=code, over_limit=math.inf)


def seen_by(limit: TensorLimit, measured: Measured) -> Measurement:
    """The elements that a limit looks at: all, unless it bounds only what a mask selects."""
    masked = (
        limit.elements is None
        and limit.bounds
        and all(b.metric == "masked_pcc" for b in limit.bounds)
    )
    return measured.masked if masked else measured.whole


def _gap(pair: Pair, measured: Measured) -> TensorGap:
    whole = measured.whole
    return TensorGap(
        group=pair.sets.file,
        name=pair.baseline_name,
        step=pair.place.step,
        stage=pair.place.stage,
        dtype=pair.baseline.dtype,
        elements=whole.elements,
        norm=whole.baseline_norm,
        error=whole.gap_norm,
        slope=whole.slope if whole.baseline_norm else None,
        max_abs=whole.max_abs,
        change=measured.change.whole.baseline_norm if measured.change else None,
    )


def _against_limit(limit: TensorLimit, measured: Measured) -> tuple[tuple[MetricBound, ...], float]:
    """The bounds that fail the pair, and its error over the allowed one."""
    whole, over_limit = measured.whole, 0.0
    if limit.elements is not None and whole.differing:
        over_limit = whole.furthest.score if whole.furthest else math.inf if whole.outside else 0.0
    if not limit.bounds:
        return (), over_limit
    values = {bound: measured.metric(bound.metric) for bound in limit.guarded_bounds}
    broken = tuple(bound for bound, value in values.items() if not bound.holds(value))
    used = [bound.used(value) for bound, value in values.items()]
    if limit.combination == "any":
        return broken if len(broken) == len(values) else (), max(over_limit, min(used))
    return broken, max(over_limit, *used)


def worst_element(whole: Measurement) -> Element | None:
    """What is not finite; else the furthest outside the tolerance; else the largest gap."""
    return whole.first_unmatched or (whole.furthest if whole.outside else None) or whole.worst


def plain(value: Number) -> float | int | str:
    return str(value).strip("()") if isinstance(value, complex) else value


def tensor_row(
    pair: Pair, limit: TensorLimit, measured: Measured | None, judgement: Judgement
) -> TensorRow:
    """Built in two steps, since Python is slow to pass more than 15 keywords."""
    baseline, place = pair.baseline, pair.place
    dtype, candidate_dtype = stored_type(baseline), stored_type(pair.candidate)
    row = TensorRow(
        step=place.step,
        stage=place.stage,
        name=place.name,
        order=place.order,
        verdict=judgement.verdict,
        file=pair.sets.file or None,
        shape=baseline.shape,
        dtype=dtype,
        candidate_dtype=None if candidate_dtype == dtype else candidate_dtype,
        max_abs=None,
        rel_l2=None,
        pcc=None,
        over_limit=judgement.over_limit,
        metrics=_NO_METRICS,
    )
    if measured is None:
        return replace(row, elements=baseline.elements)
    if measured.change and not judgement.ruling:
        measured = as_bounded(limit, measured)
    whole, metrics = measured.whole, _NO_METRICS
    if limit.bounds and whole.elements:
        further = (b.metric for b in limit.guarded_bounds if b.metric not in _ALWAYS_LISTED)
        metrics = {name: measured.metric(name) for name in further}
    figures = whole.figures() if whole.elements else _OF_NO_ELEMENTS
    max_abs, mean_abs, rel_l2, pcc, cosine, slope = figures
    by_element = whole.elements and limit.elements is not None and judgement.ruling is None
    worst = whole.first_unmatched or whole.worst
    return replace(
        row,
        elements=whole.elements,
        differing=whole.differing,
        out_of_tolerance=whole.outside if by_element else None,
        non_finite=whole.non_finite,
        max_abs=max_abs,
        mean_abs=mean_abs,
        rel_l2=rel_l2,
        pcc=pcc,
        cosine=cosine,
        slope=slope,
        worst_index=worst.index if worst else None,
        worst_baseline=plain(worst.baseline) if worst else None,
        worst_candidate=plain(worst.candidate) if worst else None,
        metrics=metrics,
    )
