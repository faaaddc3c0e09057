"""From the controls' gaps along a curve to a band that grows with the step."""

import re
from dataclasses import dataclass

import numpy as np

from parity_cli.model.calibration import CurveNoise
from parity_cli.model.run_curves import LR, Steps, Values
from parity_cli.terms.calibration import NoisePolicy
from parity_cli.terms.noise import Band
from parity_cli.terms.noise_margins import margin_for

# A candidate's rounding errors may grow sooner than any control's did, so each step also takes
# the noise of some later ones.
_POINTS_AHEAD = 4
_SHARE_AHEAD = 0.5
_SCALAR_MARGIN = 1.25  # one number scatters more than a norm over many
_SCHEDULE_RTOL = 1e-6


@dataclass(frozen=True)
class CurveLimit:
    steps: Steps
    baseline: Values
    allowed: Values
    multiplier: float

    @property
    def relative(self) -> Values:
        with np.errstate(all="ignore"):
            return np.nan_to_num(self.allowed / np.abs(self.baseline), nan=0.0, posinf=np.inf)

    @property
    def judged(self) -> bool:
        """False where a curve of zeros would pass."""
        return bool((self.relative < 1).any())


def schedule_band(name: str, baseline: Values) -> Band | None:
    """No control moves a learning rate, so it only gets room for its own rounding."""
    if not re.fullmatch(rf"{LR}(\[\d+\])?", name):
        return None
    text = f"rtol={_SCHEDULE_RTOL:g} (a schedule has no noise)"
    return Band(_SCHEDULE_RTOL * np.abs(baseline), text)


def curve_limit(noise: CurveNoise, controls: int, policy: NoisePolicy) -> CurveLimit:
    steps, baseline, gaps = (np.array(column) for column in zip(*noise.points, strict=True))
    size = np.abs(baseline)
    relative = _envelope(np.divide(gaps, size, out=np.zeros_like(gaps), where=size > 0))
    # The first bound suits a curve that crosses zero, the second one that falls a long way.
    envelope = np.minimum(_envelope(gaps), np.where(size > 0, relative * size, np.inf))
    # Coarsely stored values hide the noise until it first moves their last digit.
    resolution = gaps[gaps > 0].min() if gaps.any() else 0.0
    margin = margin_for(float(relative[0]), controls, policy)
    multiplier = policy.multiplier or margin.multiplier * _SCALAR_MARGIN
    counts = not gaps.any() and np.array_equal(baseline, baseline.round())
    floor = 0.0 if counts else np.maximum(margin.floor * size, 2 * resolution)
    return CurveLimit(steps, baseline, np.maximum(multiplier * envelope, floor), multiplier)


def _envelope(gaps: Values) -> Values:
    """The running maximum, since a control's gap can pass through zero at any step."""
    position = np.arange(len(gaps))
    ahead = np.maximum(_POINTS_AHEAD, (position * _SHARE_AHEAD).astype(np.int64))
    envelope: Values = np.maximum.accumulate(gaps)[np.minimum(position + ahead, len(gaps) - 1)]
    return envelope
