"""The curves of one run, and of two runs side by side."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from parity_cli.model.curves import CurveSet
from parity_cli.model.errors import EvidenceError
from parity_cli.model.examined import Examined
from parity_cli.model.place import Stage

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Steps: TypeAlias = NDArray[np.int64]
    Values: TypeAlias = NDArray[np.float64]
    Mask: TypeAlias = NDArray[np.bool_]
    Hashes: TypeAlias = NDArray[np.bytes_]
else:  # finding evidence must not wait for NumPy's import
    Steps = Values = Mask = Hashes = Any

LOSS, GRAD_NORM, POST_CLIP_NORM, LR = "loss", "grad_norm", "grad_norm_post_clip", "lr"
TRAINING_ROLES = (LOSS, GRAD_NORM, POST_CLIP_NORM, LR)
# The global norm exists only once gradients are reduced, so that is the last stage it blames.
STAGE_OF_ROLE = {
    LOSS: Stage.LOSS,
    GRAD_NORM: Stage.REDUCTION,
    POST_CLIP_NORM: Stage.CLIP,
    LR: Stage.OPTIMIZER,
}
SKIPPED = "number of skipped iterations"  # as Megatron-LM prints it
STEP_TIME = "step_time_seconds"
TOKEN_RATE, SAMPLE_RATE = "tokens_per_second", "samples_per_second"
ALLOCATED, RESERVED = "peak_memory_allocated_bytes", "peak_memory_reserved_bytes"
MEMORY_ROLES = (ALLOCATED, RESERVED)
PERFORMANCE_ROLES = (STEP_TIME, TOKEN_RATE, SAMPLE_RATE, *MEMORY_ROLES)


def role_of(name: str) -> str:
    """`lr[1]`, the rate of a further parameter group, is an `lr`."""
    return name.partition("[")[0]


class CaseRows(Struct, frozen=True):
    """Every step that case evidence has a row for, sorted, and the identity of its batch."""

    steps: Steps
    hashes: Hashes  # empty where the row does not tell
    skipped: Steps  # where a loss scaler overflowed, so the step has no norms and no update


class RunCurves(Struct, frozen=True):
    """A run's scalars. The learning rates of further groups have the roles lr[1], lr[2], …"""

    scalars: CurveSet
    rows: CaseRows | None = None  # None: not case evidence, so its inputs are unknown
    unread: tuple[str, ...] = ()  # further scalars that the source holds


class AlignedCurve(Struct, frozen=True, kw_only=True):
    """One scalar at the steps that both runs have, numbered as the baseline numbers them."""

    name: str  # its role, else the baseline's key
    steps: Steps
    baseline: Values
    candidate: Values
    rounding: Values  # the gap that storage alone can cause

    def where(self, chosen: Mask) -> AlignedCurve:
        if chosen.all():
            return self
        return replace(
            self,
            steps=self.steps[chosen],
            baseline=self.baseline[chosen],
            candidate=self.candidate[chosen],
            rounding=self.rounding[chosen],
        )


@dataclass(frozen=True)
class CurveEvidence(Examined):
    """What the curves check saw, for diagnosis."""

    baseline: RunCurves
    candidate: RunCurves  # with --step-offset applied
    aligned: dict[str, AlignedCurve]  # by name; non-finite values included
    inputs_part_at: int | None  # the first step whose batches are known to differ


class Timings(Struct, frozen=True):
    """The performance figures of one run, row by row as they were logged."""

    format: str
    # Role -> (steps, values in the role's unit). A row without the figure holds NaN.
    series: dict[str, tuple[Steps, Values]]
    problems: list[EvidenceError]
    # Roles that have no warm-up to drop: peaks, and a figure logged once for the whole run.
    whole_run: tuple[str, ...] = MEMORY_ROLES
