"""Holding each gap of a replay against its limit."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import torch

from parity_cli.capture.replay import precision
from parity_cli.capture.replay.calls import Call, Gap, Port
from parity_cli.capture.replay.layouts import Distance, distance, same_values
from parity_cli.capture.replay.outputs import outputs_of
from parity_cli.capture.replay.padding import unpadded
from parity_cli.capture.replay.passes import ModelFailed
from parity_cli.capture.replay.replaying import Replay
from parity_cli.capture.replay.session import Session
from parity_cli.capture.replay.trees import NARROW, is_inexact
from parity_cli.model.report import NotChecked
from parity_cli.model.tensors import dtype_name
from parity_cli.terms.limits import GapLimit, Limits
from parity_cli.terms.terms import Terms

CHECK = "models"
DEFAULT = 1e-5
WIDENING = 8  # times the baseline's own error
DEFAULT_LIMIT = f"relative L2 error {DEFAULT:g} (the default of compare-models)"
WIDENED_LIMIT = f"{WIDENING} times the baseline's own float32 error, where that is more"
_ONLY_ROUNDING = 0.1  # a gradient with such an error of its own is zero in exact arithmetic
_KINKS = ("relu", "max", "min", "clamp", "clip", "abs", "hard", "threshold", "where")


@dataclass(eq=False)
class Judged:
    gap: Gap
    owner: Call
    allowed: float  # as a relative L2 error
    source: str
    passes: bool
    coarse: bool = False  # judged in 16 bits

    @property
    def over_limit(self) -> float:
        error = self.gap.error
        ratio = error / self.allowed if 0 < self.allowed < math.inf else math.inf if error else 0.0
        return min(ratio, 1.0) if self.passes else max(ratio, math.nextafter(1, 2))


def baseline_name(call: Call) -> str:
    return (call.partner or call).name


class Judge:
    def __init__(self, session: Session, terms: Terms, replay: Replay) -> None:
        self._session, self._terms, self._replay = session, terms, replay
        self._limits = Limits(terms, CHECK)
        self.ignored: dict[str, None] = {}

    def all_gaps(self) -> list[Judged]:
        gaps = (gap for gap in self._replay.gaps if gap.forced)
        return self._past_kinks([found for gap in gaps if (found := self._judge(gap, gap.owner))])

    def final_outputs(self, loosened: bool) -> list[Judged]:
        """The two models run freely: this sees what putting in copies would hide, as an alias."""
        session, root, judged = self._session, self._replay.calls[0], []
        outputs = session.outputs
        for path, other, layout in outputs.matches:
            theirs = outputs.candidate[other]
            ours = layout.lay(outputs.baseline[path], theirs.shape)
            theirs = unpadded(session.padding, outputs.baseline[path], theirs, ours, layout)
            port = Port(self._replay.recording.calls[0], "output", path, ours, not path, False)
            gap = Gap(port, False, root, distance(ours, theirs), values=(ours, theirs), final=True)
            if gap.error > DEFAULT and path not in outputs.plain and same_values(ours, theirs):
                session.not_checked.append(NotChecked(path, "its values are in another order"))
            elif gap.error > DEFAULT and loosened and is_inexact(ours) and not self._terms.quick:
                reason = "a looser limit holds for a module before it, so it was judged by module"
                session.not_checked.append(NotChecked(f"{gap.name} from end to end", reason))
            elif found := self._judge(gap, root):
                judged.append(found)
        return judged

    def _judge(self, gap: Gap, owner: Call) -> Judged | None:
        names = list(dict.fromkeys([baseline_name(owner), owner.name, *self._spellings(gap)]))
        if any(map(self._terms.ignores, names)):
            self.ignored[next(filter(self._terms.ignores, names))] = None
            return None
        limit = self._limits.on_gaps(names)
        found = _declared(gap, owner, limit) if limit.declared else self._by_default(gap, owner)
        if limit.declared and not found.passes and gap.backward:
            own = self._own_errors.get(gap.key)
            if own is not None and own.relative > _ONLY_ROUNDING:
                found = self._by_default(gap, owner)
        if found.passes:
            limit.use.passed(gap.distance.max_abs, gap.error)
        return found

    def _spellings(self, gap: Gap) -> list[str]:
        if not isinstance(gap.at, Port):
            return [gap.name]
        # What a parent does before a child is the parent's, and no rule for the child loosens it.
        prefix = gap.name.partition("/")[0]
        if gap.call.parent is None and gap.at.path:
            return [gap.name, gap.at.path]
        return [f"{prefix}/{baseline_name(gap.owner)}"]

    def _by_default(self, gap: Gap, owner: Call) -> Judged:
        if isinstance(gap.at, Port) and not is_inexact(gap.at.value):
            return Judged(gap, owner, 0.0, "equality, for integers", not gap.error)
        if owner in self._coarse and not gap.final and self.dtype is not None:
            exact = self.exactness.get(gap.key)
            own = exact.baseline_l2 if exact else torch.finfo(self.dtype).eps / 4
            allowed, biased = precision.NOTABLE_RATIO * own, bool(exact and exact.biased)
            source = (
                f"{precision.NOTABLE_RATIO:g} times the baseline's error in "
                f"{dtype_name(self.dtype)}, and no bias, where float32 cannot be had"
            )
            return Judged(gap, owner, allowed, source, gap.error <= allowed and not biased, True)
        if gap.error <= DEFAULT:
            return Judged(gap, owner, DEFAULT, DEFAULT_LIMIT, True)
        error = (self._own_final_errors if gap.final else self._own_errors).get(gap.key)
        room = WIDENING * error.l2 if error and math.isfinite(error.l2) else 0.0
        if error and error.relative > _ONLY_ROUNDING and not gap.backward:
            room = 0.0  # float64 took another path, and says nothing of rounding
        if room <= DEFAULT * gap.distance.scale:
            return Judged(gap, owner, DEFAULT, DEFAULT_LIMIT, False)
        allowed = room / gap.distance.scale if gap.distance.scale else math.inf
        return Judged(gap, owner, allowed, WIDENED_LIMIT, gap.distance.l2 <= room)

    @cached_property
    def _own_errors(self) -> dict[object, Distance]:
        session = self._session
        try:
            gaps = session.rerun(session.baseline, self._replay, torch.float64).gaps
        except ModelFailed as failure:
            session.notes.append(f"no limit was widened: in float64 the baseline raises {failure}")
            return {}
        return {gap.key: gap.distance for gap in gaps}

    @cached_property
    def _own_final_errors(self) -> dict[object, Distance]:
        session = self._session
        with suppress(ModelFailed):
            exact, _ = outputs_of(
                session.freely(session.baseline, torch.float64, session.free[0]).output
            )
            return {
                (0, "output", path, False): distance(value, exact[path])
                for path, value in session.outputs.baseline.items()
                if path in exact and exact[path].shape == value.shape
            }
        return {}

    def _past_kinks(self, judged: list[Judged]) -> list[Judged]:
        """One value on the other side of zero gives a ReLU another gradient, and is no fault."""
        forward = {found.owner for found in judged if not found.passes and not found.gap.backward}
        doubtful = [
            found
            for found in judged
            if not found.passes and found.owner not in forward and not found.coarse
            if found.source in (DEFAULT_LIMIT, WIDENED_LIMIT) and self._has_kink(found.owner)
        ]
        if doubtful and self._session.dtype != torch.float64:
            with suppress(ModelFailed):
                errors = {gap.key: gap.error for gap in self._session.in_float64().gaps}
                for found in doubtful:
                    if errors.get(found.gap.key, math.inf) <= DEFAULT:
                        found.passes, found.allowed = True, found.gap.error
                        found.source = f"{DEFAULT:g} in float64, where float32 rounds across a kink"
        return judged

    def _has_kink(self, owner: Call) -> bool:
        partner = owner.partner or owner
        inside = self._replay.recording.calls[partner.index : partner.end]
        names = {name for call in inside for name in call.operators if "softm" not in name}
        return any(kink in name for name in names for kink in _KINKS)

    @cached_property
    def dtype(self) -> torch.dtype | None:
        """The 16-bit dtype of either model, or one that the baseline itself computes in."""
        session = self._session
        inner = (call.narrow for call in self._replay.recording.calls if call.narrow)
        return session.candidate.narrow or session.baseline.narrow or next(inner, None)

    @cached_property
    def _coarse(self) -> set[Call]:
        """In a float32 model, 16 bits that the baseline does not use too are a fault."""
        session, calls = self._session, self._replay.calls
        theirs = {call.partner: call for call in calls if call.partner}
        narrow = [
            theirs[call.nearest(theirs.__contains__)]
            for call in self._replay.recording.calls
            if call.narrow
        ]
        if session.candidate.narrow in NARROW:
            narrow += [call for call in calls if call.narrow]
        return {*_owners(narrow, "anchored"), *_owners(narrow, "sealed")}

    @cached_property
    def exactness(self) -> dict[object, precision.Exactness]:
        if self.dtype is None:
            return {}
        try:
            return precision.measure(self._session, self._replay, self.dtype)
        except ModelFailed as failure:
            reason = f"in {dtype_name(self.dtype)} the {failure.side.role} raises {failure}"
            self._session.not_checked.append(NotChecked("precision", reason))
            return {}


def _owners(calls: Iterable[Call], state: str) -> set[Call]:
    return {call.nearest(lambda around: getattr(around, state)) for call in calls}


def _declared(gap: Gap, owner: Call, limit: GapLimit) -> Judged:
    """As for a probe, `rtol` bounds the relative L2 error. `atol` bounds the largest gap."""
    found, passes, allowed = gap.distance, True, math.inf
    for tolerance in limit.tolerances:
        if tolerance.combination == "all":
            passes &= bool(tolerance.allows_errors(found.max_abs, gap.error))
        else:
            passes &= found.max_abs <= (tolerance.atol or 0) or gap.error <= (tolerance.rtol or 0)
        by_atol = gap.error * (tolerance.atol or 0) / found.max_abs if found.max_abs else 0.0
        allowed = min(allowed, max(tolerance.rtol or 0, by_atol))
    return Judged(gap, owner, allowed, str(limit), passes)
