"""What the rest of a run tells about one tensor's noise.

A few controls say little about a small tensor, and may miss a rare event in it. So each tensor
also draws on nearby steps, and on its peers: the tensors of the same group, stage and step.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import median

import numpy as np
from msgspec.structs import replace

from parity_cli.model.place import Stage
from parity_cli.model.probes import BUFFER, OPTIMIZER_STATE, UPDATE, WEIGHT_AFTER
from parity_cli.noise.blips import credited, without_blips
from parity_cli.noise.record import TensorNoise

ONLY_NOISE = 0.25  # relative error from which a tensor says nothing about its peers
WEIGHT_STAGES = (Stage.START, Stage.OPTIMIZER, Stage.CHECKPOINT)
_STEPS_BACK = 2
_SHARE_AHEAD = 0.25
_MOST_AHEAD = 8
_ALL_JUMPS = 0.75  # relative error of a tensor whose true gradient is zero throughout
_SAME_UNIT = 4  # a jump of more typical elements than this belongs to another kind of tensor
_BLIP = 100.0  # times what other steps, or other peers, show
_STRETCHED, _MANY_ELEMENTS = 2.0**-6, 64  # a slope this far from 1, over so many elements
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


def without_stretch(noise: TensorNoise) -> TensorNoise:
    """Noise turns a large tensor. An error that only stretches one is a bias, even in one run."""
    stretch, relative = noise.bias or 0.0, noise.relative
    if stretch < max(_STRETCHED, 0.95 * relative) or noise.elements < _MANY_ELEMENTS:
        return noise
    if (noise.max_abs or 0.0) > noise.error / 3:  # a few elements hold it, so it is one draw
        return noise
    rest = math.sqrt(max((relative - stretch) * (relative + stretch), 0.0))
    share = rest / relative if relative else 0.0
    largest = noise.max_abs and noise.max_abs * share
    return replace(noise, error=noise.error * share, bias=0.0, max_abs=largest)


def _over_nearby_steps(tensors: Iterable[TensorNoise]) -> Iterator[TensorNoise]:
    histories = defaultdict(list)
    for noise in tensors:
        if noise.step is None or not noise.norm:
            yield noise
        else:
            histories[noise.group, noise.name].append(noise)
    for (group, _), history in histories.items():
        lasting = list if group == UPDATE else _lasting  # Adam's jumps come and go
        history.sort(key=lambda noise: noise.step or 0)
        errors = lasting([noise.relative for noise in history])
        biases = lasting([noise.bias or 0.0 for noise in history])
        gaps = lasting([(noise.max_abs or 0.0) / noise.norm for noise in history])
        for index, noise in enumerate(history):
            ahead = min(int((index + 1) * _SHARE_AHEAD), _MOST_AHEAD)
            nearby = slice(max(index - _STEPS_BACK, 0), index + ahead + 1)
            yield replace(
                noise,
                error=max(max(errors[nearby]), noise.relative) * noise.norm,
                bias=None if noise.bias is None else max(*biases[nearby], noise.bias),
                max_abs=None
                if noise.max_abs is None
                else max(max(gaps[nearby]) * noise.norm, noise.max_abs),
            )


def _lasting(series: list[float]) -> list[float]:
    if max(series) <= _BLIP * min(series):
        return series
    return list(without_blips(np.array(series), _BLIP).tolist())


def _largest_shared(jumps: Iterable[float]) -> float:
    """A jump that dwarfs every other is a blip of one tensor, which says nothing of its peers."""
    *_, second, largest = sorted([0.0, 0.0, *jumps])
    return largest if largest <= _BLIP * second else float(credited(largest, second, _BLIP))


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
    by_step = defaultdict(list)
    for update in updates:
        by_step[update.step or 0].append(_jump(update))
    steps = sorted(by_step)
    largest = accumulate((_largest_shared(by_step[step]) for step in steps), max)
    return dict(zip(steps, largest, strict=True))


def _peers(family: Sequence[TensorNoise], inherited_jump: float) -> Peers:
    noisy = [noise for noise in family if 0 < noise.relative < ONLY_NOISE and not noise.integer]
    coherences = [n.bias * math.sqrt(n.elements) / n.relative for n in noisy if n.bias is not None]
    jumps = [(_jump(noise), noise.rms) for noise in family if noise.rms]
    return Peers(
        level=median([noise.relative for noise in noisy] or [0.0]),
        rms=median(noise.rms for noise in noisy or family),
        coherence=max(median(coherences or [1.0]), 1.0),
        largest_jump=max(inherited_jump, _largest_shared(jump for jump, _ in jumps)),
        relative_jump=max((jump / rms for jump, rms in jumps), default=0.0),
    )
