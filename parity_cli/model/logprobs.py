"""The log-probabilities that an engine gave the tokens of one sequence."""

from msgspec import Struct

from parity_cli.model.run_curves import Mask, Values


class Scored(Struct, frozen=True, gc=False):
    """`tokens` and `mask` are as long as `values`."""

    values: Values
    tokens: list[int] | list[str] | None = None
    mask: Mask | None = None  # True where a token counts
    id: str | None = None
    padded: bool = False  # a row of an array, whose length tells nothing
    float32: bool = False  # as stored
