"""Probes: what a run recorded about its tensors at each step and stage."""

import struct
from array import array
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from functools import lru_cache

from msgspec import Struct

from parity_cli.model.errors import EvidenceError
from parity_cli.model.examined import Examined
from parity_cli.model.place import Place, Stage
from parity_cli.model.recording import Recording

WEIGHT_BEFORE = "model_before"
BUFFER = "buffer"
ACTIVATION = "activation"
ACTIVATION_GRAD = "activation_grad"
GRAD_BEFORE_CLIP = "main_grad_before_clip"
GRAD_AFTER_CLIP = "main_grad_after_clip"
UPDATE = "update"
WEIGHT_AFTER = "main_after_optimizer"
OPTIMIZER_STATE = "optimizer_state"
BUFFER_AFTER = "buffer_after"
BUFFER_STAGES = (BUFFER, BUFFER_AFTER)
ACTIVATION_STAGES = (ACTIVATION, ACTIVATION_GRAD)
SKETCH_LENGTH = 256
PACKED_SKETCH = struct.Struct(f"<{SKETCH_LENGTH}d")
# The evidence's own stages, in execution order.
PROBE_STAGES = {
    WEIGHT_BEFORE: Stage.START,
    "main_before": Stage.START,
    BUFFER: Stage.START,
    ACTIVATION: Stage.FORWARD,
    ACTIVATION_GRAD: Stage.BACKWARD,
    GRAD_BEFORE_CLIP: Stage.BACKWARD,
    GRAD_AFTER_CLIP: Stage.CLIP,
    UPDATE: Stage.OPTIMIZER,
    WEIGHT_AFTER: Stage.OPTIMIZER,
    "model_after_copy_back": Stage.OPTIMIZER,
    OPTIMIZER_STATE: Stage.OPTIMIZER,
    BUFFER_AFTER: Stage.OPTIMIZER,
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


class Recorded(Struct, frozen=True, gc=False):
    """What parity's Recorder keeps of a tensor, beyond what case evidence has."""

    checksum: str | None  # equal if and only if the values are, under any sharding
    sketch: bytes | None  # packed, see numerics.sketch; absent where there are values
    zeros: int
    infinities: int  # they count as zero in every other figure
    precision_bits: int | None  # the longest significand: at most 8 fits bfloat16
    indexing: str | None  # how elements were placed, where not by their index in the whole
    scale: int  # activation gradients: the number of ranks whose losses were averaged later
    micro_batches: int  # activations: forward passes on one rank
    flattened_calls: int  # activations with one axis for samples and positions: calls on all ranks
    drifted_ranks: tuple[int, ...]  # whose replica differs from the lowest rank's
    drift: float | None  # their largest relative L2 distance from it
    diagonal: float | None = None  # the sum of t[i, i, ...], where the first two axes are as long
    draws: int = 0  # activations: a key of the random state, once the forward pass has changed it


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
    recorded: Recorded | None = None

    def differs_by_hash(self, other: "Summary") -> bool:
        """A hash changes with the sharding, so it speaks only where that is the same."""
        known = bool(self.sha256 and other.sha256)
        return known and self.sha256 != other.sha256 and self.form.sharding == other.form.sharding

    def differs_in_length(self, other: "Summary") -> bool:
        """Whether both list their values, and not as many."""
        ours, theirs = self.values, other.values
        return ours is not None and theirs is not None and len(ours) != len(theirs)

    def lines_up_with(self, other: "Summary") -> bool:
        """False where the Recorder could not place both tensors' elements alike."""
        ours = self.recorded and self.recorded.indexing
        theirs = other.recorded and other.recorded.indexing
        return ours == theirs and (ours is None or self.form.shape == other.form.shape)


class Probe(Struct, frozen=True, gc=False):
    """One rank's row: a tensor, or the states that the optimizer keeps for a parameter."""

    content: Summary | dict[str, Summary]
    exact_hash: bool
    rank: int
    file: str
    line: int
    order: int | None = None  # in which the step made it


ProbeRows = dict[ProbeKey, tuple[Probe, ...]]  # lowest rank first
_Orders = dict[tuple[str, str], int | None]  # by stage and name


class RowsByStep(Mapping[ProbeKey, tuple[Probe, ...]]):
    """Rows that are read when their step is asked for. Of most steps it keeps only the keys."""

    def __init__(self, steps: list[int], read: Callable[[int], ProbeRows]) -> None:
        self.steps = steps
        self._read = read
        self._orders: dict[int, _Orders | None] = dict.fromkeys(steps)
        self._shared: tuple[list[tuple[str, str, int | None]], _Orders] = [], {}
        self.at = lru_cache(maxsize=2)(self._at)

    def _at(self, step: int) -> ProbeRows:
        if step not in self._orders:
            return {}
        rows = self._read(step)
        if self._orders[step] is None:
            listed = [(key[1], key[2], own[0].order) for key, own in rows.items()]
            if listed != self._shared[0]:  # most steps are like the one before
                self._shared = listed, {(stage, name): order for stage, name, order in listed}
            self._orders[step] = self._shared[1]
        return rows

    def with_values(self, read: Callable[[int], ProbeRows]) -> "RowsByStep":
        """Other rows under the same keys. `read` must ask this one for the step."""
        twin = copy(self)
        twin.at = lru_cache(maxsize=2)(read)
        return twin

    def orders(self, step: int) -> _Orders:
        if self._orders.get(step, {}) is None:
            self.at(step)
        return self._orders.get(step) or {}

    def __getitem__(self, key: ProbeKey) -> tuple[Probe, ...]:
        if key not in self:
            raise KeyError(key)
        return self.at(key[0])[key]

    def __contains__(self, key: object) -> bool:
        return isinstance(key, tuple) and key[1:] in self.orders(key[0])

    def __iter__(self) -> Iterator[ProbeKey]:
        return ((step, *rest) for step in self.steps for rest in self.orders(step))

    def __len__(self) -> int:
        return sum(len(self.orders(step)) for step in self.steps)

    def __bool__(self) -> bool:
        return bool(self.steps)


class ProbeSet(Struct, frozen=True, kw_only=True):
    label: str
    probes: ProbeRows | RowsByStep
    ranks: frozenset[int] = frozenset()  # those that have a row
    replaced: int = 0  # rows that a later row of the same rank and key replaced
    problems: list[EvidenceError] = []
    recording: Recording | None = None
    divided_by: dict[int, float] = {}  # step -> the factor taken out of its activation gradients

    @property
    def steps(self) -> set[int]:
        if isinstance(self.probes, RowsByStep):
            return set(self.probes.steps)
        return {step for step, _, _ in self.probes}

    def at(self, step: int) -> ProbeRows:
        if isinstance(self.probes, RowsByStep):
            return self.probes.at(step)
        return {key: rows for key, rows in self.probes.items() if key[0] == step}

    def keys_at(self, step: int) -> list[ProbeKey]:
        """Without reading the step's rows again."""
        if isinstance(self.probes, RowsByStep):
            return [(step, *rest) for rest in self.probes.orders(step)]
        return [key for key in self.probes if key[0] == step]

    def order_of(self, key: ProbeKey) -> int | None:
        if isinstance(self.probes, RowsByStep):
            return self.probes.orders(key[0]).get(key[1:])
        return self.probes[key][0].order if key in self.probes else None

    def summary(self, step: int, stage: str, name: str) -> Summary | None:
        """The lowest rank's."""
        rows = self.probes.get((step, stage, name))
        return rows[0].content if rows and isinstance(rows[0].content, Summary) else None


@dataclass(frozen=True)
class ProbeEvidence(Examined):
    """The candidate's activation gradients are already on the baseline's scale."""

    baseline: ProbeSet
    candidate: ProbeSet


def module_of(activation: str) -> str:
    """An activation is named `module`, with `#2` for a second call and `:key` for more outputs."""
    return activation.partition(":")[0].partition("#")[0]


def place_of(key: ProbeKey, *runs: ProbeSet) -> Place:
    """The first of `runs` that knows the probe's order within its step tells it."""
    step, stage, name = key
    row = (step, stage, name.rpartition(".")[0]) if stage == OPTIMIZER_STATE else key
    orders = (run.order_of(row) for run in runs)
    order = next((order for order in orders if order is not None), _ORDER.get(stage))
    return Place(step=step, stage=PROBE_STAGES.get(stage), name=name, probe=stage, order=order)
