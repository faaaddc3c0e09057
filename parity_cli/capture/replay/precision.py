"""How exact each module is in its own 16-bit dtype, against the baseline in float32."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from parity_cli.capture.replay.calls import Gap, Port
from parity_cli.capture.replay.layouts import as_real
from parity_cli.capture.replay.replaying import Replay
from parity_cli.capture.replay.session import Session
from parity_cli.capture.replay.staging import Side

NOTABLE_RATIO = 3.0
_STANDARD_ERRORS = 6
_FEWEST_CLUSTERS = 16


class Reading(NamedTuple):
    error: float
    slope: float = 0.0  # the mean relative error, with its sign
    slope_error: float = math.inf


@dataclass(frozen=True)
class Exactness:
    gap: Gap  # of the replay in float32
    baseline: float  # at least what one rounding costs
    candidate: float
    baseline_l2: float
    slope: float
    slope_limit: float

    @property
    def ratio(self) -> float:
        return self.candidate / self.baseline if math.isfinite(self.candidate) else math.inf

    @property
    def biased(self) -> bool:
        return abs(self.slope) > self.slope_limit


def _reading(true: Tensor, found: Tensor) -> Reading:
    """By token, so that a few huge activations cannot hide the error of all the others."""
    true, found = as_real(true), as_real(found.to(true.device))
    width = true.shape[-1] if true.dim() else 1
    true, found = true.reshape(-1, width), found.reshape(-1, width)
    if not true.sum().abs() < 1e30:
        masked = ~(true.abs() < 1e9)
        true, found = true.masked_fill(masked, 0), found.masked_fill(masked, 0)
    error, sizes = found - true, true.norm(dim=1)
    if not sizes.any():
        return Reading(0.0)
    relative = error.norm(dim=1) / sizes.clamp(min=float(sizes.mean()) / 100)
    rms = float(relative.square().mean().sqrt())
    if min(true.shape) < _FEWEST_CLUSTERS:
        return Reading(rms)
    typical = true.abs().mean(1, keepdim=True).clamp(min=1e-30)
    true = true / typical
    weight = true / (true.square() + 1)
    error, true = error.div_(typical).mul_(weight), true.mul_(weight)
    total = float(true.sum())
    slope = float(error.sum()) / total
    spread = max(float((error.sum(axis) - slope * true.sum(axis)).norm()) for axis in (0, 1))
    return Reading(rms, slope, spread / total)


def _readings(
    session: Session, side: Side, replay: Replay, dtype: torch.dtype
) -> dict[object, tuple[Reading, float]]:
    found: dict[object, Reading] = {}

    def inspect(gap: Gap, true: Tensor, value: Tensor) -> None:
        found[gap.key] = _reading(true, value) if gap.distance.l2 else Reading(0.0)

    gaps = session.rerun(side, replay, dtype, inspect).gaps
    return {gap.key: (found.get(gap.key, Reading(gap.error)), gap.error) for gap in gaps}


def measure(session: Session, replay: Replay, dtype: torch.dtype) -> dict[object, Exactness]:
    """By the key of each gap. A wider baseline is cast to `dtype`, to have a yardstick."""
    ours = _readings(session, session.baseline, replay, dtype)
    theirs = _readings(session, session.candidate, replay, session.candidate.narrow or dtype)
    rounding = torch.finfo(dtype).eps / 4
    gaps = [gap for gap in replay.gaps if gap.forced and gap.key in ours and gap.key in theirs]

    def role(gap: Gap) -> object:
        return gap.at.role(gap.backward) if isinstance(gap.at, Port) else None

    slopes = defaultdict(list)
    for gap in gaps:
        slopes[role(gap)].append(ours[gap.key][0].slope)
    usual = {key: math.hypot(*found) / math.sqrt(len(found)) for key, found in slopes.items()}
    measured = {}
    for gap in gaps:
        (first, l2), (second, _) = ours[gap.key], theirs[gap.key]
        by_chance = _STANDARD_ERRORS * second.slope_error + 2 * abs(first.slope)
        limit = max(by_chance, 5 * usual[role(gap)], rounding / 4)
        if math.isfinite(first.error) and math.isfinite(l2):
            errors = max(first.error, rounding), second.error, max(l2, rounding)
            measured[gap.key] = Exactness(gap, *errors, second.slope, limit)
    return measured
