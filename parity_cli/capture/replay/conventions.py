"""Telling a fault from a boundary that the two models draw in different places.

One model scales its embeddings inside the module and the other outside; one adds the residual in
the attention and the other in the block. Then the tensors at that boundary differ, and putting in
the baseline's makes a later one differ too. Letting the first through cures the second, which no
fault does. Such a boundary is released, and the module around it is judged as a whole.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from parity_cli.capture.replay.calls import Gap, Port
from parity_cli.capture.replay.layouts import NEAR
from parity_cli.capture.replay.replaying import Replay

Trial = Callable[[Callable[[Gap], bool], bool], Replay]  # (lets through, backward too)
_GROSS = 1e-2
_CURE = 1000  # so many times smaller than what was let through


@dataclass
class Released:
    keys: set[object] = field(default_factory=set)
    roles: set[object] = field(default_factory=set)  # a layer with a fault shows no cure of its own

    def __call__(self, gap: Gap) -> bool:
        role = isinstance(gap.at, Port) and gap.at.role(gap.backward)
        return gap.key in self.keys or (role in self.roles and gap.error > _GROSS)

    def add(self, gaps: list[Gap]) -> bool:
        new = [gap for gap in gaps if gap.key not in self.keys]
        self.keys |= {gap.key for gap in new}
        self.roles |= {gap.at.role(gap.backward) for gap in new if isinstance(gap.at, Port)}
        return bool(new)


def _depth(gap: Gap) -> int:
    return sum(call.partner is not None for call in gap.call.outward())


def _differing(replay: Replay, backward: bool) -> list[Gap]:
    explained = {gap.owner for gap in replay.gaps if backward and _counts(gap, False)}
    return [gap for gap in replay.gaps if _counts(gap, backward) and gap.owner not in explained]


def _counts(gap: Gap, backward: bool) -> bool:
    return gap.backward == backward and isinstance(gap.at, Port) and gap.forced and gap.error > NEAR


def settle(replay: Replay, trial: Trial, released: Released, backward: bool) -> Replay:
    """Add to `released`, and return the replay that results."""
    depths = () if backward else set(map(_depth, _differing(replay, backward)))
    for depth in (None, *sorted(depths, reverse=True)):
        differing = _differing(replay, backward)
        if not any(_could_cure(*neighbours, depth) for neighbours in pairwise(differing)):
            continue
        before = {gap.key for gap in differing}

        def lenient(gap: Gap, depth: int | None = depth, before: set[object] = before) -> bool:
            if gap.backward != backward or released(gap):
                return released(gap)
            if depth is None or _depth(gap) == depth:
                return True
            # Hold the rest, so that a fault elsewhere does not spoil all that follows it.
            outside = _depth(gap) < depth - (not gap.from_outside)
            return gap.key not in before and not outside

        if released.add(list(_cured_by(trial(lenient, backward), before, backward))):
            replay = trial(released, backward)
    return _without_the_harmless(replay, trial, released, backward)


def _could_cure(first: Gap, second: Gap, depth: int | None) -> bool:
    """A trial at one depth lets nothing out of a call's grandparent."""
    if depth is None:
        return True
    around = [call for call in first.call.outward() if call.partner is not None][:3]
    return _depth(first) == depth and around[-1] in second.call.outward()


def _cured_by(trial: Replay, before: set[object], backward: bool) -> Iterator[Gap]:
    let_through: list[Gap] = []
    for gap in trial.gaps:
        if gap.backward != backward:
            continue
        if not gap.forced:
            let_through.append(gap)
        elif gap.key in before and gap.error <= NEAR:
            yield from (earlier for earlier in let_through if earlier.error > _CURE * gap.error)
            let_through = []


def _without_the_harmless(
    replay: Replay, trial: Trial, released: Released, backward: bool
) -> Replay:
    """A module may be handed something else to no effect, as a softmax is handed shifted scores."""
    differing = _differing(replay, backward)
    idle = [
        gap
        for gap in differing
        if gap.error > _GROSS and gap.call.parent is not None
        if gap.from_outside or (isinstance(gap.at, Port) and not gap.at.main and not backward)
    ]
    if not idle:
        return replay
    keys, before = {gap.key for gap in idle}, {gap.key for gap in differing}
    tried = trial(lambda gap: gap.key in keys or released(gap), backward)
    if all(gap.key in before for gap in _differing(tried, backward)):
        released.keys |= keys
        return tried
    return replay
