"""Judging the tensors of two paired calls by their digests and summaries."""

import math
import struct
from collections import Counter
from dataclasses import dataclass
from enum import IntEnum

from parity_cli.model.ops import SKETCH_LENGTH, Entry, OpTensor, Summary
from parity_cli.model.wording import apart
from parity_cli.terms.limits import GapLimit, Limits
from parity_cli.terms.noise import TensorGap
from parity_cli.terms.terms import Terms
from parity_cli.terms.tolerance import EXACT, AllOf, Tolerance

_ROUNDING = 1e-5  # relative, in L2
_unpack_sketch = struct.Struct(f"<{SKETCH_LENGTH}d").unpack


class Agreement(IntEnum):
    """Of several tensors, the greatest speaks for the call."""

    UNDEFINED = 0  # nothing to compare
    SAME = 1
    CLOSE = 2
    UNPROVEN = 3  # the evidence shows neither a difference nor agreement


@dataclass(frozen=True)
class Mismatch:
    baseline: OpTensor
    candidate: OpTensor
    problem: str
    limit: str = ""  # empty where no bound could make it pass


Judgement = Agreement | Mismatch
Bounds = Tolerance | AllOf


def estimate_gap(baseline: Summary, candidate: Summary, elements: int) -> float:
    """The L2 distance of two tensors: the sketches' estimate, raised to what the rest proves."""
    root = math.sqrt(max(elements, 1))
    return max(
        math.dist(_unpack_sketch(baseline.sketch), _unpack_sketch(candidate.sketch)),
        abs(candidate.l2 - baseline.l2),
        abs(candidate.min - baseline.min),
        abs(candidate.max - baseline.max),
        abs(candidate.sum - baseline.sum) / root,
    )


