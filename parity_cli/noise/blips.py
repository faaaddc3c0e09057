"""What a short series of gaps says about the rest of a run."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from parity_cli.model.run_curves import Values

# A candidate's rounding errors may grow sooner than any control's did, so each step also takes
# the noise of some later ones.
_POINTS_AHEAD = 4
_SHARE_AHEAD = 0.5
_SUSTAINED = 11  # points, of which most must show a gap
# A smooth gap passes through zero more slowly the longer the run has lasted.
_POINTS_NEARBY, _SHARE_NEARBY = 3, 0.08


def credited(gap: ArrayLike, confirmed: ArrayLike, chance: ArrayLike) -> Values:
    """How much of a gap counts as noise, where other evidence confirms a smaller one.

    All of it up to `chance` times that, and less and less beyond, down to what is confirmed.
    """
    with np.errstate(all="ignore"):
        plausible = np.multiply(chance, confirmed)
        fading = np.fmax(plausible * (plausible / gap), confirmed)
    return np.asarray(np.minimum(gap, fading), np.float64)


def without_blips(gaps: Values, chance: float, least: float = 0.0) -> Values:
    """A gap that lasts a few points, far above all that was sustained until then, is lowered."""
    if len(gaps) < 3:
        return gaps
    return credited(gaps, np.maximum(so_far(sustained(gaps)), least), chance)


def sustained(series: Values) -> Values:
    """The running median."""
    width = min(_SUSTAINED, len(series) - 1 | 1)
    medians = np.sort(sliding_window_view(series, width))[:, width // 2]
    return np.pad(medians, width // 2, mode="edge")


def so_far(gaps: Values) -> Values:
    """The running maximum, since a control's gap can pass through zero at any step."""
    position = np.arange(len(gaps))
    ahead = np.maximum(_POINTS_AHEAD, (position * _SHARE_AHEAD).astype(np.int64))
    return np.maximum.accumulate(gaps)[np.minimum(position + ahead, len(gaps) - 1)]


def carried(gaps: Values, chance: float, least: float = 0.0) -> Values:
    """`so_far`, but a stretch of any length from which the gaps fall back counts only nearby."""
    confirmed = np.maximum(_largest_nearby(gaps), lasting(gaps))
    return credited(so_far(gaps), np.maximum(confirmed, least), chance)


def lasting(gaps: Values) -> Values:
    """At each step, the level below which the gaps never stay again."""
    return so_far(np.minimum.accumulate(_largest_nearby(gaps)[::-1])[::-1])


def _largest_nearby(gaps: Values) -> Values:
    starts = [0]
    while (start := starts[-1] + max(_POINTS_NEARBY, int(starts[-1] * _SHARE_NEARBY))) < len(gaps):
        starts.append(start)
    largest = np.pad(np.maximum.reduceat(gaps, starts), 1)
    nearby = sliding_window_view(largest, 3).max(axis=1)
    return np.repeat(nearby, np.diff(starts, append=len(gaps)))
