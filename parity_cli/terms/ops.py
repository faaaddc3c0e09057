"""The `[ops]` table of a policy."""

from typing import Annotated

from msgspec import Meta

from parity_cli.terms.section import Section


class OpPolicy(Section, frozen=True):
    allow_structure: bool = False  # accept extra or different operators
    ignore_views: bool = False  # leave out views and `detach`, which move no data
    allow_cast: bool = False  # judge tensors of different dtypes by their values
    trust_hashes: bool = False  # take equal DebugMode hashes for equal tensors
    ranks: tuple[Annotated[int, Meta(ge=0)], ...] = ()  # compare and require only these
    context: Annotated[int, Meta(ge=0, le=100)] = 3  # operators shown on each side of a finding
