"""Which scalars of a wide source need their values read. The others are only listed."""

from functools import lru_cache

import numpy as np
from msgspec.structs import replace

from parity_cli.model.curves import Curve
from parity_cli.model.run_curves import SKIPPED
from parity_cli.readers.curves import names
from parity_cli.readers.curves.roles import names_performance

WIDE = 64  # scalars: up to so many, all are read
Wanted = tuple[str, ...] | None  # as users spell them, besides those with a role. None: all
# Words of the columns that place, label or time a row.
_TELLING = frozenset({"epoch", "run", "rank", "mem", "memory", "time", "value", "sha"})


@lru_cache(maxsize=1 << 16)
def is_needed(key: str, wanted: tuple[str, ...]) -> bool:
    """A wanted name may have a run's name before it, and a key may too."""
    own = key.rpartition(names.RUN_SEPARATOR)[2]
    return (
        any(f" {names.plain(name)}".endswith(f" {names.plain(own)}") for name in wanted)
        or not names.words(own)
        or not _TELLING.isdisjoint(names.words(own))
        or own == SKIPPED
        or names.may_count_steps(key)
        or bool(names.step_keys([key]))
        or any(names.names_a_role(name) or names_performance(name) for name in {key, own})
    )


def only_listed(curve: Curve) -> Curve:
    """Its values are NaN, so that no comparison of them could pass."""
    return replace(curve, values=np.broadcast_to(np.nan, len(curve.steps)), passes=())
