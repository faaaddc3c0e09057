"""`recording.json`: what a Recorder was asked to record, and whether it finished."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

RECORDING_FILE = "recording.json"
RECORDING_VERSION = 1
Size = Annotated[int, Meta(ge=1, le=2**31)]


class Control(Struct, frozen=True, kw_only=True):
    """Every weight was multiplied by 1 + U(-epsilon, epsilon) before the first step."""

    seed: int
    epsilon: float


class OptimizerSettings(Struct, frozen=True, kw_only=True):
    kind: str  # the class name
    groups: list[dict[str, Any]]  # each group's settings; `params` holds parameter names


class DropoutRates(Struct, frozen=True, kw_only=True):
    """The rates that dropout would have had, where it was turned off."""

    changes: list[tuple[int, list[float]]] = []  # from this step on, those of a forward pass
    traced: list[float] = []  # inside compiled code, in no order
    scaled: bool = False  # each multiplied by 1 - rate instead, so the values show its place

    def at(self, step: int) -> list[float]:
        return next((rates for since, rates in reversed(self.changes) if since <= step), [])

    @property
    def distinct(self) -> list[float]:
        return sorted({*self.traced, *(rate for _, rates in self.changes for rate in rates)})


class Recording(Struct, frozen=True, kw_only=True):
    format_version: int = RECORDING_VERSION
    # A killed run stays "running". A run that raised is "failed".
    status: Literal["running", "failed", "complete"]
    first_step: int = 1
    last_step: int | None = None  # known once the run has ended
    probe_rows: int = 0  # likewise
    world_size: Size = 1
    data_parallel_size: Size = 1
    stages: list[str] = []  # the probe stages that were asked for
    names: list[str] = []  # the globs that were asked for; empty for every name
    control: Control | None = None
    optimizers: list[OptimizerSettings] = []
    tied: list[list[str]] = []  # names of one and the same parameter
    compiled: list[str] = []  # modules whose inner outputs could not be recorded
    dropout: DropoutRates | None = None


class InputIdentity(Struct, frozen=True, kw_only=True):
    rank_count: int | None = None
    micro_steps: Any = None
    tokens: Any = None  # padding included
    distinct_rank_batches: int | None = None
    # Unlike the input hash, it tells which rows of these fields make one sample.
    samples_sha256: str | None = None
    sample_fields: list[str] | None = None  # None where the micro-batches disagree on them
    fields: dict[str, str] = {}  # a digest of each, to name those that differ

    @property
    def repeats_ranks(self) -> bool:
        """Whether ranks that should hold distinct samples hold the same ones."""
        return 0 < (self.distinct_rank_batches or 0) < (self.rank_count or 0)


class StepIdentity(Struct, frozen=True, kw_only=True):
    """The part of a metrics row that the curves check leaves alone."""

    step: int | float | None = None
    input_identity: InputIdentity | None = None
    rng_sha256: str | None = None  # as the step ends
    step_skipped: bool | None = None
