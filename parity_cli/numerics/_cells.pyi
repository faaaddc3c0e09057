from typing import Any

def of_json(line: bytes, joints: tuple[bytes, ...], kept: bytes, /) -> list[bytes] | None:
    """The kept scalars, if the line is `joints` with a scalar between each two, and numbers."""

def of_csv(line: str, delimiter: str, kept: bytes, /) -> list[Any] | None:
    """A byte for each cell, set where a number was passed over; and then the kept cells."""
