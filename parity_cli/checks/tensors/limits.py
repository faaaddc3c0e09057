"""Fitting a limit to each pair, and what must be measured to judge by it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest

from msgspec import structs

from parity_cli.checks.tensors.evidence import Pair
from parity_cli.checks.tensors.storage import storage_limit
from parity_cli.model.errors import UsageError
from parity_cli.model.lazy_regex import lazy_regex
from parity_cli.model.tensors import StoredTensor, is_integer
from parity_cli.numerics.computed import Merged
from parity_cli.numerics.measurement import Closeness
from parity_cli.numerics.request import Request
from parity_cli.numerics.rows import RATIO_METRICS, ROW_METRICS
from parity_cli.numerics.storage import sources_in
from parity_cli.numerics.views import broadcast
from parity_cli.terms.limits import Limits, Standard
from parity_cli.terms.tensors import (
    EXACT_LIMIT,
    STORAGE_LIMIT,
    TensorLimit,
    each_element,
)
from parity_cli.terms.tolerance import EXACT, Tolerance

LimitOf = Callable[[Pair], TensorLimit | None]

_COUNTER = lazy_regex(r"(.*\.)?(step|num_batches_tracked)")  # torch's `step` is float32
_SETTING = lazy_regex(r"param_groups|^(opt_param|lr)_scheduler\.")
_COUNTS_ARE_EXACT = each_element(Tolerance(source="integers and step counts are exact"))
_EMPTY_AGREE = each_element(Tolerance(source="empty tensors"))
_EMPTY = StoredTensor("bool", (0,), ())
_MOST_CLASSES = 1 << 24  # a row of logits is held in memory whole


def standards_of(
    pairs: Sequence[Pair],
    limits: Limits,
    limit_of: LimitOf | None,
    bases: Sequence[StoredTensor | None],
) -> list[Standard]:
    terms = limits.terms
    by_type = terms.base is None and terms.tensors.preset != "storage"
    if limit_of or terms.policy.rules or not by_type:
        return [_standard_of(pair, limits, limit_of, b) for pair, b in zip_longest(pairs, bases)]
    # Then only the name of a single number has a say.
    known: dict[object, Standard] = {}
    standards = []
    for pair in pairs:
        kind = pair.baseline.dtype, pair.candidate.dtype, pair.baseline.shape
        if (standard := known.get(kind)) is None:
            standard = _standard_of(pair, limits, None)
            if pair.baseline.elements != 1:
                known[kind] = standard
        standards.append(standard)
    return standards


def _standard_of(
    pair: Pair, limits: Limits, limit_of: LimitOf | None, base: StoredTensor | None = None
) -> Standard:
    """The limit on the pair's name, as far as it suits what the pair holds."""
    gated = limit_of(pair) if limit_of else None
    names, dtypes = (pair.name, pair.baseline_name), (pair.baseline.dtype, pair.candidate.dtype)
    standard = limits.on_tensor(names, dtypes, gated)
    if limits.terms.base is not None:
        # A merged weight has no dtype of its own.
        merged = any(any(sources_in(side, Merged)) for side in (pair.baseline, pair.candidate))
        standard = structs.replace(standard, base=base, allow_cast=standard.allow_cast or merged)
    limit = storage_limit(pair) if standard.limit is STORAGE_LIMIT else standard.limit
    if limit.bounds and not gated and not pair.baseline.elements:
        limit = _EMPTY_AGREE  # no metric is defined, which fails only a gate on that very name
    if limit is not EXACT_LIMIT and holds_counts(pair):
        takes_atol = not gated and not _is_counter(pair) and pair.baseline.dtype != "bool"
        limit = _for_counts(limit, takes_atol) if standard.declared else _COUNTS_ARE_EXACT
    elif is_setting(pair) and limit.elements and limit.elements.atol:
        limit = replace(limit, elements=replace(limit.elements, atol=None))
    return standard if limit is standard.limit else structs.replace(standard, limit=limit)


