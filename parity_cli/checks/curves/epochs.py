"""Pairing rows that have an epoch and no step."""

from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from parity_cli.checks.curves.request import Pair
from parity_cli.model.curves import Curve
from parity_cli.model.run_curves import Steps, Values

# The Hugging Face Trainer stores the whole epoch, and prints two decimals or four digits of it.
_ROUNDINGS: tuple[Callable[[float], float], ...] = (
    float,
    lambda epoch: float(f"{epoch:.4g}"),
    lambda epoch: round(epoch, 2),
)


def by_epoch(pair: Pair, *, resume: bool) -> Pair | None:
    """The pair with the same step for rows of the same epoch. None where the epochs do not fit."""
    baseline, candidate = pair.baseline, pair.candidate
    ours, theirs = _epochs(baseline), _epochs(candidate)
    if ours is None or theirs is None or np.array_equal(ours, theirs):
        return None
    for rounding in _ROUNDINGS:
        rounded = [np.array(list(map(rounding, epochs.tolist()))) for epochs in (ours, theirs)]
        if not (np.array_equal(rounded[0], ours) or np.array_equal(rounded[1], theirs)):
            continue  # neither side was printed so
        if places := _places(rounded[0], rounded[1], resume=resume):
            return _placed(pair, *places)
    return None


def starts_later(pair: Pair) -> bool:
    ours, theirs = _epochs(pair.baseline), _epochs(pair.candidate)
    return ours is not None and theirs is not None and bool(theirs[0] > ours[0])


def counted_alike(pair: Pair) -> Pair:
    """Only the whole run's log tells how many steps preceded a resumed log's first epoch."""
    ours, theirs = pair.baseline.counted_from, pair.candidate.counted_from
    if ours is None or theirs is None:
        return pair
    return replace(pair, candidate=pair.candidate.moved((theirs[0] - ours[0]) * ours[1]))


def _epochs(curve: Curve) -> Values | None:
    epochs = curve.epochs
    return epochs if epochs is not None and len(epochs) == len(curve.steps) > 0 else None


def _places(ours: Values, theirs: Values, *, resume: bool) -> tuple[Steps, Steps] | None:
    """Each row's place, from 0, among the rows of both sides."""
    if np.diff(ours).all() and np.diff(theirs).all():
        first, last = max(ours[0], theirs[0]), min(ours[-1], theirs[-1])
        common = [epochs[(epochs >= first) & (epochs <= last)] for epochs in (ours, theirs)]
        sparse, dense = sorted(common, key=len)
        # One side may count epochs from 0, and the other from 1.
        renumbered = len(ours) == len(theirs) and not resume
        if renumbered or not np.isin(sparse, dense).all() or not (len(sparse) or resume):
            return None
        every = np.union1d(ours, theirs)
        return every.searchsorted(ours), every.searchsorted(theirs)
    # Several rows share an epoch, so the place where it next changes lines the sides up.
    shift = 0
    if resume:
        later = theirs[theirs > theirs[0]]
        if not len(later) or later[0] not in ours:
            return None
        shift = int(ours.searchsorted(later[0]) - theirs.searchsorted(later[0]))
    shared = min(len(ours) - shift, len(theirs))
    if shift < 0 or ours[0] == ours[-1]:
        return None
    if not np.array_equal(ours[shift : shift + shared], theirs[:shared]):
        return None
    return np.arange(len(ours)), np.arange(len(theirs)) + shift


def _placed(pair: Pair, ours: Steps, theirs: Steps) -> Pair | None:
    steps = [ours + 1, theirs + 1]
    for curve, own, other in ((pair.baseline, ours, theirs), (pair.candidate, theirs, ours)):
        if curve.has_steps:
            if not np.isin(other, own).all():
                return None
            steps = [curve.steps[own.searchsorted(places)] for places in (ours, theirs)]
    # Rows at one cadence are means over the same steps, wherever they start.
    alike = all((np.diff(places) == 1).all() for places in (ours, theirs))
    baseline, candidate = (
        replace(curve, steps=at, interval_mean=curve.interval_mean and not alike)
        for curve, at in zip(pair.sides.values(), steps, strict=True)
    )
    return replace(pair, baseline=baseline, candidate=candidate)
