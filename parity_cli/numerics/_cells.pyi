from typing import Any

def of_json(line: bytes, joints: tuple[bytes, ...], kept: bytes, /) -> list[bytes] | None:
    """The kept scalars, if the line is `joints` with a scalar between each two, and numbers."""

def of_csv(
    text: str, start: int, delimiter: str, kept: bytes, /
) -> tuple[int, int, str, bytes, list[str]] | None:
    """The fields of `Skimmed`, for the plain rows from `start` on that are filled alike."""

def column(rows: list[Any], name: str, /) -> bytes | list[Any]:
    """That attribute of each row: packed as doubles, where all are floats or integers."""
