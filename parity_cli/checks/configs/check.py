"""Cases must agree on their invariants. Other configs must agree on every key that matters."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct

from parity_cli.checks.configs.harmless import IMPLEMENTATION, Excuses, Settled, may_have_moved
from parity_cli.checks.configs.layout import (
    batch_sizes_in_doubt,
    counts_ranks,
    holds_layout,
    is_layout,
    same_global_batch,
    splits_the_batch,
    states_global_batch,
)
from parity_cli.checks.configs.resaved import is_default, is_hub_file, only_rewritten, spelled_alike
from parity_cli.checks.configs.values import ABSENT, differing
from parity_cli.model.configs import CASE_INVARIANTS, NOT_AN_INVARIANT, RECORDED_LAYOUT, Config
from parity_cli.model.exhibits import ConfigDifference
from parity_cli.model.finding import Finding, blocked, fail
from parity_cli.model.report import CheckResult, NotChecked, conclude
from parity_cli.model.urls import without_credentials
from parity_cli.model.verdict import Verdict
from parity_cli.model.wording import clipped, some
from parity_cli.readers.configs import CONFIG_NAMES
from parity_cli.readers.configs.gin import UNREAD_INCLUDES
from parity_cli.readers.configs.hub import COMPANION_NAMES
from parity_cli.terms.config_keys import belongs, is_secret
from parity_cli.terms.rules import matches
from parity_cli.terms.terms import Terms

MAX_LISTED_DIFFERENCES = 1000
_MAX_SHOWN_LETTERS = 200
_NOTHING = Settled()
_OTHER_RELEASE = "only one side's release of transformers writes it"


class _Tally(Struct):
    findings: list[Finding]
    compared: int = 0
    differences: list[ConfigDifference] = []
    notes: list[str] = []
    not_checked: list[NotChecked] = []


def compare_configs(
    pairs: dict[str, tuple[Config, Config]],
    terms: Terms,
    problems: Sequence[Finding] = (),
    settled: Settled = _NOTHING,
    not_checked: Sequence[NotChecked] = (),
) -> CheckResult:
    """`pairs` is keyed by file name, which prefixes the keys where there are several files."""
    tally = _Tally(list(problems), not_checked=list(not_checked))
    several = sum(name not in COMPANION_NAMES for name in pairs) > 1
    for name, (baseline, candidate) in pairs.items():
        named = (
            several
            or (name not in CONFIG_NAMES and "/" in name)
            or (len(pairs) > 1 and name in COMPANION_NAMES)
        )
        _Comparison(baseline, candidate, terms, f"{name}: " if named else "", settled).run(tally)
    configs = [config for pair in pairs.values() for config in pair]
    tally.findings += _unmatched_invariants(configs, terms) if configs else ()
    tally.differences.sort(key=lambda item: item.verdict is None)
    of_cases = any(config.is_case for config in configs)
    return conclude(
        "configs",
        tally.findings,
        compared=tally.compared,
        unit="invariants" if of_cases else "keys",
        limits=["equal values"] if tally.compared else [],
        notes=tally.notes,
        not_checked=tally.not_checked,
        differences=tally.differences[:MAX_LISTED_DIFFERENCES],
    )


class _Comparison:
    def __init__(
        self, baseline: Config, candidate: Config, terms: Terms, prefix: str, settled: Settled
    ) -> None:
        self.is_companion = baseline.label.endswith(COMPANION_NAMES)
        self.of_hub = is_hub_file(baseline) and is_hub_file(candidate)
        if self.of_hub or self.is_companion:
            baseline, candidate = spelled_alike(baseline, candidate)
        self.baseline, self.candidate, self.terms, self.prefix = baseline, candidate, terms, prefix
        self.of_cases = baseline.is_case or candidate.is_case
        self.same_batch = same_global_batch(baseline, candidate)
        self.settled = settled
        self.excuses = Excuses(baseline, candidate, settled=settled, resume=terms.resume)
        # More or fewer ranks then change the mathematics, and no other key would say so.
        self.ranks_change_the_batch = self.same_batch is False and not (
            settled.data or states_global_batch(baseline, candidate)
        )
        self.ignores = (*terms.ignored_globs, *terms.policy.configs.ignore)
        self.keys = baseline.values | candidate.values
        declared = [key for key in self.keys if _covered(key, terms.policy.configs.invariants)]
        invariants = [*(CASE_INVARIANTS if self.of_cases else ()), *declared]
        # A glob that was meant for tensors must not waive an invariant.
        self.invariants = dict.fromkeys(key for key in invariants if key not in self.ignores)

    def run(self, tally: _Tally) -> None:
        changed = differing(self.baseline, self.candidate)
        for key in self.invariants:
            self._judge_invariant(key, key in changed, tally)
        excused: dict[str, list[str]] = {}
        for key in self.keys:
            if key in self.invariants:
                continue
            ours, theirs = self._values(key)
            reason = self._excuse(key, ours, theirs)
            tally.compared += reason is None
            if key in changed and reason is None and self._is_in_doubt(key):
                self._doubt_folder(key, tally)
            elif key in changed and reason is None:
                self._fail(key, "differs", tally)
            elif key in changed and reason:
                tally.differences.append(self._difference(key, None, reason))
                excused.setdefault(reason, []).append(key)
        if keys := excused.get(IMPLEMENTATION):
            tally.notes.append(
                f"{self.prefix}the implementation differs in {some(keys)}; the numbers decide"
            )
        if keys := excused.get(_OTHER_RELEASE):
            tally.not_checked.append(NotChecked(self.prefix + some(keys), _OTHER_RELEASE))
        self._add_caveats(changed, tally)

    def _values(self, key: str) -> tuple[Any, Any]:
        return self.baseline.values.get(key, ABSENT), self.candidate.values.get(key, ABSENT)

    def _judge_invariant(self, key: str, changed: bool, tally: _Tally) -> None:
        lacking = [side for side in (self.baseline, self.candidate) if key not in side.values]
        if not lacking:
            tally.compared += 1
            if changed:
                self._fail(key, "invariant", tally)
            return
        files = " and ".join(side.label for side in lacking)
        message = f"the invariant {key} is absent from {files}"
        next_step = "write the whole resolved config, defaults included"
        tally.findings.append(
            blocked("missing", message, next_step, name=key, file=lacking[0].label)
        )
        tally.differences.append(self._difference(key, Verdict.BLOCKED, "invariant"))

    def _excuse(self, key: str, ours: Any, theirs: Any) -> str | None:
        """Why this key has no part in the verdict."""
        if _covered(key, self.ignores):
            return "ignored"
        if self.of_cases:
            return NOT_AN_INVARIANT
        if key.startswith(f"{RECORDED_LAYOUT}.") and ours == theirs:
            return "layout"
        if self.terms.policy.configs.default_ignores and (
            group := (ours != theirs and self._resaved(key, ours, theirs))
            or self.excuses.of(key, ours, theirs)
        ):
            return group
        if ours == theirs:
            return None
        if self.terms.topology == "cross" and self._is_layout(key, bool(self.same_batch)):
            return None if self._changes_the_batch(key) else "layout"
        sides = ((self.baseline, ours, theirs), (self.candidate, theirs, ours))
        if any(
            side.format == "TOML" and own is ABSENT and other is None for side, own, other in sides
        ):
            return "TOML has no null"
        return None

    def _resaved(self, key: str, ours: Any, theirs: Any) -> str | None:
        if self.is_companion and only_rewritten(key, ours, theirs):
            return "rewritten on saving"
        if ours is not ABSENT and theirs is not ABSENT:
            return None
        value, lacking = (theirs, self.baseline) if ours is ABSENT else (ours, self.candidate)
        if self.of_hub:
            return "default" if is_default(key, value, lacking) else None
        # A tokenizer's defaults lie in the code of its class.
        unknown = self.is_companion and not self.settled.same_release
        return _OTHER_RELEASE if unknown else None

    def _is_layout(self, key: str, same_batch: bool) -> bool:
        sides = self.baseline, self.candidate
        return is_layout(key, same_batch=same_batch) and holds_layout(key, *sides)

    def _changes_the_batch(self, key: str) -> bool:
        return self.ranks_change_the_batch and counts_ranks(key)

    def _fail(self, key: str, reason: str, tally: _Tally) -> None:
        difference = self._difference(key, Verdict.FAIL, reason)
        ours, theirs = (_shown(key, value) for value in self._values(key))
        tally.differences.append(difference)
        tally.findings.append(
            fail(
                "config_differs",
                f"{difference.path} is {ours} in the baseline and {theirs} in the candidate",
                name=key,
                file=self.candidate.label,
                details={"next": self._next_step(key)},
                data={"baseline": difference.baseline, "candidate": difference.candidate},
            )
        )

    def _is_in_doubt(self, key: str) -> bool:
        return self.terms.policy.configs.default_ignores and self.excuses.may_be_written(key)

    def _doubt_folder(self, key: str, tally: _Tally) -> None:
        ours, theirs = (_shown(key, value) for value in self._values(key))
        tally.differences.append(self._difference(key, Verdict.BLOCKED, "differs"))
        tally.findings.append(
            blocked(
                "ambiguous",
                f"{self.prefix}{key} is {ours} in the baseline and {theirs} in the candidate: "
                "it may be where the run saves, or the weights that it starts from",
                f"compare the curves too; or if it is only written, add --ignore {key}",
                name=key,
                file=self.candidate.label,
            )
        )

    def _next_step(self, key: str) -> str:
        words = {str(value).lower() for value in self._values(key)}
        if words & {"yes", "no", "on", "off"} and words & {"true", "false"}:
            return "yes, no, on and off are words in YAML 1.2; write true or false"
        if key in self.invariants:
            return "set it to the same value in both runs"
        if self._changes_the_batch(key):
            return "the global batch changes with it; make up for it with accumulation"
        if belongs(key, "starting weights"):
            return "start from the same weights, compare the weights too, or add --resume"
        if belongs(key, "checkpoint folder"):
            return f"it may be the model to start from; if it is only written, add --ignore {key}"
        if may_have_moved(key, *self._values(key)):
            return f"only the end of the path agrees; if it is the same content, add --ignore {key}"
        if splits_the_batch(key) and not self.same_batch:
            return "the global batch is not shown to be the same; if it is, add --ignore " + key
        if self._is_layout(key, True):
            return "this is the layout; if it is meant to differ, add --topology cross"
        return f"make it the same, or if it cannot change the mathematics, add --ignore {key}"

    def _difference(self, key: str, verdict: Verdict | None, reason: str) -> ConfigDifference:
        ours, theirs = self._values(key)
        absent: Literal["baseline", "candidate", "both"] | None = None
        if ours is ABSENT:
            absent = "both" if theirs is ABSENT else "baseline"
        elif theirs is ABSENT:
            absent = "candidate"
        return ConfigDifference(
            path=self.prefix + key,
            baseline=_reported(key, ours),
            candidate=_reported(key, theirs),
            absent_from=absent,
            verdict=verdict,
            reason=reason,
        )

    def _add_caveats(self, changed: Iterable[str], tally: _Tally) -> None:
        for side in (self.baseline, self.candidate):
            tally.notes += [f"{side.label} {note}" for note in side.notes]
        if self.same_batch is False and not (self.of_cases or self.settled.data):
            tally.notes.append(f"{self.prefix}the global batch seems to differ; check the inputs")
        ranks = [key for key in changed if counts_ranks(key)]
        if ranks and self.same_batch is None and not (self.of_cases or self.settled.data):
            reason = f"the configs do not tell whether it changes with {some(ranks, 3)}"
            tally.not_checked.append(NotChecked(f"{self.prefix}the global batch", reason))
            tally.findings += () if self.settled.agreed else self._batch_doubts(ranks)
        for side in (self.baseline, self.candidate):
            if side.format == "gin" and (files := side.values.get(UNREAD_INCLUDES)):
                tally.not_checked.append(
                    NotChecked(str(files), f"included by {side.label}, and not found")
                )
        if unexpanded := [key for key, value in self.keys.items() if "${" in str(value)]:
            reason = "compared as text, since interpolations are not expanded"
            tally.not_checked.append(NotChecked(self.prefix + some(unexpanded), reason))

    def _batch_doubts(self, ranks: list[str]) -> Iterator[Finding]:
        if all(_covered(key, self.ignores) for key in ranks):
            return
        for key in batch_sizes_in_doubt(self.baseline, self.candidate)[:1]:
            if not _covered(key, self.ignores):
                yield blocked(
                    "ambiguous",
                    f"{some(ranks, 3)} changes while {self.prefix}{key} stays the same: if that is "
                    "the size on each rank, the global batch changes",
                    f"compare the curves too; or if it is the global batch, add --ignore {key}",
                    name=key,
                    file=self.candidate.label,
                )


def _covered(key: str, globs: Sequence[str]) -> bool:
    """A glob that names a table covers the keys in it."""
    return any(matches(key, glob) or key.startswith((f"{glob}.", f"{glob}[")) for glob in globs)


def _unmatched_invariants(configs: list[Config], terms: Terms) -> Iterator[Finding]:
    for glob in terms.policy.configs.invariants:
        if not any(_covered(key, [glob]) for config in configs for key in config.values):
            message = f"the invariant {glob} of {terms.source} is absent from both configs"
            yield blocked("missing", message, "check its spelling", name=glob)


def _reported(key: str, value: Any) -> Any:
    if value is ABSENT:
        return None
    return "(hidden)" if value is not None and is_secret(key) else _public(value)


def _public(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_public, value))
    return without_credentials(value) if isinstance(value, str) else value


def _shown(key: str, value: Any) -> str:
    text = "absent" if value is ABSENT else json.dumps(_reported(key, value), ensure_ascii=False)
    return clipped(text, _MAX_SHOWN_LETTERS)
