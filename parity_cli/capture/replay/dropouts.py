"""Where each dropout applies, although it is turned off.

A mask would move the loss by each value times its gradient. Those products stay the same wherever
a dropout may be moved to with no effect, as past a ReLU or a reshape, and change anywhere else.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from parity_cli.capture.replay.calls import Call, Dropout
from parity_cli.capture.replay.staging import unobserved
from parity_cli.capture.replay.trees import is_dense, is_inexact

_LEAST_GAP = 1e-4
_ONLY_ROUNDING = 1e-12  # of the largest effect
Products = Callable[[Tensor, Tensor], Tensor]  # of the values and their gradient


def products_of(name: str) -> Products:
    """A dropout of whole channels has one draw for each, so its products add up."""
    if not (found := re.fullmatch(r"dropout([123])d", name.lower())):
        return torch.mul

    def by_channel(values: Tensor, gradient: Tensor) -> Tensor:
        axes = 1 if values.dim() <= 3 and found[1] != "3" else min(int(found[1]), values.dim())
        return (values * gradient).flatten(-axes).sum(-1)

    return by_channel


def weighed(result: object, dropout: Dropout, products: Products) -> object:
    """What goes on in place of `result`. Its gradient fills in the dropout's effect."""
    if not isinstance(result, Tensor) or not (dropout.rate and torch.is_grad_enabled()):
        return result
    with unobserved():
        if not (result.requires_grad and is_dense(result) and is_inexact(result)):
            return result
        values = result.detach().clone()
        # It is the dropout's very input, whose other uses must not count.
        own = result.clone() if dropout.active else result.view_as(result)

        def weigh(gradient: Tensor) -> None:
            with unobserved():
                found = products(values, gradient).double()
                dropout.effect[:] = float(found.square().sum()), float((found * found.abs()).sum())

        own.register_hook(weigh)  # type: ignore[no-untyped-call]
        return own


@dataclass
class _Balance:
    """The dropouts of both models in some calls, of which no part has an equal."""

    calls: list[Call] = field(default_factory=list)
    sides: tuple[list[Dropout], list[Dropout]] = field(default_factory=lambda: ([], []))

    def add(self, other: "_Balance") -> None:
        self.calls += other.calls
        for own, more in zip(self.sides, other.sides, strict=True):
            own += more

    def is_even(self, relative: float, absolute: float) -> bool:
        ours, theirs = ([sum(x.effect[at] for x in side) for at in (0, 1)] for side in self.sides)
        return not math.dist(ours, theirs) > relative * max(ours[0], theirs[0]) + absolute


def moved(
    found: dict[Call, tuple[list[Dropout], list[Dropout]]], error: float
) -> tuple[list[Call], list[Call]]:
    """The calls whose dropouts have another effect, and those where that cannot be told.

    `found` has both models' dropouts, by the candidate's call. `error` is their values' largest.
    """
    balances: dict[Call | None, _Balance] = defaultdict(_Balance)
    unknown: list[Call] = []
    for call, both in found.items():
        ours, theirs = ([x for x in side if x.rate] for side in both)
        if any(x.active for x in (*ours, *theirs)):
            ours, theirs = ([x for x in side if x.active] for side in (ours, theirs))
        elif len(ours) != len(theirs):  # in eval mode a function is often given no rate
            continue
        if not all(x.effect for x in (*ours, *theirs)):
            unknown += [call] * any(x.active for x in (*ours, *theirs))
        elif ours or theirs:
            balances[call] = _Balance([call], (ours, theirs))
    effects = (x.effect[0] for each in balances.values() for side in each.sides for x in side)
    limits = max(_LEAST_GAP, 10 * error), _ONLY_ROUNDING * max(effects, default=0.0)
    uneven: dict[Call | None, _Balance] = defaultdict(_Balance)
    for call in _innermost_first(found):
        # A dropout that only crossed a module's boundary evens out in a call around it.
        if not balances[call].is_even(*limits):
            uneven[call].add(balances[call])
        if not uneven[call].is_even(*limits):
            uneven[call.parent].add(uneven[call])
    wrong: list[Call] = []
    unsure = set(unknown)
    for call in uneven[None].calls:
        # What it lacks, or has too much, may be in a neighbour that cannot be weighed.
        beside = any(other.parent is call or call.parent is other for other in unsure)
        lopsided = len(balances[call].sides[0]) != len(balances[call].sides[1])
        (unknown if beside and lopsided else wrong).append(call)
    return wrong, unknown


def _innermost_first(calls: Collection[Call]) -> Iterator[Call]:
    around = {outer for call in calls for outer in call.outward()}
    yield from sorted(around, key=lambda call: -call.index)
