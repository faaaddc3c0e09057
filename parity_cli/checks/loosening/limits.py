"""The keys that together choose a name's limit: rules, the preset and the acceptance table.

They are judged by their effect, since the first rule that matches hides all that follows it.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple, get_args

import msgspec

from parity_cli.checks.loosening.names import Match, View, views
from parity_cli.model.run_curves import LR
from parity_cli.terms.acceptance import Topology
from parity_cli.terms.policy import Policy
from parity_cli.terms.rules import FULL_TENSOR_CHECKS, Rule
from parity_cli.terms.strictness import (
    glob_covers,
    globs_overlap,
    is_exact,
    limit_is_looser,
    tolerance_is_looser,
)
from parity_cli.terms.tensors import METRIC_DIRECTIONS, TensorLimit, rule_limit
from parity_cli.terms.tolerance import EXACT, Tolerance

_LIMIT_KEY = re.compile(
    r"""rules | tensors\.preset | curves\.final_window
    | acceptance (\.parameters)? (\.(same|cross)_topology)? (\.summary)?
      (\.((loss_|norm_|l2_norm_)?(max_abs|max_rel|combination) | l2_norm_relative
          | relative_l2 | atol | rtol))?""",
    re.VERBOSE,
)
_CASTS = ("allow_cast", "equal_nan")
_EVERYWHERE = ("atol", "rtol", "max_abs", "rel_l2")
_JUDGED_RULE_KEYS = {"match", "check", "mask", "axis", "top_k", "pcc_guard"}
_JUDGED_RULE_KEYS |= {*_CASTS, *_EVERYWHERE, *METRIC_DIRECTIONS}
# Where rules apply, and the parts of the acceptance table that stand in for them there. In case
# evidence, a learning rate is exact unless a rule names it.
_SCOPES: dict[str, tuple[str, ...]] = {
    "curves": ("loss", "norm"),
    "probes": ("parameters", "summaries"),
    "checkpoints": ("parameters",),
    "tensors": ("parameters",),
    "ops": (),
    LR: (),
}


class Loosening(NamedTuple):
    name: str
    change: str


def is_about_limits(key: str) -> bool:
    return _LIMIT_KEY.fullmatch(key) is not None


def loosened_limits(old: Policy, new: Policy) -> Iterator[Loosening]:
    yield from _loosened_acceptance(old, new)
    yield from _loosened_trends(old, new)
    before, after = old.tensors.preset, new.tensors.preset
    if before != after and not _is_exact_without_rule(new, "tensors"):
        instead = after or "unset, so that the acceptance table decides"
        yield Loosening("tensors.preset", f"was {before or 'unset'}, and is now {instead}")
    for scope in _SCOPES:
        yield from _loosened_rules(old, new, scope)


def _accepted(policy: Policy) -> dict[tuple[str, Topology], Tolerance]:
    table, tolerances = policy.acceptance, {}
    for tier in get_args(Topology):
        tolerances["loss", tier] = table.scalar("loss", tier, "")
        tolerances["norm", tier] = table.scalar("norm", tier, "")
        tolerances["parameters", tier] = table.values(tier, "")
        tolerances["summaries", tier] = table.summary(tier, "")
    return tolerances


def _loosened_acceptance(old: Policy, new: Policy) -> Iterator[Loosening]:
    olds = _accepted(old)
    for (part, tier), after in _accepted(new).items():
        if tolerance_is_looser(after, before := olds[part, tier]):
            bounds = [str(tolerance).rpartition(" (")[0] for tolerance in (before, after)]
            change = f"the limit on {part} was {bounds[0]}, and is now {bounds[1]}"
            yield Loosening(f"acceptance, {tier}_topology", change)


def _loosened_trends(old: Policy, new: Policy) -> Iterator[Loosening]:
    before, after = old.curves, new.curves
    had_final = (before.final_max_abs, before.final_max_rel) != (None, None)
    if had_final and before.final_window != after.final_window:
        sizes = [curves.final_window or "the last tenth" for curves in (before, after)]
        yield Loosening("curves.final_window", f"was {sizes[0]}, and is now {sizes[1]}")
    if _bounds_means(new) and not _bounds_means(old) and not _bounds_every_step(new):
        change = "a bound on means replaces exact equality where single steps have no limit"
        yield Loosening("curves", change)


def _bounds_means(policy: Policy) -> bool:
    curves = policy.curves
    bounds = curves.bias_max_abs, curves.bias_max_rel, curves.final_max_abs, curves.final_max_rel
    return any(bound is not None for bound in bounds)


def _bounds_every_step(policy: Policy) -> bool:
    globs = [rule.match for rule in _rules_in(policy, "curves")]
    scalars = [found for (part, _), found in _accepted(policy).items() if part in _SCOPES["curves"]]
    return "*" in globs or (EXACT not in scalars and not policy.curves.metrics)


def _is_exact_without_rule(policy: Policy, scope: str) -> bool:
    if policy.tensors.preset and scope in FULL_TENSOR_CHECKS:
        return False
    if _bounds_means(policy) and scope == "curves":
        return False
    accepted = _accepted(policy).items()
    return all(tolerance.exact for (part, _), tolerance in accepted if part in _SCOPES[scope])


def _rules_in(policy: Policy, scope: str) -> list[Rule]:
    if scope == LR:
        return [rule for rule in _rules_in(policy, "curves") if rule.match.startswith(LR)]
    return [rule for rule in policy.rules if rule.applies(scope, rule.match)]


def _loosened_rules(old: Policy, new: Policy, scope: str) -> Iterator[Loosening]:
    # A renamed tensor answers to two names, so any two globs may meet in it.
    renamed = scope in FULL_TENSOR_CHECKS and bool(old.renames or new.renames)
    paired = zip(*(views(_rules_in(policy, scope), scope) for policy in (old, new)), strict=True)
    rivals = (pair for olds, news in paired for pair in _rivals(olds, news, renamed=renamed))
    for before, after in dict.fromkeys(rivals):
        named = after or before
        if named is not None and _rule_is_looser((new, after), (old, before), scope):
            change = f"names that had {_described(before)} now have {_described(after)}"
            yield Loosening(f"rule {named.match!r}", change)


def _rivals(old: View, new: View, *, renamed: bool) -> Iterator[tuple[Rule | None, Rule | None]]:
    """Each old and new rule that may be the first to match one name. None is no rule."""
    rest = Match("*", None)
    for (i, before), (j, after) in product(enumerate([*old, rest]), enumerate([*new, rest])):
        globs = before.glob, after.glob
        if renamed or globs_overlap(*globs):
            hiding = product([*old[:i], *new[:j]], globs)
            if not any(glob_covers(earlier.glob, glob) for earlier, glob in hiding):
                yield before.rule, after.rule


def _rule_is_looser(
    new: tuple[Policy, Rule | None], old: tuple[Policy, Rule | None], scope: str
) -> bool:
    if _unjudged_keys(new[1]) != _unjudged_keys(old[1]):
        return True
    if scope in FULL_TENSOR_CHECKS and any(_allows(*new, k) > _allows(*old, k) for k in _CASTS):
        return True
    after, before = _limit(new[1], scope), _limit(old[1], scope)
    if after is None:
        return before is not None and not _is_exact_without_rule(new[0], scope)
    return not is_exact(after) if before is None else limit_is_looser(after, before)


def _unjudged_keys(rule: Rule | None) -> dict[str, object]:
    declared = msgspec.to_builtins(rule) or {}
    return {key: value for key, value in declared.items() if key not in _JUDGED_RULE_KEYS}


def _allows(policy: Policy, rule: Rule | None, key: str) -> bool:
    own = getattr(rule, key, None)
    return bool(getattr(policy.tensors, key) if own is None else own)


def _limit(rule: Rule | None, scope: str) -> TensorLimit | None:
    """None where the preset or the acceptance table decides."""
    limit = rule_limit(rule, "") if rule else None
    if limit is None or scope in FULL_TENSOR_CHECKS:
        return limit
    bounds = tuple(bound for bound in limit.bounds if bound.metric in _EVERYWHERE)
    return replace(limit, bounds=bounds)


def _described(rule: Rule | None) -> str:
    if rule is None:
        return "no rule"
    keys = msgspec.to_builtins(rule)
    bounds = ", ".join(f"{key}={value}" for key, value in keys.items() if key != "match")
    return f"the rule {rule.match!r} ({bounds or 'exact'})"
