"""The base of every policy table."""

from msgspec import Struct

from parity_cli.model.numbers import Magnitude

Bound = Magnitude


class Section(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Unknown keys are usage errors. Raise ValueError in `__post_init__` for other faults."""
