"""Positions in a run, and their order in time."""

import math
from enum import StrEnum

from msgspec import Struct


class Stage(StrEnum):
    """The parts of a training step, in execution order."""

    START = "start"  # the weights and state that a step begins with
    DATA = "data"
    FORWARD = "forward"
    LOSS = "loss"
    BACKWARD = "backward"
    REDUCTION = "reduction"
    CLIP = "clip"
    OPTIMIZER = "optimizer"
    CHECKPOINT = "checkpoint"  # saved weights and state


_STAGE_ORDER = {stage: position for position, stage in enumerate(Stage)}
_UNKNOWN_STAGE = _STAGE_ORDER[Stage.CHECKPOINT] - 0.5

Moment = tuple[float, float, float]


class Place(Struct, frozen=True, kw_only=True, gc=False):
    """Where something was observed. What the evidence does not tell is None."""

    step: int | None = None
    stage: Stage | None = None
    name: str | None = None
    probe: str | None = None  # the evidence's own word for the stage: main_grad_before_clip
    rank: int | None = None
    order: int | None = None  # position within the stage; lower ran earlier

    @property
    def moment(self) -> Moment:
        """Sorts places by time. What is unknown comes last, except for saved state."""
        return (
            math.inf if self.step is None else self.step,
            _UNKNOWN_STAGE if self.stage is None else _STAGE_ORDER[self.stage],
            math.inf if self.order is None else self.order,
        )
