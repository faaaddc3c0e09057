"""From the controls' errors to limits on a tensor's relative L2 error, slope and largest gap."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from parity_cli.model.numbers import relative_to
from parity_cli.model.place import Stage
from parity_cli.model.probes import OPTIMIZER_STATE
from parity_cli.noise.margins import FLOAT32_FLOOR, margin_for
from parity_cli.noise.peers import WEIGHT_STAGES, InContext, in_context
from parity_cli.noise.record import TensorKey, TensorNoise
from parity_cli.terms.noise import NoisePolicy, TensorGap

_FEW_ELEMENTS = 32  # a norm over so few numbers scatters widely
_MANY_ELEMENTS = 64  # so many do not all agree by chance
_SLOPE_MARGIN = 2.5  # a slope is one number, and scatters more than a norm
_ELEMENT_MARGIN = 3.0  # and so does the largest gap
_MOMENT_MARGIN = 1.5  # a few elements hold most of a squared gradient
_CHANCE = 6.0  # standard deviations
_ROUNDINGS = 2.0  # an update rounds its weight once for the decay and once for the step
_PARTIAL_SUMS = 2.0  # times its peers' noise that any gradient may show
_HIGHEST_FLOOR = 2.0**-5
_GRADIENT_STAGES = (Stage.BACKWARD, Stage.REDUCTION, Stage.CLIP)
_GROSS = 10  # times the limit, and times a peer's whole size


@dataclass(frozen=True, slots=True)
class Excess:
    """The figure of a gap that is closest to its limit, or furthest beyond it."""

    figure: str
    value: float
    allowed: float

    @property
    def ratio(self) -> float:
        return relative_to(self.value, self.allowed)


@dataclass(frozen=True, kw_only=True, slots=True)
class NoiseLimit:
    noise: TensorNoise
    error: float  # on the L2 norm of the difference
    bias: float | None = None  # on abs(slope - 1)
    max_abs: float | None = None
    gross_error: float = math.inf  # fails even a tensor that is only noise
    spread: float | None = None  # what the controls alone allow
    floor: float = 0.0  # the relative error that passes however close the controls are
    change: float | None = None  # the L2 norm of the baseline less its base

    def on_change(self, change: float) -> "NoiseLimit":
        """The floor, which is a share of a tensor, becomes that share of its change."""
        error = self.error if self.spread is None else max(self.spread, self.floor * change)
        return replace(self, error=min(error, self.error), change=change)

    @property
    def relative(self) -> float:
        return relative_to(self.error, self.noise.norm)

    @property
    def judged(self) -> bool:
        """False where zeros, or unrelated values, would pass."""
        return self.relative < 1

    def excess(self, gap: TensorGap) -> Excess:
        """A shown L2 error comes first, since it is the plainest to read."""
        if not self.judged or not gap.norm:
            return Excess("L2 error", gap.error, self.error if self.judged else self.gross_error)
        relative = gap.error / gap.norm
        figures = [Excess("relative L2 error", relative, self.relative)]
        if self.change:
            figures = [
                Excess(
                    "L2 error over the change from the base",
                    gap.error / self.change,
                    self.error / self.change,
                )
            ]
        if figures[0].ratio > 1:
            return figures[0]
        if self.bias is not None and gap.slope is not None:
            by_chance = _CHANCE * relative / math.sqrt(gap.elements)
            # Noise that turns a tensor without stretching it lowers the slope by half of this.
            allowed = max(self.bias, by_chance) + relative**2
            figures.append(Excess("slope off 1 by", abs(gap.slope - 1), allowed))
        if self.max_abs is not None and gap.max_abs is not None:
            figures.append(Excess("largest gap", gap.max_abs, self.max_abs))
        return max(figures, key=lambda figure: figure.ratio)


def tensor_limits(
    tensors: Sequence[TensorNoise], controls: int, policy: NoisePolicy
) -> dict[TensorKey, NoiseLimit]:
    return {each.noise.key: _limit(each, controls, policy) for each in in_context(tensors)}


def _limit(context: InContext, controls: int, policy: NoisePolicy) -> NoiseLimit:
    noise, peers = context.noise, context.peers
    margin = margin_for(peers.level, controls, policy)
    multiplier = policy.multiplier or margin.multiplier * _scatter(noise)
    peer_size = peers.rms * math.sqrt(noise.elements)
    if noise.integer or not noise.norm:
        # An update of zero may be one that its weight was too coarse to take.
        error = max(multiplier * noise.error, _ROUNDINGS * context.rounding)
        gross_error = _GROSS * max(error, peer_size) if noise.error else error
        return NoiseLimit(noise=noise, error=error, gross_error=gross_error)
    floor = margin.floor
    if not noise.error and noise.elements >= _MANY_ELEMENTS and policy.floor is None:
        floor = min(floor, FLOAT32_FLOOR)  # a constant, such as an input or a buffer
    least = max(floor * noise.norm, _ROUNDINGS * context.rounding)
    if _is_gradient(noise) and noise.error and policy.floor is None:
        # Another layout sums rounded parts that may cancel. No control of one layout shows that.
        least = max(least, min(_PARTIAL_SUMS * peers.level, _HIGHEST_FLOOR) * noise.norm)
    jump = margin.jumps * peers.jump_for(noise)
    spread = math.hypot(multiplier * noise.error, jump)
    error = max(spread, least)
    max_abs = None
    if noise.max_abs is not None:
        # One large element may hold a whole floor's worth of error.
        max_abs = max(_ELEMENT_MARGIN * max(multiplier * noise.max_abs, jump), least)
    return NoiseLimit(
        noise=noise,
        error=error,
        bias=_bias_limit(context, multiplier, floor),
        max_abs=max_abs,
        gross_error=_gross_error(error, peer_size),
        spread=spread,
        floor=floor,
    )


def _gross_error(limit: float, peer: float) -> float:
    """Far above a tensor's own noise, and either visible beside a peer or dwarfing it."""
    visible = max(_GROSS**2 * limit, peer / _GROSS**2)
    return min(visible, _GROSS * max(limit, peer))


def _scatter(noise: TensorNoise) -> float:
    """How much more this tensor's error varies from run to run than a large tensor's."""
    draws = min(noise.elements, noise.samples or noise.elements)
    moment = _MOMENT_MARGIN if noise.group.startswith(OPTIMIZER_STATE) else 1.0
    return moment * math.sqrt(1 + _FEW_ELEMENTS / draws)


def _is_gradient(noise: TensorNoise) -> bool:
    return noise.stage in _GRADIENT_STAGES or noise.group.startswith(OPTIMIZER_STATE)


def _bias_limit(context: InContext, multiplier: float, floor: float) -> float | None:
    noise = context.noise
    if noise.bias is None:
        return None
    expected = context.peers.coherence * noise.relative / math.sqrt(noise.elements)
    # A constant in a low precision can scale a whole activation or gradient, but not a weight.
    is_weight = noise.stage in WEIGHT_STAGES and not _is_gradient(noise)
    least = min(floor, FLOAT32_FLOOR) if is_weight else floor
    return max(
        _SLOPE_MARGIN * multiplier * max(noise.bias, expected),
        least,
        _ROUNDINGS * context.rounding / noise.norm,
    )
