"""Finding the form in which one tensor holds another's values, from samples of both."""

import math
from collections.abc import Iterator
from itertools import permutations

import numpy as np
from msgspec.structs import replace

from parity_cli.model.tensors import StoredTensor
from parity_cli.numerics import row_orders, samples
from parity_cli.numerics.measurement import Index
from parity_cli.terms.maps.forms import part_of
from parity_cli.terms.maps.rules import PLAIN, Form

# Errors, against the spread of the values: what rounding leaves, and what 4 bits still reach.
_SETTLED, RELATED = 0.02, 0.35
_MOST_AXES = 5
_BAND_WIDTH = 16


def distance(part: StoredTensor, view: StoredTensor | None) -> float:
    if view is None or view.shape != part.shape:
        return math.inf
    ours, theirs = (samples.sample(tensor, None, samples.QUICK) for tensor in (part, view))
    gap = float(np.linalg.norm((theirs - ours).ravel()))
    spread = float(np.linalg.norm((ours - ours.mean()).ravel()))
    return gap and gap / (spread or float(np.linalg.norm(ours.ravel())) or gap)


def form_between(
    part: StoredTensor, whole: StoredTensor, *, rows_may_move: bool = True
) -> Form | None:
    """The simplest form that fits best. None where the two are not related."""
    best, least = None, RELATED
    turns = list(_turns(part.shape, whole.shape))
    for forms in (turns, _row_orders(part, whole, turns[:2]) if rows_may_move else ()):
        for form in forms:
            error = distance(part, part_of(whole, [part.shape], 0, form))
            if error < (least if best is None else 0.5 * least):
                best, least = form, error
            if not least:
                return best
        if least < _SETTLED:
            break
    return best


def _turns(ours: Index, theirs: Index) -> Iterator[Form]:
    """Orders of the axes: those that give the other's shape, or else any, with a reshape."""
    orders = (
        list(permutations(range(len(ours))))
        if len(ours) <= _MOST_AXES
        else [tuple(range(len(ours)))]
    )
    exact = [axes for axes in orders if tuple(ours[axis] for axis in axes) == theirs]
    for axes in exact or orders:
        yield Form(axes=() if axes == orders[0] else axes, reshape=not exact)


def _row_orders(part: StoredTensor, whole: StoredTensor, turns: list[Form]) -> Iterator[Form]:
    origin = (0,) * len(part.shape)
    for turn in turns:
        view = part_of(whole, [part.shape], 0, turn)
        for axis in samples.band_axes(part) if view else ():
            assert view is not None
            most = min(_BAND_WIDTH * part.shape[axis], samples.LONGEST_BAND)
            ours, theirs = (samples.band(tensor, axis, origin, most) for tensor in (part, view))
            if grouping := row_orders.best_regrouping(ours, theirs):
                outer, first, second = grouping
                if not axis and second == 2 and outer * first * 2 == part.shape[0]:
                    yield replace(turn, rope=outer)
                else:
                    yield replace(turn, regroup=((axis, *grouping),))
            if turn == PLAIN and (runs := row_orders.runs_in_order(ours, theirs)):
                yield Form(axis=axis, order=tuple(runs))
