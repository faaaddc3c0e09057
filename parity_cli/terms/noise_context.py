"""What the rest of a run tells about one tensor's noise.

A few controls say little about a small tensor, and may miss a rare event in it. So each tensor
also draws on nearby steps, and on its peers: the tensors of the same group, stage and step.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from msgspec.structs import replace

from parity_cli.model.calibration import TensorNoise
from parity_cli.model.place import Stage
from parity_cli.model.probes import BUFFER, OPTIMIZER_STATE, UPDATE, WEIGHT_AFTER

ONLY_NOISE = 0.25  # relative error from which a tensor says nothing about its peers
WEIGHT_STAGES = (Stage.START, Stage.OPTIMIZER, Stage.CHECKPOINT)
_STEPS_BACK = 2
_SHARE_AHEAD = 0.25
_MOST_AHEAD = 8
_ALL_JUMPS = 0.75  # relative error of a tensor whose true gradient is zero throughout
_SAME_UNIT = 4  # a jump of more typical elements than this belongs to another kind of tensor
_SPACING = {"float64": 2.0**-52, "float16": 2.0**-10, "bfloat16": 2.0**-7}


@dataclass(frozen=True, kw_only=True)
class Peers:
    level: float  # their typical relative error; 0 where none has any
    rms: float  # the size of a typical element
    coherence: float  # their typical bias, in units of what independent errors would give
    # Adam makes a full step of a gradient that is nearly zero, in whichever direction it falls.
    largest_jump: float
    relative_jump: float  # in units of its own tensor's typical element

    def jump_for(self, noise: TensorNoise) -> float:
        if self.largest_jump <= _SAME_UNIT * noise.rms:
            return self.largest_jump
        return min(self.largest_jump, self.relative_jump * noise.rms)


@dataclass(frozen=True, slots=True)
class InContext:
    noise: TensorNoise  # the worst of nearby steps
    peers: Peers
    rounding: float  # for an update: the L2 norm of its weight's last digits


def in_context(tensors: Sequence[TensorNoise]) -> Iterator[InContext]:
    families = defaultdict(list)
    for noise in _over_nearby_steps(tensors):
        families[noise.group, noise.stage, noise.step].append(noise)
    weights = {(noise.step, noise.name): noise for noise in tensors if noise.group == WEIGHT_AFTER}
    jumps = _update_jumps(noise for noise in tensors if noise.group == UPDATE)
    for (group, stage, step), family in families.items():
        # A sketch of a weight does not show the jump that its latest update made.
        latest = (step or 0) - (stage is Stage.START)
        is_weight = _can_jump(family[0]) and group != UPDATE
        peers = _peers(family, jumps.get(latest, 0.0) if is_weight else 0.0)
        for noise in family:
            weight = weights.get((step, noise.name)) if group == UPDATE else None
            rounding = weight.norm * _SPACING.get(weight.dtype or "", 2.0**-23) if weight else 0.0
            yield InContext(noise, peers, rounding)


def _over_nearby_steps(tensors: Iterable[TensorNoise]) -> Iterator[TensorNoise]:
    histories = defaultdict(list)
    for noise in tensors:
        if noise.step is None or not noise.norm:
            yield noise
        else:
            histories[noise.group, noise.name].append(noise)
    for history in histories.values():
        history.sort(key=lambda noise: noise.step or 0)
        errors = [noise.relative for noise in history]
        biases = [noise.bias or 0.0 for noise in history]
        gaps = [(noise.max_abs or 0.0) / noise.norm for noise in history]
        for index, noise in enumerate(history):
            ahead = min(int((index + 1) * _SHARE_AHEAD), _MOST_AHEAD)
            nearby = slice(max(index - _STEPS_BACK, 0), index + ahead + 1)
            yield replace(
                noise,
                error=max(errors[nearby]) * noise.norm,
                bias=None if noise.bias is None else max(biases[nearby]),
                max_abs=None if noise.max_abs is None else max(gaps[nearby]) * noise.norm,
            )


def _can_jump(noise: TensorNoise) -> bool:
    may_be_weight = noise.stage is None or noise.stage in WEIGHT_STAGES
    return may_be_weight and not noise.group.startswith((OPTIMIZER_STATE, BUFFER))


def _jump(noise: TensorNoise) -> float:
    if noise.relative >= _ALL_JUMPS or noise.integer or not _can_jump(noise):
        return 0.0
    if noise.max_abs is not None:
        return noise.max_abs
    return min(noise.error, 2 * noise.rms) if noise.group == UPDATE else 0.0


def _update_jumps(updates: Iterable[TensorNoise]) -> dict[int, float]:
    """The largest jump up to each step."""
    largest, jumps = 0.0, {}
    for update in sorted(updates, key=lambda update: update.step or 0):
        jumps[update.step or 0] = largest = max(largest, _jump(update))
    return jumps


def _peers(family: Sequence[TensorNoise], inherited_jump: float) -> Peers:
    noisy = [noise for noise in family if 0 < noise.relative < ONLY_NOISE and not noise.integer]
    coherences = [n.bias * math.sqrt(n.elements) / n.relative for n in noisy if n.bias is not None]
    jumps = [(_jump(noise), noise.rms) for noise in family if noise.rms]
    return Peers(
        level=median([noise.relative for noise in noisy] or [0.0]),
        rms=median(noise.rms for noise in noisy or family),
        coherence=max(median(coherences or [1.0]), 1.0),
        largest_jump=max([inherited_jump, *(jump for jump, _ in jumps)]),
        relative_jump=max((jump / rms for jump, rms in jumps), default=0.0),
    )
