"""Why two attentions differ: the mask, the scale or RoPE, read from the scores themselves."""

from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from parity_cli.capture.replay.calls import Attention, Call
from parity_cli.capture.replay.causes import factor_between
from parity_cli.capture.replay.judging import baseline_name
from parity_cli.capture.replay.layouts import distance
from parity_cli.capture.replay.session import Session
from parity_cli.model.report import Cause

_HIDDEN = -9e3  # a score below this is masked
_SAME = 2e-5
_ATTENDS = {"softmax", "scaled_dot_product_attention"}


def attention_causes(session: Session, owners: Collection[Call]) -> dict[Call, Cause]:
    """It costs a forward pass of each model, so only faulty modules are watched."""
    calls = session.replay.calls
    attending = [
        owner
        for owner in owners
        if any(_ATTENDS & set(c.operators) for c in calls[owner.index : owner.end] if _is(c, owner))
    ]
    if not attending:
        return {}
    ours = {owner.partner.index for owner in attending if owner.partner}
    theirs = {owner.index for owner in attending}
    recording = session.record(session.dtype, lambda call: _within(call, ours))
    replay = session.replay_of(recording)
    replay.observer.watches_attention = lambda call: _within(call, theirs)
    replay.run(graph=session.graph)
    causes = {}
    for owner in attending:
        first = _attention_in(recording.calls, (owner.partner or owner).index)
        second = _attention_in(replay.calls, owner.index)
        if not first or not second or first.scores.numel() != second.scores.numel():
            continue
        if cause := next(_explained(baseline_name(owner), first, second), None):
            causes[owner] = cause
    return causes


def _is(call: Call, owner: Call) -> bool:
    return call.nearest(lambda around: around.anchored) is owner


def _within(call: Call, indices: Collection[int]) -> bool:
    return any(around.index in indices for around in call.outward())


def _attention_in(calls: list[Call], index: int) -> Attention | None:
    return next((c.attention for c in calls[index : calls[index].end] if c.attention), None)


def _explained(name: str, baseline: Attention, candidate: Attention) -> Iterator[Cause]:
    ours = baseline.scores.float()
    theirs = candidate.scores.to(ours).reshape(ours.shape)
    seen, seen_too = ours > _HIDDEN, theirs > _HIDDEN
    leaked, lost = int((seen_too & ~seen).sum()), int((seen & ~seen_too).sum())
    if leaked or lost:
        how = "leaks: it lets through" if leaked else "hides"
        other = "hides" if leaked else "lets through"
        message = f"the mask of {name} {how} {leaked or lost:,} scores that the baseline's {other}"
        yield Cause(code="mask", name=name, message=message, data={"leaked": leaked, "lost": lost})
    ours, theirs = ours.masked_fill(~seen, 0), theirs.masked_fill(~seen, 0)
    if distance(ours, theirs).relative <= _SAME / 10:
        return
    if factor := factor_between(ours, theirs):
        message = f"the attention scores of {name} are {factor:.6g} times the baseline's"
        yield Cause(code="scaled", name=name, message=message, data={"factor": factor})
    # A token's score for itself is the same under any rotation.
    offset = ours.shape[-1] - ours.shape[-2]
    if distance(ours.diagonal(offset, -2, -1), theirs.diagonal(offset, -2, -1)).relative > _SAME:
        return
    first, second = baseline.queries, candidate.queries
    if first is None or second is None or first.numel() != second.numel() or first.shape[-1] % 2:
        return
    second = second.to(first).reshape(first.shape)
    if distance(first, second).relative <= _SAME:
        return
    if any(distance(a, b).relative <= _SAME for a in _pairs(first) for b in _pairs(second)):
        how = "by other angles: RoPE has another base, other frequencies or other positions"
    else:
        how = "in other pairs: RoPE's order differs, interleaved against halves, or it is left out"
    yield Cause(code="rope", name=name, message=f"{name} rotates queries and keys {how}")


def _pairs(queries: Tensor) -> list[Tensor]:
    """The lengths that a rotation keeps: of halves, of neighbours, and of halves of a half."""
    squares = queries.square()
    found = [sum(squares.chunk(2, -1)), torch.unflatten(squares, -1, (-1, 2)).sum(-1)]
    if queries.shape[-1] % 4 == 0:
        found.append(torch.unflatten(squares, -1, (2, 2, -1)).sum(-2).flatten(-2))
    return [torch.as_tensor(lengths) for lengths in found]
