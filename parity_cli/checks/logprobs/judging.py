"""The verdict on the log-probabilities of paired sequences."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from parity_cli.checks.logprobs import bounds
from parity_cli.checks.logprobs.causes import LogprobEvidence
from parity_cli.checks.logprobs.exhibits import plots, spell_token, summary
from parity_cli.checks.logprobs.pairing import Pair, Pairing, Streams
from parity_cli.checks.logprobs.tally import Tally, Token
from parity_cli.model.errors import EvidenceError
from parity_cli.model.finding import Finding, fail, unreadable
from parity_cli.model.report import MAX_LISTED_FINDINGS, CheckResult, NotChecked, conclude
from parity_cli.model.run_curves import Mask, Steps
from parity_cli.model.sides import SIDES
from parity_cli.model.wording import apart, count, some
from parity_cli.readers.logprobs.fields import Fields
from parity_cli.terms.limits import Limits
from parity_cli.terms.terms import Terms

Part = tuple[str, Streams, tuple[Fields, Fields]]  # a file's name, its sequences, and its keys
_BLOCK_TOKENS = 1 << 15
_LIMIT_IT = (
    "engines rarely agree exactly: bound the gap with --max-kl, or measure it with --control"
)


def compare_sequences(
    parts: Sequence[Part], terms: Terms, max_kl: float | None = None
) -> tuple[CheckResult, LogprobEvidence]:
    comparison = _Comparison(terms, max_kl)
    with np.errstate(all="ignore"):  # what is not finite is a finding
        for file, streams, _ in parts:
            try:
                for block in _blocks(comparison.pairing.pairs(streams, file)):
                    comparison.add(block)
            except EvidenceError as error:
                comparison.pairing.findings.append(unreadable(error))
        result = comparison.result([fields for _, _, fields in parts])
    return result, LogprobEvidence(comparison.tally)


def _blocks(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    block: list[Pair] = []
    tokens = 0
    for pair in pairs:
        block.append(pair)
        if (tokens := tokens + len(pair.baseline)) >= _BLOCK_TOKENS:
            yield block
            block, tokens = [], 0
    if block:
        yield block


class _Comparison:
    def __init__(self, terms: Terms, max_kl: float | None) -> None:
        self.pairing, self.tally = Pairing(), Tally()
        self.limit = Limits(terms, bounds.NAME).on_gaps([bounds.NAME])
        self.limit.use.scalar, self.has_rules = True, bool(terms.policy.rules)
        self.declared = bounds.declared_bounds(terms, max_kl)
        self.by_token = self.limit.declared or not (self.declared or self.limit.noise)
        self.findings: list[Finding] = []
        self.unlisted = 0

    def add(self, pairs: list[Pair]) -> None:
        ours = np.concatenate([pair.baseline for pair in pairs])
        theirs = np.concatenate([pair.candidate for pair in pairs])
        starts = np.cumsum([0, *(len(pair.baseline) for pair in pairs[:-1])])
        if (unusable := ~np.isfinite(theirs - ours)).any():
            flagged = self._flag(pairs, starts, unusable, "non_finite")
            if rest := [pair for row, pair in enumerate(pairs) if row not in flagged]:
                self.add(rest)
            return
        self.tally.add(pairs, ours, theirs, starts)
        gap, scale = np.abs(theirs - ours), np.abs(ours)
        if self.has_rules and gap.any():
            self.limit.use.passed(float(gap.max()), float(np.nanmax(gap / scale)))
        if self.by_token:
            outside = ~self.limit.allows(gap, scale)
            self._flag(pairs, starts, outside, "out_of_tolerance")

    def _flag(self, pairs: list[Pair], starts: Steps, bad: Mask, code: str) -> set[int]:
        """A finding for each sequence that has such a token. Returns their rows."""
        rows = np.flatnonzero(np.logical_or.reduceat(bad, starts)).tolist()
        room = max(MAX_LISTED_FINDINGS - sum(found.code == code for found in self.findings), 0)
        self.unlisted += len(rows[room:])
        for row in rows[:room]:
            pair = pairs[row]
            at = np.flatnonzero(bad[starts[row] : starts[row] + len(pair.baseline)])
            first = Token.of(pair, int(at[0]))
            details = {"first": spell_token(first)}
            if code == "non_finite":
                problem, advice = "not finite", "look for an overflow, or a token outside top-p"
            else:
                problem, advice = "outside tolerance", _LIMIT_IT
                details["limit"] = str(self.limit)
            if code == "non_finite" or not self.limit.declared:
                details["next"] = advice
            tokens = count(len(pair.baseline), "token")
            message = f"sequence {pair.name}: {len(at):,} of {tokens} {problem}"
            self.findings.append(_finding(code, message, first, details))
        return set(rows)

    def result(self, keys: Sequence[tuple[Fields, Fields]]) -> CheckResult:
        tally, data, notes = self.tally, {"tokens": 0}, list(self.pairing.notes)
        limits = [f"each token: {self.limit}"] if self.by_token else []
        if tally.tokens:
            data = tally.figures()
            notes[:0] = summary(tally, data)
            limits += self._hold_figures(data)
        for role, fields in zip(SIDES, keys[0], strict=True):
            notes += (
                [f"{role}: read from {fields.key!r}"]
                if fields.key not in (None, "logprobs")
                else []
            )
        used = {fields.key for both in keys for fields in both}
        unread = {key: None for both in keys for f in both for key in f.unread if key not in used}
        result = conclude(
            bounds.NAME,
            [*self.findings, *self.pairing.findings],
            compared=tally.tokens,
            unlisted=self.unlisted + self.pairing.unlisted,
            unit="tokens",
            limits=limits,
            notes=notes,
            not_checked=[NotChecked(some(list(unread)), "other keys")] if unread else [],
            data=data,
        )
        return (
            replace(result, curves=list(plots(tally, result.verdict))) if tally.max_abs else result
        )

    def _hold_figures(self, figures: dict[str, Any]) -> Iterator[str]:
        """Yields each limit that applied."""
        tally, noise = self.tally, self.limit.noise
        held = list(bounds.held_to(self.declared, figures))
        if noise is not None:
            ruling = noise.tensor(bounds.gap_of(tally))
            if ruling is None and not held:
                held.append(bounds.Bound("max_abs", tally.max_abs, 0.0, "no control measured it"))
            elif ruling is not None and (ruling.over_limit or 0) > 1:
                self._fail_all(f"the spread is too wide: {ruling.measured}", ruling.limit)
            held += bounds.beside_the_spread(tally, noise)
        for bound in held:
            limit = f"{bound.figure} <= {bound.allowed:.3g} ({bound.source})"
            if not bound.value <= bound.allowed:
                value, allowed = apart(bound.value, bound.allowed, 3)
                figure = (
                    bound.figure if bound.figure == "max_abs" else bound.figure.removeprefix("max_")
                )
                self._fail_all(f"{figure} is {value}, allowed {allowed}", limit)
            yield limit

    def _fail_all(self, problem: str, limit: str) -> None:
        worst = self.tally.names[int(np.argmax(self.tally.sequence_abs))]
        message = f"{problem}; sequence {worst} adds most to the gap"
        details = {"worst": spell_token(self.tally.worst[0]), "limit": limit}
        self.findings.append(
            fail(
                "out_of_tolerance",
                message,
                name=worst,
                probe="sequence",
                details=details,
                data={"sequence": worst},
            )
        )


def _finding(code: str, message: str, token: Token, details: dict[str, str]) -> Finding:
    data = {key: getattr(token, key) for key in ("sequence", "position", "baseline", "candidate")}
    return fail(code, message, name=token.sequence, probe="sequence", details=details, data=data)
