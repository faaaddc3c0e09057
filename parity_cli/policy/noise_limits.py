"""From the controls' errors to limits on each tensor's relative L2 error, slope and largest gap.

A few controls tell little about one small tensor, so each also draws on its neighbours in time
and on its peers: the tensors of the same group, stage and step.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from msgspec.structs import replace

from parity_cli.model.calibration import TensorKey, TensorNoise
from parity_cli.model.place import Stage
from parity_cli.policy.calibration import NoisePolicy
from parity_cli.policy.noise import TensorGap
from parity_cli.policy.noise_margins import FLOAT32_FLOOR, Margin, margin_for

ONLY_NOISE = 0.25  # relative error from which a tensor says nothing about its peers
_STEPS_BACK = 2
_SHARE_AHEAD = 0.25
_MOST_AHEAD = 8
_FEW_ELEMENTS = 8  # a norm over so few numbers scatters widely
_MANY_ELEMENTS = 64  # so many do not all agree by chance
_SLOPE_MARGIN = 2.0  # a slope is one number, and scatters more than a norm
_ELEMENT_MARGIN = 3.0  # and so does the largest gap
_JUMPS = 2.0  # how many times the peers' largest jump a weight may take
_WEIGHT_STAGES = (None, Stage.START, Stage.OPTIMIZER, Stage.CHECKPOINT)


@dataclass(frozen=True)
class Excess:
    """The figure of a gap that is closest to its limit, or furthest beyond it."""

    figure: str
    value: float
    allowed: float

    @property
    def ratio(self) -> float:
        if not self.allowed:
            return math.inf if self.value else 0.0
        return self.value / self.allowed


@dataclass(frozen=True, kw_only=True, slots=True)
class TensorLimit:
    noise: TensorNoise
    multiplier: float
    error: float  # on the L2 norm of the difference
    bias: float | None = None  # on abs(slope - 1)
    max_abs: float | None = None

    @property
    def relative(self) -> float:
        return replace(self.noise, error=self.error).relative

    @property
    def judged(self) -> bool:
        """False where zeros, or unrelated values, would pass."""
        return self.relative < 1

    def excess(self, gap: TensorGap) -> Excess:
        """A shown L2 error comes first, since it is the plainest to read."""
        if not gap.norm:
            return Excess("L2 error", gap.error, self.error)
        relative = gap.error / gap.norm
        figures = [Excess("relative L2 error", relative, self.relative)]
        if figures[0].ratio > 1:
            return figures[0]
        if self.bias is not None and gap.slope is not None:
            by_chance = _SLOPE_MARGIN * 3 * relative / math.sqrt(_draws(self.noise))
            # Noise that turns a tensor without stretching it also lowers the slope.
            turned = relative**2 / 2 if gap.slope < 1 else 0.0
            allowed = max(self.bias, by_chance) + turned
            figures.append(Excess("slope off 1 by", abs(gap.slope - 1), allowed))
        if self.max_abs is not None and gap.max_abs is not None:
            figures.append(Excess("largest gap", gap.max_abs, self.max_abs))
        return max(figures, key=lambda figure: figure.ratio)


@dataclass(frozen=True, kw_only=True)
class _Peers:
    margin: Margin
    coherence: float  # typical bias, in units of what independent errors would give
    jump: float  # the largest gap of one element
    relative_jump: float  # the same, in units of its tensor's typical element


def tensor_limits(
    tensors: Iterable[TensorNoise], controls: int, policy: NoisePolicy
) -> dict[TensorKey, TensorLimit]:
    families = defaultdict(list)
    for noise in _over_nearby_steps(tensors):
        families[noise.group, noise.stage, noise.step].append(noise)
    limits = {}
    for family in families.values():
        peers = _peers(family, controls, policy)
        limits |= {noise.key: _limit(noise, peers, policy) for noise in family}
    return limits


def _over_nearby_steps(tensors: Iterable[TensorNoise]) -> Iterator[TensorNoise]:
    """Each tensor with the worst noise that it has shortly before or after its step."""
    histories = defaultdict(list)
    for noise in tensors:
        if noise.step is None:
            yield noise
        else:
            histories[noise.group, noise.name].append(noise)
    for history in histories.values():
        history.sort(key=lambda noise: noise.step or 0)
        for index, noise in enumerate(history):
            ahead = min(int((index + 1) * _SHARE_AHEAD), _MOST_AHEAD)
            nearby = history[max(index - _STEPS_BACK, 0) : index + ahead + 1]
            yield _worst(noise, [other for other in nearby if other.norm])


def _worst(noise: TensorNoise, nearby: Sequence[TensorNoise]) -> TensorNoise:
    if len(nearby) < 2 or not noise.norm:
        return noise
    largest_gap = max((other.max_abs or 0.0) / other.norm for other in nearby) * noise.norm
    return replace(
        noise,
        error=max(other.relative for other in nearby) * noise.norm,
        bias=None if noise.bias is None else max(other.bias or 0.0 for other in nearby),
        max_abs=None if noise.max_abs is None else largest_gap,
    )


def _draws(noise: TensorNoise) -> int:
    return min(noise.elements, noise.samples or noise.elements)


def _peers(family: Sequence[TensorNoise], controls: int, policy: NoisePolicy) -> _Peers:
    noisy = [noise for noise in family if 0 < noise.relative < ONLY_NOISE and not noise.integer]
    level = median(noise.relative for noise in noisy) if noisy else 0.0
    coherences = [n.bias * math.sqrt(_draws(n)) / n.relative for n in noisy if n.bias is not None]
    jumps = [(_jump(noise), noise.rms) for noise in noisy if noise.stage in _WEIGHT_STAGES]
    return _Peers(
        margin=margin_for(level, controls, policy),
        coherence=max(median(coherences or [1.0]), 1.0),
        jump=max((jump for jump, _ in jumps), default=0.0),
        relative_jump=max((jump / rms for jump, rms in jumps if rms), default=0.0),
    )


def _jump(noise: TensorNoise) -> float:
    """The largest gap of one element. Adam makes a full step of a gradient that is nearly zero."""
    if noise.max_abs is not None:
        return noise.max_abs
    return min(noise.error, 2 * noise.rms) if noise.group == "update" else 0.0


def _limit(noise: TensorNoise, peers: _Peers, policy: NoisePolicy) -> TensorLimit:
    draws = _draws(noise)
    multiplier = policy.multiplier or peers.margin.multiplier * math.sqrt(1 + _FEW_ELEMENTS / draws)
    if noise.integer or not noise.norm:
        return TensorLimit(noise=noise, multiplier=multiplier, error=multiplier * noise.error)
    floor = peers.margin.floor
    if not noise.error and noise.elements >= _MANY_ELEMENTS and policy.floor is None:
        floor = min(floor, FLOAT32_FLOOR)  # a constant, such as an input or a buffer
    jump = _JUMPS * min(peers.jump, peers.relative_jump * noise.rms)
    error = max(math.hypot(multiplier * noise.error, jump), floor * noise.norm)
    max_abs = None
    if noise.max_abs is not None:
        # One element may hold a whole floor's worth of error: it can be the tensor's largest.
        max_abs = max(
            _ELEMENT_MARGIN * multiplier * noise.max_abs, _ELEMENT_MARGIN * jump, floor * noise.norm
        )
    return TensorLimit(
        noise=noise,
        multiplier=multiplier,
        error=error,
        bias=_bias_limit(noise, peers, multiplier, floor),
        max_abs=max_abs,
    )


def _bias_limit(noise: TensorNoise, peers: _Peers, multiplier: float, floor: float) -> float | None:
    if noise.bias is None:
        return None
    expected = peers.coherence * noise.relative / math.sqrt(_draws(noise))
    # A rounded constant scales a whole activation or gradient, but not a weight.
    least = min(floor, FLOAT32_FLOOR) if noise.stage in _WEIGHT_STAGES[1:] else floor
    return max(_SLOPE_MARGIN * multiplier * max(noise.bias, expected), least)
