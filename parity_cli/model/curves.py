"""Scalar curves as readers deliver them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from parity_cli.model.errors import EvidenceError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Precision(Struct, frozen=True):
    """How a format or a whole column rounded its values."""

    kind: Literal["exact", "float32", "decimals", "significant"] = "exact"
    digits: int = 0
    # Only the values suggest it: neither the format nor the way they are printed says so.
    inferred: bool = False


EXACT = Precision()


class Pass(NamedTuple):
    """One climb of the step counter, sorted by step and value. A step may have several values."""

    steps: NDArray[np.int64]
    values: NDArray[np.float64]


class Curve(Struct, frozen=True):
    """One scalar. Steps are sorted and unique, each with the last value that was logged for it."""

    key: str  # as the source spells it
    steps: NDArray[np.int64]
    values: NDArray[np.float64]
    precision: Precision = EXACT
    has_steps: bool = True  # False: `steps` only numbers the rows
    interval_mean: bool = False  # each value is the mean since the previous one
    repeated: int = 0  # earlier values that were replaced
    step_key: str | None = None  # the column that gave the steps, where the source has columns
    null_steps: tuple[int, ...] = ()  # a value was due, and null was stored: it may have been NaN
    named: bool = True  # False: the source has no names, and `key` is only what the format implies
    # Where steps repeat: what each return of the counter replaced, and last the run as it stands.
    passes: tuple[Pass, ...] = ()
    reached: int | None = None  # the run's last step, where its source declares one
    unrun: int = 0  # steps that were planned after `reached`
    epochs: NDArray[np.float64] | None = None  # of each value, by which rows without a step pair
    # Where a step is a count within an epoch: the epoch taken as the first, and the steps in one.
    counted_from: tuple[int, int] | None = None
    keeps_first: bool = False  # the second mean may cover the first step too, as Megatron-LM's does
    origin: int | None = None  # the step before those that the first mean covers, where it is known

    def moved(self, offset: int) -> Curve:
        return replace(
            self,
            steps=self.steps + offset,
            null_steps=tuple(step + offset for step in self.null_steps),
            passes=tuple(Pass(steps + offset, values) for steps, values in self.passes),
            reached=None if self.reached is None else self.reached + offset,
        )


class CurveSet(Struct, frozen=True):
    """Every scalar of one run."""

    label: str
    format: str
    curves: dict[str, Curve]  # by source key
    # Role -> source key. Roles: loss, grad_norm, lr, then lr[1], … for further parameter groups;
    # and for performance step_time_seconds, tokens_per_second, samples_per_second,
    # peak_memory_allocated_bytes and peak_memory_reserved_bytes.
    roles: dict[str, str] = {}
    ambiguous: dict[str, list[str]] = {}  # role -> possible keys
    scales: dict[str, float] = {}  # role -> factor to its unit
    problems: list[EvidenceError] = []
    notes: list[str] = []
    # Set where one file holds several runs and none was chosen; its roles are then ambiguous.
    runs: list[str] = []
    # Where those runs are ranks, or where the ranks of one run differ only in other scalars.
    ranks: dict[str, CurveSet] = {}
    asked_run: str | None = None  # what --run said of this side
    run: str | None = None  # the name that answered to it
    blank: dict[str, str] = {}  # role -> its key, which holds no number
    empty: Sequence[str] = ()  # every key that holds no number, whatever its name
    # Keys of a log that may as well be the training loss as the one that has the role.
    further_losses: Sequence[str] = ()
    # Step -> the identity of its batch, where a table holds the rows of case evidence.
    input_hashes: dict[int, list[object]] = {}

    example: str | None = None  # one line of a log, and what was taken from it

    def keys_for(self, role: str) -> list[str]:
        """The key that has the role, or else those that could."""
        return [self.roles[role]] if role in self.roles else self.ambiguous.get(role, [])
