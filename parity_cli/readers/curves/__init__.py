"""Scalar curves from the files that training tools write: one module for each format."""

from __future__ import annotations

from parity_cli.model.curves import CurveSet
from parity_cli.model.source import Location
from parity_cli.readers.curves.discovery import Source, find_curves

__all__ = ["Source", "find_curves", "read_curves"]


def read_curves(
    location: Location,
    run: str | None = None,
    pattern: str | None = None,
    wanted: tuple[str, ...] | None = None,
) -> CurveSet:
    """Every scalar of the run in a file or directory.

    `run` chooses among several runs, and `pattern` is a regex with named groups for a log.
    Given `wanted`, a wide source only lists the scalars that are not named and have no role.
    Damage that leaves something to read is in `problems`; anything worse raises EvidenceError.
    """
    from parity_cli.readers.curves.reading import read_chosen_run  # NumPy is slow to import

    return read_chosen_run(location, run, pattern, wanted)