def holds_counts(pair: Pair) -> bool:
    integers = is_integer(pair.baseline.dtype) and is_integer(pair.candidate.dtype)
    return integers or _is_counter(pair)


def _is_counter(pair: Pair) -> bool:
    return pair.baseline.elements == 1 and _COUNTER.fullmatch(pair.name) is not None


def is_setting(pair: Pair) -> bool:
    """A learning rate or an epsilon is smaller than any atol that was meant for weights."""
    return pair.baseline.elements == 1 and _SETTING.search(pair.name) is not None


def _for_counts(limit: TensorLimit, takes_atol: bool) -> TensorLimit:
    """Rounding cannot move an integer. An atol of 1 or more was not meant for rounding."""
    if limit.elements is None or limit.elements.exact:
        return limit
    if takes_atol and (limit.elements.atol or 0) >= 1:
        return replace(limit, elements=replace(limit.elements, rtol=None))
    return replace(limit, elements=_COUNTS_ARE_EXACT.elements)


def requests_for(pairs: Sequence[Pair], standards: Sequence[Standard]) -> Iterator[Request]:
    """One for each pair. Where the shapes differ, it is of no elements."""
    plain, closeness = None, Closeness()
    for pair, standard in zip(pairs, standards, strict=True):
        if pair.baseline.shape != pair.candidate.shape:
            yield Request(_EMPTY, _EMPTY)
            continue
        if standard is plain:
            yield Request(pair.baseline, pair.candidate, closeness)
            continue
        yield (request := request_for(pair, standard))
        if not (standard.limit.bounds or standard.limit.rounding or standard.base):
            plain, closeness = standard, request.closeness


def request_for(pair: Pair, standard: Standard) -> Request:
    limit, tolerance = standard.limit, standard.limit.elements or EXACT
    closeness = Closeness(tolerance.atol or 0.0, tolerance.rtol or 0.0, standard.equal_nan)
    request = Request(pair.baseline, pair.candidate, closeness, base=standard.base)
    if limit.rounding:
        stored = pair.baseline if limit.rounding.of_baseline else pair.candidate
        return structs.replace(request, rounding=limit.rounding, axis=_axis_of_blocks(stored))
    if not limit.bounds:
        return request
    ratios = tuple(bound.metric for bound in limit.bounds if bound.metric in RATIO_METRICS)
    if any(name in ROW_METRICS for name in ratios):
        _require_rows(pair, limit)
    mask = _mask(pair, limit)
    return structs.replace(request, ratios=ratios, axis=limit.axis, top_k=limit.top_k, mask=mask)


def _axis_of_blocks(tensor: StoredTensor) -> int:
    """A view may have turned the stored rows."""
    piece = tensor.pieces[0] if tensor.pieces else None
    axes = enumerate(zip(piece.strides, piece.shape, strict=True)) if piece else ()
    return next((axis for axis, (stride, size) in axes if stride == 1 and size > 1), -1)


def _require_rows(pair: Pair, limit: TensorLimit) -> None:
    shape = pair.baseline.shape or (1,)
    described = f"{limit.source}: {pair.name} of shape {list(pair.baseline.shape)}"
    if not -len(shape) <= limit.axis < len(shape):
        raise UsageError(f"{described} has no axis {limit.axis}.")
    if shape[limit.axis] > _MOST_CLASSES:
        raise UsageError(f"{described} has over {_MOST_CLASSES:,} classes. Name their axis.")


def _mask(pair: Pair, limit: TensorLimit) -> StoredTensor | None:
    mask = limit.mask
    if isinstance(mask, str):
        if mask not in pair.sets.baseline.tensors:
            raise UsageError(f"{limit.source}: the baseline has no tensor {mask!r} to mask with.")
        mask = pair.sets.baseline.tensors[mask]
    try:
        return mask and broadcast(mask, pair.baseline.shape)
    except ValueError as error:
        raise UsageError(f"{limit.source}: the mask does not fit {pair.name}: {error}") from error
