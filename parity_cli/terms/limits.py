"""Which limit holds for a name.

The first that exists decides: a gate, --rtol and --atol, a rule, measured noise, the preset, the
acceptance table, exact equality.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache

from msgspec import Struct

from parity_cli.model.errors import UsageError
from parity_cli.model.tensors import StoredTensor
from parity_cli.terms.noise import Noise
from parity_cli.terms.rule_use import Use
from parity_cli.terms.rules import Rule, matches
from parity_cli.terms.tensors import (
    STORAGE_LIMIT,
    TensorLimit,
    acceptance_limit,
    dtype_limit,
    each_element,
    rule_limit,
)
from parity_cli.terms.terms import Terms
from parity_cli.terms.tolerance import EXACT, AllOf, Tolerance

_dtype_limit = cache(dtype_limit)
_ONE_SCHEDULE = Tolerance(source="both runs must follow one schedule")


@dataclass(frozen=True)
class GapLimit(AllOf):
    """The limit on a number, or on a tensor that is known by its summary."""

    use: Use  # told of each gap that passes
    noise: Noise | None = None  # decides instead, where it has a limit

    @property
    def declared(self) -> bool:
        """False: exact, for want of any tolerance."""
        return self.tolerances[0] is not EXACT


class Standard(Struct, frozen=True, kw_only=True, gc=False):
    """What a pair of whole tensors is held to."""

    limit: TensorLimit
    declared: bool  # by a flag, a gate or a rule. Otherwise measured noise decides first
    allow_cast: bool
    equal_nan: bool
    use: Use | None = None  # told of a gap that passes
    base: StoredTensor | None = None  # relative limits hold for the change from it


class Limits:
    """The limits of one check. It records which rule took each name."""

    def __init__(self, terms: Terms, check: str) -> None:
        self.terms, self.check = terms, check
        self.rules = [rule for rule in terms.policy.rules if rule.check in (None, check)]
        self._on_gaps = [rule for rule in self.rules if not rule.needs_full_tensors]
        self._by_rule = {rule: rule_limit(rule, terms.rule_source(rule)) for rule in self.rules}
        self._quick = terms.quick and each_element(terms.quick)
        self._accepted = acceptance_limit(
            terms.policy.acceptance.values(terms.topology, terms.source)
        )

    def on_gaps(
        self, *spellings: Sequence[str], accepted: Tolerance = EXACT, stage: str | None = None
    ) -> GapLimit:
        """A rule for one of the first `spellings` comes before a rule for one of the next."""
        use = Use(self.check, [name for names in spellings for name in names], stage)
        if self.terms.quick is not None:
            return GapLimit((self.terms.quick,), use)
        found = (r for names in spellings for r in self._on_gaps if r.takes(names, stage))
        if (rule := self._record(use, next(found, None))) is not None:
            return GapLimit(rule.tolerances(self.terms.rule_source(rule)), use)
        return GapLimit((accepted,), use, self.terms.noise)

    def on_schedule(self, names: Sequence[str], prefix: str) -> GapLimit:
        """For a value without noise: only a rule that spells out its `prefix` may loosen it."""
        use = Use(self.check, names)
        named = (r for r in self._on_gaps if r.match.startswith(prefix) and r.takes(names))
        rule = self._record(use, next(named, None))
        bounds = rule.tolerances(self.terms.rule_source(rule)) if rule else (_ONE_SCHEDULE,)
        return GapLimit(bounds, use)

    def on_tensor(
        self, names: Sequence[str], dtypes: Sequence[str], gated: TensorLimit | None = None
    ) -> Standard:
        settings, use, rule = self.terms.tensors, None, None
        if self.terms.policy.rules:
            use, rule = Use(self.check, names, whole=True), self.rule_for(names)
            if not self._quick and not gated:
                self._record(use, rule)
        declared = self._with_flags(gated) or self._quick or (rule and self._by_rule[rule])
        by_storage = settings.preset == "storage"
        preset = STORAGE_LIMIT if by_storage else settings.preset and _dtype_limit(*dtypes)
        limit = declared or preset or self._accepted
        allow_cast, equal_nan = (rule.allow_cast, rule.equal_nan) if rule else (None, None)
        return Standard(
            limit=limit,
            declared=bool(declared),
            allow_cast=(settings.allow_cast or by_storage) if allow_cast is None else allow_cast,
            equal_nan=settings.equal_nan if equal_nan is None else equal_nan,
            use=use,
        )

    def rule_for(self, names: Sequence[str]) -> Rule | None:
        return next((rule for rule in self.rules if rule.takes(names)), None)

    def bounds_every_tensor(self) -> bool:
        """Whether a tensor that no gate or rule names has more than exact equality to meet."""
        exact = self._accepted.elements is EXACT
        return bool(self._quick or self.terms.noise or self.terms.tensors.preset or not exact)

    def require_rules_used(
        self, names: Collection[str], noun: str, meant: Callable[[Rule], bool]
    ) -> None:
        """A rule that is `meant` for these names, and matches none, is a mistake."""
        for rule in filter(meant, self.rules):
            if not any(matches(name, rule.match) for name in names):
                from difflib import get_close_matches

                close = get_close_matches(rule.match, names, n=1)
                advice = f"Did you mean {close[0]!r}?" if close else "`parity inspect` lists them."
                raise UsageError(f"{self.terms.rule_source(rule)} matches no {noun}. {advice}")

    def _record(self, use: Use, rule: Rule | None) -> Rule | None:
        if self.terms.policy.rules:
            use.rule = rule
            self.terms.rule_use.uses.append(use)
        return rule

    def _with_flags(self, gated: TensorLimit | None) -> TensorLimit | None:
        """`--rtol` and `--atol` add to a gate, and never stand in for it."""
        if gated is None or not self._quick:
            return gated
        source = f"{gated.source} and {self._quick.source}"
        both = replace(gated, bounds=gated.guarded_bounds, elements=self._quick.elements)
        return replace(both, source=source) if gated.bounds else None
