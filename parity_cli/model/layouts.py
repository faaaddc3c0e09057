"""How a tensor is spread over ranks, and the records of it that saves and loads leave."""

import re
from typing import Annotated

from msgspec import Meta, Struct

from parity_cli.model.errors import EvidenceError

Shape = tuple[Annotated[int, Meta(ge=0)], ...]

_SHORT_FORMS = {"R": "Replicate()", "Replicate": "Replicate()", "S": "Shard"}


class Layout(Struct, frozen=True, gc=False):
    """A plain tensor has empty mesh lists. A field that was not recorded is None."""

    global_shape: Shape | None = None
    local_shape: Shape | None = None
    dtype: str | None = None
    mesh_dim_names: tuple[str | None, ...] | None = None
    mesh_shape: Shape | None = None
    placements: tuple[str, ...] | None = None


def plain_placement(placement: str) -> str:
    """One spelling for `Shard(dim=0)`, `Shard(0)` and `S(0)`."""
    kind, bracket, arguments = placement.replace(" ", "").replace('"', "'").partition("(")
    return _SHORT_FORMS.get(kind, kind) + bracket + re.sub(r"^dim=", "", arguments)


class LayoutEvent(Struct, frozen=True, kw_only=True):
    """One save or load, as every rank recorded it."""

    name: str  # before_save_global_step_3
    step: int | None
    folder: str
    recorded_ranks: frozenset[int]  # those that have a file
    ranks: dict[int, dict[str, Layout]]  # those whose file could be read
    problems: list[EvidenceError] = []
