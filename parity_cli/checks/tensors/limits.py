"""Choosing each pair's limit, and what must be measured to judge by it."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cache

from msgspec import Struct

from parity_cli.checks.tensors.evidence import Pair
from parity_cli.model.errors import UsageError
from parity_cli.model.tensors import StoredTensor, is_integer
from parity_cli.numerics.measurement import Closeness
from parity_cli.numerics.request import Request
from parity_cli.numerics.rows import RATIO_METRICS, ROW_METRICS
from parity_cli.numerics.views import broadcast
from parity_cli.terms.rules import Rule, matches
from parity_cli.terms.tensors import (
    EXACT_LIMIT,
    TensorLimit,
    TensorPolicy,
    acceptance_limit,
    dtype_limit,
    each_element,
    rule_limit,
)
from parity_cli.terms.terms import Terms
from parity_cli.terms.tolerance import EXACT, Tolerance

LimitOf = Callable[[Pair], TensorLimit | None]

_COUNTER = re.compile(r"(.*\.)?(step|num_batches_tracked)")  # torch's `step` is float32
_COUNTS_ARE_EXACT = each_element(Tolerance(source="integers and step counts are exact"))
_EMPTY_AGREE = each_element(Tolerance(source="empty tensors"))
_MOST_CLASSES = 1 << 24  # a row of logits is held in memory whole
_dtype_limit = cache(dtype_limit)


class Standard(Struct, frozen=True, kw_only=True, gc=False):
    """What one pair is held to."""

    limit: TensorLimit
    declared: bool  # by a flag, a gate or a rule. Otherwise measured noise decides first
    allow_cast: bool
    equal_nan: bool


@dataclass
class Standards:
    """The first that exists decides: a gate, the flags, a rule, noise, the preset, acceptance."""

    check: str
    terms: Terms
    settings: TensorPolicy
    limit_of: LimitOf | None = None
    _by_rule: dict[Rule, TensorLimit | None] = field(init=False)

    def __post_init__(self) -> None:
        terms = self.terms
        self._quick = terms.quick and each_element(terms.quick)
        self._acceptance = acceptance_limit(
            terms.policy.acceptance.values(terms.topology, terms.source)
        )
        self._by_rule = {
            rule: rule_limit(rule, terms.rule_source(rule))
            for rule in terms.policy.rules
            if rule.check in (None, self.check)
        }

    def of(self, pair: Pair) -> Standard:
        rule = self._rule_for({pair.name, pair.baseline_name}) if self._by_rule else None
        gated = self._gated(pair)
        declared = gated or self._quick or (rule and self._by_rule[rule])
        limit = declared or self._acceptance
        if limit.bounds and not gated and not pair.baseline.elements:
            limit = _EMPTY_AGREE  # no metric is defined, which fails only a gate on that very name
        if not declared and self.settings.preset:
            limit = _dtype_limit(pair.baseline.dtype, pair.candidate.dtype)
        if limit is not EXACT_LIMIT and holds_counts(pair):
            takes_atol = not gated and not _is_counter(pair) and pair.baseline.dtype != "bool"
            limit = _for_counts(limit, takes_atol) if declared else _COUNTS_ARE_EXACT
        elif is_setting(pair) and limit.elements and limit.elements.atol:
            limit = replace(limit, elements=replace(limit.elements, atol=None))
        allow_cast, equal_nan = (rule.allow_cast, rule.equal_nan) if rule else (None, None)
        return Standard(
            limit=limit,
            declared=bool(declared),
            allow_cast=self.settings.allow_cast if allow_cast is None else allow_cast,
            equal_nan=self.settings.equal_nan if equal_nan is None else equal_nan,
        )

    def _gated(self, pair: Pair) -> TensorLimit | None:
        """`--rtol` and `--atol` add to a gate, and never stand in for it."""
        gated = self.limit_of(pair) if self.limit_of else None
        if gated is None or not self._quick:
            return gated
        source = f"{gated.source} and {self._quick.source}"
        both = replace(gated, bounds=gated.guarded_bounds, elements=self._quick.elements)
        return replace(both, source=source) if gated.bounds else None

    def _rule_for(self, names: set[str]) -> Rule | None:
        return next((r for r in self._by_rule if any(matches(n, r.match) for n in names)), None)

    def unused_rules(self, names: Collection[str]) -> list[Rule]:
        return [r for r in self._by_rule if not any(matches(name, r.match) for name in names)]


def holds_counts(pair: Pair) -> bool:
    integers = is_integer(pair.baseline.dtype) and is_integer(pair.candidate.dtype)
    return integers or _is_counter(pair)


def _is_counter(pair: Pair) -> bool:
    return pair.baseline.elements == 1 and _COUNTER.fullmatch(pair.name) is not None


def is_setting(pair: Pair) -> bool:
    """A learning rate or an epsilon is smaller than any atol that was meant for weights."""
    return "param_groups" in pair.name and pair.baseline.elements == 1


def _for_counts(limit: TensorLimit, takes_atol: bool) -> TensorLimit:
    """Rounding cannot move an integer. An atol of 1 or more was not meant for rounding."""
    if limit.elements is None or limit.elements.exact:
        return limit
    if takes_atol and (limit.elements.atol or 0) >= 1:
        return replace(limit, elements=replace(limit.elements, rtol=None))
    return replace(limit, elements=_COUNTS_ARE_EXACT.elements)


def request_for(pair: Pair, standard: Standard) -> Request:
    limit, tolerance = standard.limit, standard.limit.elements or EXACT
    closeness = Closeness(tolerance.atol or 0.0, tolerance.rtol or 0.0, standard.equal_nan)
    if not limit.bounds:
        return Request(pair.baseline, pair.candidate, closeness)
    ratios = tuple(bound.metric for bound in limit.bounds if bound.metric in RATIO_METRICS)
    if any(name in ROW_METRICS for name in ratios):
        _require_rows(pair, limit)
    mask = _mask(pair, limit)
    return Request(pair.baseline, pair.candidate, closeness, ratios, limit.axis, limit.top_k, mask)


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
