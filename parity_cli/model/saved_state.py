"""What a reader knows about the names of a checkpoint, beyond their values."""

from typing import Any, NamedTuple

from msgspec import Struct

# After a weight's name: the copy that the model computes with, where masters are the weights.
TRAINING_COPY = " (training copy)"


class Replica(NamedTuple):
    """A further copy of a tensor or a value, which must equal the first."""

    name: str
    first: object
    copy: object
    file: str  # that holds the copy


class Padding(NamedTuple):
    """Rows that were added to a vocabulary."""

    least: int  # this many rows are certainly real
    stored: int


class SavedState(Struct):
    """Empty for a plain file of tensors."""

    weights: set[str] | None = None  # the parameters and buffers, where the format tells
    tables: set[str] = set()  # top-level keys that hold a dictionary
    settings: dict[str, Any] = {}  # a nested config
    layout: dict[str, Any] = {}  # how the job was spread over ranks
    per_rank: set[str] = set()  # comparable only under the same layout
    # Parts of tensors that could not be made whole, and what they were cut by.
    unjoined: set[str] = set()
    cut_by: dict[str, Any] = {}
    replicas: list[Replica] = []
    padded: dict[str, Padding] = {}
    # The files do not count their ranks, so tensors may end early. No trim may be advised.
    open_ended: bool = False
    is_shard: bool = False  # one rank's file, read alone
