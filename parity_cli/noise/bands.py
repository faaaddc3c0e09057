"""From the controls' gaps along a curve to a band that grows with the step."""

import re
from dataclasses import dataclass

import numpy as np

from parity_cli.model.run_curves import LR, Steps, Values
from parity_cli.noise.blips import carried, credited, lasting, so_far, without_blips
from parity_cli.noise.margins import margin_for
from parity_cli.noise.record import CurveNoise
from parity_cli.terms.noise import Band, NoisePolicy

_BLIP = 10.0  # times the gap that the controls sustain
_SCALAR_MARGIN = 1.25  # one number scatters more than a norm over many
_DIGITS = 10.5  # a last digit is worth this much more in a larger value of one curve
_SCHEDULE_RTOL = 1e-6


@dataclass(frozen=True)
class CurveLimit:
    steps: Steps
    baseline: Values
    allowed: Values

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
    size, resolution = np.abs(baseline), resolution_of(baseline, gaps)
    relative, least = _relative(gaps, size, resolution)
    level = credited(so_far(relative)[0], max(lasting(relative)[0], least), _BLIP)
    margin = margin_for(float(level), controls, policy)
    multiplier = policy.multiplier or margin.multiplier * _SCALAR_MARGIN
    counts = not gaps.any() and np.array_equal(baseline, baseline.round())
    floor = 0.0 if counts else np.maximum(margin.floor * size, 2 * resolution)
    band = np.maximum(band_of(baseline, gaps, resolution), gaps)
    return CurveLimit(steps, baseline, np.maximum(multiplier * band, floor))


def band_of(baseline: Values, gaps: Values, resolution: float) -> Values:
    """The noise that `gaps` show up to each step."""
    size = np.abs(baseline)
    absolute = carried(without_blips(gaps, _BLIP, resolution), _BLIP, resolution)
    shares, least = _relative(gaps, size, resolution)
    relative = carried(shares, _BLIP, least)
    # The first bound suits a curve that crosses zero, the second one that falls a long way.
    return np.minimum(absolute, np.where(size > 0, relative * size, np.inf))


def resolution_of(baseline: Values, gaps: Values) -> float:
    """Coarsely stored values hide the noise until it first moves their last digit."""
    smallest = float(gaps[gaps > 0].min()) if gaps.any() else 0.0
    # A gap is no last digit if the baseline's own values lie much closer together.
    closest = np.diff(np.unique(baseline)).min(initial=np.inf)
    return smallest if smallest <= _DIGITS * closest else 0.0


def _relative(gaps: Values, size: Values, resolution: float) -> tuple[Values, float]:
    """The gaps without their short blips, and the resolution, as shares of the values."""
    relative = np.divide(gaps, size, out=np.zeros_like(gaps), where=size > 0)
    least = resolution / (float(np.median(size)) or np.inf)
    return without_blips(relative, _BLIP, least), least
