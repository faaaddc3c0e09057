"""Which rules decided nothing, and whether that let a gap pass which they would have failed."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from parity_cli.model.finding import Finding, blocked
from parity_cli.terms.policy import Policy
from parity_cli.terms.rules import Rule
from parity_cli.terms.strictness import glob_covers, globs_overlap
from parity_cli.terms.tensors import METRIC_DIRECTIONS

_NEAR_MISS = 0.8
_ON_GAPS = ("max_abs", "rel_l2")


class Use(Struct, gc=False):
    """One compared name, the rule that took it, and the largest gaps that passed."""

    check: str
    names: Sequence[str]  # its spellings
    stage: str | None = None
    whole: bool = False  # the whole tensors were at hand, so every bound could be evaluated
    scalar: bool = False
    rule: Rule | None = None
    absolute: float = 0.0
    relative: float = 0.0

    def passed(self, absolute: float, relative: float) -> None:
        self.absolute, self.relative = max(self.absolute, absolute), max(self.relative, relative)

    def could_break(self, rule: Rule) -> bool:
        if not self.absolute:
            return False
        if further := _further_bounds(rule):
            floors = [getattr(rule, key) for key in further if key in ("pcc", "cosine")]
            if len(floors) < len(further) or self.relative > math.sqrt(1 - max(floors) ** 2):
                return True
        return not rule.needs_full_tensors and not all(
            tolerance.allows_errors(self.absolute, self.relative)
            if tolerance.combination == "all"
            else self.absolute <= (tolerance.atol or 0) or self.relative <= (tolerance.rtol or 0)
            for tolerance in rule.tolerances("")
        )


def _further_bounds(rule: Rule) -> list[str]:
    """Those that only whole tensors can be held to."""
    return [k for k in METRIC_DIRECTIONS if k not in _ON_GAPS and getattr(rule, k) is not None]


class RuleUse(Struct):
    uses: list[Use] = []
    other_names: set[str] = set()  # present, but held against no limit


class RuleAudit(Struct, frozen=True):
    policy: Policy
    source: str
    record: RuleUse
    ignored: Sequence[str]
    # Check -> what globs for its evidence look like. Any other glob is taken to be for tensors.
    spellings: Mapping[str, str]

    def remarks(self) -> Iterator[Finding | str]:
        """A finding for each rule that would have been stricter, and a note for a harmless one."""
        uses = self.record.uses
        applied = {use.rule for use in uses}
        for rule in self.policy.rules if uses else ():
            named = f"{self.source}, rule {rule.match!r}"
            own = [use for use in uses if rule.check in (None, use.check)]
            matched = [use for use in own if rule.takes(use.names, use.stage)]
            if _further_bounds(rule):
                yield from self._unevaluated(rule, named, matched)
            if rule in applied:
                continue
            if matched:
                suspects = [use for use in matched if _is_hidden(rule, use)]
                problem, advice = "is hidden by an earlier rule", "move it above that rule"
            elif suspects := [use for use in uses if _is_for_other_files(rule, use)]:
                problem = f"is for the {rule.check} check, but its names are in {suspects[0].check}"
                advice = "change its `check`, or leave that key out"
            else:
                suspects = [] if self._has_excuse(rule) else self._meant_for(rule, own)
                problem = "matches nothing that was compared"
                advice = "mend its `match`, or if it is for other evidence, say which with `check`"
            if broken := next((use for use in suspects if use.could_break(rule)), None):
                name = broken.names[0]
                message = f"{named} {problem}, and {name} passed with a gap that it may not allow"
                yield blocked("unused_rule", message, advice, name=name)
            elif suspects:
                yield f"{named} {problem}"

    def _unevaluated(self, rule: Rule, named: str, matched: list[Use]) -> Iterator[Finding]:
        order = self.policy.rules.index
        for use in matched:
            comes_first = use.rule is None or order(rule) <= order(use.rule)
            by_the_way = use.scalar and not rule.match.strip("*")
            if use.absolute and comes_first and not use.whole and not by_the_way:
                bounds, name = " and ".join(_further_bounds(rule)), use.names[0]
                message = (
                    f"{named} bounds {bounds}, which {use.check} cannot show, and {name} differs"
                )
                advice = 'give the rule check = "tensors" or "checkpoints", or bound rel_l2 instead'
                yield blocked("bound_not_evaluated", message, advice, name=name)
                return

    def _has_excuse(self, rule: Rule) -> bool:
        ignored = any(globs_overlap(glob, rule.match) for glob in self.ignored)
        return ignored or rule.takes(self.record.other_names)

    def _meant_for(self, rule: Rule, uses: list[Use]) -> list[Use]:
        from difflib import get_close_matches

        owners = [check for check, usual in self.spellings.items() if re.search(usual, rule.match)]
        if rule.check or not owners:
            meant = [use for use in uses if rule.check or not use.scalar]
        else:
            meant = [use for use in uses if use.check in owners]
        if meant:
            return meant
        by_name = {name.lower(): use for use in uses for name in use.names}
        close = get_close_matches(rule.match.strip("*").lower(), by_name, cutoff=_NEAR_MISS)
        return [by_name[name] for name in close]


def _is_hidden(rule: Rule, use: Use) -> bool:
    """A general rule that follows a special one is meant to give way to it."""
    if use.rule is None or (rule.needs_full_tensors and not use.whole):
        return False
    special = use.rule.check is not None and rule.check is None
    narrower = use.rule.match != rule.match and glob_covers(rule.match, use.rule.match)
    return not narrower and not (special and glob_covers(rule.match, use.rule.match))


def _is_for_other_files(rule: Rule, use: Use) -> bool:
    """Whether a file counts as weights or as tensors depends on the command."""
    unclaimed = use.whole and (use.rule is None or use.rule.check is None)
    return unclaimed and rule.on_whole_tensors and rule.match != "*" and rule.takes(use.names)
