"""Probes: what a run recorded about its tensors at each step and stage."""

from array import array

from msgspec import Struct

from parity_cli.model.errors import EvidenceError
from parity_cli.model.place import Place, Stage

OPTIMIZER_STATE = "optimizer_state"
# The evidence's own stages, in execution order.
PROBE_STAGES = {
    "model_before": Stage.START,
    "main_before": Stage.START,
    "main_grad_before_clip": Stage.BACKWARD,
    "main_grad_after_clip": Stage.CLIP,
    "main_after_optimizer": Stage.OPTIMIZER,
    "model_after_copy_back": Stage.OPTIMIZER,
    OPTIMIZER_STATE: Stage.OPTIMIZER,
}
_ORDER = {stage: position for position, stage in enumerate(PROBE_STAGES)}

ProbeKey = tuple[int, str, str]  # step, stage, name
Sharding = tuple[tuple[str | None, int | None, str], ...]  # mesh axis, its size, placement


class Form(Struct, frozen=True, gc=False):
    """What a tensor is apart from its values. What was not recorded is None."""

    shape: tuple[int, ...] | None
    elements: int | None
    dtype: str | None
    sharding: Sharding | None  # the sharded mesh axes only


class Summary(Struct, frozen=True, gc=False):
    """One whole logical tensor."""

    form: Form
    finite: bool | None  # False also where a recorded number is not finite
    l2: float | None
    sum: float | None
    min: float | None
    max: float | None
    values: "array[float] | None"
    sha256: str | None
    replicas_equal: bool | None
    defect: str | None  # why its numbers cannot be used


class Probe(Struct, frozen=True, gc=False):
    """One rank's row: a tensor, or the states that the optimizer keeps for a parameter."""

    content: Summary | dict[str, Summary]
    exact_hash: bool
    rank: int
    file: str
    line: int


class ProbeSet(Struct, frozen=True, kw_only=True):
    label: str
    probes: dict[ProbeKey, tuple[Probe, ...]]  # lowest rank first
    replaced: int = 0  # rows that a later row of the same rank and key replaced
    problems: list[EvidenceError] = []

    @property
    def steps(self) -> set[int]:
        return {step for step, _, _ in self.probes}


def place_of(key: ProbeKey) -> Place:
    step, stage, name = key
    return Place(
        step=step, stage=PROBE_STAGES.get(stage), name=name, probe=stage, order=_ORDER.get(stage)
    )
