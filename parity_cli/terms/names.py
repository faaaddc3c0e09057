"""How names and layouts of the two sides correspond: `[[renames]]` and `[[transforms]]`."""

import re
from typing import Annotated

from msgspec import Meta

from parity_cli.model.errors import UsageError
from parity_cli.model.sides import Role
from parity_cli.terms.section import Section

Size = Annotated[int, Meta(ge=1)]


class Rename(Section, frozen=True):
    """`re.sub(pattern, to, name)`. Without `side`, on whichever side then pairs more names."""

    pattern: str
    to: str
    side: Role | None = None

    def __post_init__(self) -> None:
        try:
            self.apply("")
        except (re.error, IndexError) as error:
            raise ValueError(f"cannot rename {self.pattern!r} to {self.to!r}: {error}") from error

    def apply(self, name: str) -> str:
        return re.sub(self.pattern, self.to, name)


def parse_rename(flag: str) -> Rename:
    """`REGEX=NEW`. The last `=` divides them, since a lookahead holds one too."""
    pattern, _, to = flag.rpartition("=")
    if not pattern:
        raise UsageError(f"--rename takes REGEX=NEW, such as '^model\\.=', not {flag!r}.")
    try:
        return Rename(pattern, to)
    except ValueError as error:
        raise UsageError(f"--rename: {error}.") from error


class Transform(Section, frozen=True):
    """One change to the layout of one side's tensors. Transforms follow renames, in order.

    In the names of `split` and `concatenate`, each `*` stands for what it does in `match`.
    """

    match: str
    side: Role = "candidate"
    transpose: bool = False  # swaps the last two axes
    permute: tuple[int, ...] | None = None
    reshape: tuple[Annotated[int, Meta(ge=-1)], ...] | None = None  # one size may be -1
    trim: Size | None = None  # keeps this many along `axis`
    split: tuple[str, ...] = ()  # `match` becomes these
    concatenate: tuple[str, ...] = ()  # these become `match`
    sizes: tuple[Size, ...] = ()  # of the parts of `split`; equal by default
    axis: int = 0

    def __post_init__(self) -> None:
        changes = (self.transpose, self.permute, self.reshape is not None, self.trim)
        if sum(map(bool, (*changes, self.split, self.concatenate))) != 1:
            raise ValueError(
                "a transform takes exactly one of transpose, permute, reshape, trim, split "
                "and concatenate"
            )
        if self.sizes and len(self.sizes) != len(self.split):
            raise ValueError("sizes needs one number for each name in split")
        parts = (*self.split, *self.concatenate)
        if any(part.count("*") != self.match.count("*") for part in parts):
            raise ValueError("each name needs as many * as match has")
        if len(set(parts)) < len(parts):
            raise ValueError("each part needs a name of its own")
