"""The base of every policy table."""

from typing import Annotated

from msgspec import Meta, Struct

# The upper bound refuses infinity, and either bound refuses NaN.
Bound = Annotated[float, Meta(ge=0, le=1.7e308)]


class Section(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Unknown keys are usage errors. Raise ValueError in `__post_init__` for other faults."""