def _is_inexact(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


def _elements(tensor: OpTensor) -> int:
    return int(min(math.prod(tensor.shape), 2**63))


def _non_finite(tensor: OpTensor) -> str:
    found = tensor.non_finite
    return f"{found.nan:,} NaN and {found.inf:,} Inf" if found else "no NaN or Inf"


class ValueJudge:
    """Applies the limits, and keeps what the report says about them."""

    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._policy = terms.policy.ops
        self._occurrences: Counter[tuple[int, str, int, str]] = Counter()
        self._limits = Limits(terms, "ops")
        self._by_name: dict[str, GapLimit] = {}
        self.uses_noise = terms.noise is not None
        self.limits: dict[str, None] = {}
        # The bounds that would admit every difference that was seen.
        self.passing_rtol = self.passing_atol = 0.0
        self.bounds_would_pass = True
        self._widest_noise = _ROUNDING  # the largest relative gap that noise has explained

    def call(self, baseline: Entry, candidate: Entry, rank: int) -> tuple[Judgement, Judgement]:
        """How the inputs stand, and how the outputs do."""
        tolerance = self._tolerance(baseline)
        noise_key = self._noise_key(baseline, rank) if tolerance is None else None
        judged = [
            self._worst(ours, theirs, tolerance, noise_key and noise_key.at(role))
            for role, ours, theirs in (
                ("in", baseline.inputs, candidate.inputs),
                ("out", baseline.outputs, candidate.outputs),
            )
        ]
        if Agreement.CLOSE in judged:
            so_far = (
                (math.inf, self._widest_noise)
                if noise_key
                else (self.passing_atol, self.passing_rtol)
            )
            self._by_name[baseline.full_name].use.passed(*so_far)
        return judged[0], judged[1]

    def agrees(self, entry: Entry, baseline: OpTensor, candidate: OpTensor) -> bool:
        """Whether two results of unpaired calls could stand for one another."""
        tolerance: Bounds | None = self._tolerance(entry)
        if tolerance is None:
            tolerance = Tolerance(rtol=self._widest_noise, source="the noise of paired operators")
        if baseline.digest == candidate.digest and baseline.dtype == candidate.dtype:
            return True
        if tolerance.exact or self._unbounded_problem(baseline, candidate):
            return False
        ours, theirs = baseline.summary, candidate.summary
        if ours is None or theirs is None or not _is_inexact(baseline.dtype):
            return False
        return bool(tolerance.allows(estimate_gap(ours, theirs, _elements(baseline)), ours.l2))

    def conflict(self, entry: Entry, baseline: OpTensor, candidate: OpTensor) -> Mismatch:
        """How two results differ that do not agree."""
        if not (baseline.digest and candidate.digest):
            side = "baseline" if baseline.digest else "candidate"
            return Mismatch(baseline, candidate, f"only the {side} has one")
        judged = self._tensor(baseline, candidate, self._tolerance(entry), None)
        if isinstance(judged, Mismatch):
            return judged
        return Mismatch(baseline, candidate, "the values differ")

    def has_limit_for(self, unpaired: Entry) -> bool:
        """Noise is measured on paired calls only."""
        return self._tolerance(unpaired) is not None

    def require_rules_used(self) -> None:
        noun = "paired operator, whose names are MODULE/OPERATOR"
        self._limits.require_rules_used(self._by_name, noun, lambda rule: bool(rule.check))

    def _tolerance(self, entry: Entry) -> GapLimit | None:
        """None where measured noise decides."""
        name = entry.full_name
        if (limit := self._by_name.get(name)) is None:
            limit = self._by_name[name] = self._limits.on_gaps([name])
            if limit.noise is None:
                self.limits[_limit_text(limit)] = None
        return limit if limit.noise is None else None

    def _noise_key(self, entry: Entry, rank: int) -> "_NoiseKey":
        place = rank, entry.phase, entry.step, entry.full_name
        self._occurrences[place] += 1
        name = f"{entry.full_name}#{self._occurrences[place]}"
        return _NoiseKey(f"rank{rank}/{entry.phase}", name, entry)

    def _worst(
        self,
        baseline: tuple[OpTensor, ...],
        candidate: tuple[OpTensor, ...],
        tolerance: Bounds | None,
        noise_key: "_NoiseKey | None",
    ) -> Judgement:
        worst = Agreement.UNDEFINED
        first_mismatch = None
        for ours, theirs in zip(baseline, candidate, strict=False):
            judgement = self._tensor(ours, theirs, tolerance, noise_key)
            if isinstance(judgement, Mismatch):
                first_mismatch = first_mismatch or judgement
                self.bounds_would_pass &= bool(judgement.limit)
            elif judgement > worst:
                worst = judgement
        return first_mismatch or worst

    def _tensor(
        self,
        baseline: OpTensor,
        candidate: OpTensor,
        tolerance: Bounds | None,
        noise_key: "_NoiseKey | None",
    ) -> Judgement:
        if problem := self._unbounded_problem(baseline, candidate):
            return Mismatch(baseline, candidate, problem)
        if baseline.digest is None or candidate.digest is None:
            return self._without_digests(baseline, candidate, tolerance)
        same = baseline.digest == candidate.digest and baseline.dtype == candidate.dtype
        if same and noise_key is None:
            return Agreement.SAME
        ours, theirs = baseline.summary, candidate.summary
        if ours is None or theirs is None:
            return Agreement.SAME if same else Mismatch(baseline, candidate, "the digests differ")
        gap = 0.0 if same else estimate_gap(ours, theirs, _elements(baseline))
        if noise_key and self._terms.noise:
            ruling = self._terms.noise.tensor(noise_key.gap(baseline, ours.l2, gap))
            if ruling and not same:
                if ruling.over_limit is None:
                    return Agreement.UNDEFINED
                if ruling.over_limit <= 1:
                    self._widest_noise = max(self._widest_noise, gap / (ours.l2 or math.inf))
                    return Agreement.CLOSE
                return Mismatch(baseline, candidate, ruling.measured, ruling.limit)
        if same:
            return Agreement.SAME
        return self._by_bounds(baseline, candidate, gap, ours.l2, tolerance or EXACT)

    def _unbounded_problem(self, baseline: OpTensor, candidate: OpTensor) -> str | None:
        """A difference that no tolerance admits."""
        if baseline.shape != candidate.shape or (
            baseline.dtype != candidate.dtype and not self._policy.allow_cast
        ):
            return f"baseline {baseline}, candidate {candidate}"
        if baseline.non_finite != candidate.non_finite and baseline.digest and candidate.digest:
            ours, theirs = _non_finite(baseline), _non_finite(candidate)
            if ours == theirs:
                return f"both have {ours}, at other positions or with other signs"
            return f"the baseline has {ours}, the candidate {theirs}"
        return None

    def _by_bounds(
        self,
        baseline: OpTensor,
        candidate: OpTensor,
        gap: float,
        norm: float,
        tolerance: Bounds,
    ) -> Judgement:
        if not _is_inexact(baseline.dtype):
            return Mismatch(baseline, candidate, f"{baseline.dtype} values differ")
        relative = gap / norm if norm else math.inf
        self.passing_atol = max(self.passing_atol, gap)
        self.passing_rtol = max(self.passing_rtol, relative)
        if not tolerance.exact and tolerance.allows(gap, norm):
            return Agreement.CLOSE
        shown, allowed = apart(gap, tolerance.allowance(norm), 3)
        problem = f"L2 gap about {shown} (relative {relative:.3g}), allowed {allowed}"
        return Mismatch(baseline, candidate, problem, _limit_text(tolerance))

    def _without_digests(
        self, baseline: OpTensor, candidate: OpTensor, tolerance: Bounds | None
    ) -> Judgement:
        skipped = (baseline.skipped, candidate.skipped)
        if "undefined" in skipped:
            return Agreement.UNDEFINED
        if baseline.hash is not None and candidate.hash is not None:
            if baseline.hash == candidate.hash:
                return Agreement.SAME if self._policy.trust_hashes else Agreement.UNPROVEN
            if tolerance is None or not tolerance.exact:
                return Agreement.UNPROVEN  # a hash does not tell how far apart they are
            return Mismatch(baseline, candidate, f"hash {baseline.hash} against {candidate.hash}")
        measured = baseline.digest or candidate.digest or baseline.hash or candidate.hash
        return Agreement.UNPROVEN if measured or "unread" in skipped else Agreement.UNDEFINED


@dataclass(frozen=True)
class _NoiseKey:
    """What identifies a call's tensors to measured noise."""

    group: str
    name: str
    entry: Entry

    def at(self, role: str) -> "_NoiseKey":
        return _NoiseKey(self.group, f"{self.name}/{role}", self.entry)

    def gap(self, tensor: OpTensor, norm: float, error: float) -> TensorGap:
        return TensorGap(
            group=self.group,
            name=f"{self.name}/{tensor.path}",
            step=self.entry.step,
            stage=self.entry.phase,
            dtype=tensor.dtype,
            elements=_elements(tensor),
            norm=norm,
            error=error,
            samples=SKETCH_LENGTH,
        )


def _limit_text(tolerance: Bounds) -> str:
    return str(tolerance) if tolerance.exact else f"{tolerance}, on L2 norms estimated by sketches"
