"""The protocol buffer wire format: enough to pick a few fields, and to know where they lie."""

from collections.abc import Iterator
from typing import NamedTuple

VARINT, FIXED64, SIZED, FIXED32 = 0, 1, 2, 5


class Malformed(ValueError):
    """The bytes are not a message."""


class Field(NamedTuple):
    number: int
    wire_type: int
    start: int  # of the value
    end: int


def varint(data: bytes, start: int) -> tuple[int, int]:
    """A number, and where it ends."""
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise Malformed


def int64(data: bytes, start: int) -> int:
    value = varint(data, start)[0] & (1 << 64) - 1
    return value - (value >> 63 << 64)


def fields(data: bytes, within: Field | None = None) -> Iterator[Field]:
    """The fields of a whole message, or of one nested in it."""
    position, limit = (within.start, within.end) if within else (0, len(data))
    while position < limit:
        key, start = varint(data, position)
        wire_type = key & 7
        if wire_type == VARINT:
            position = varint(data, start)[1]
        elif wire_type == SIZED:
            size, start = varint(data, start)
            position = start + size
        elif wire_type in (FIXED64, FIXED32):
            position = start + (8 if wire_type == FIXED64 else 4)
        else:
            raise Malformed
        if position > limit:
            raise Malformed
        yield Field(key >> 3, wire_type, start, position)


def nested(data: bytes, number: int, within: Field | None = None) -> list[Field]:
    """The messages or strings in the field with this number."""
    return [f for f in fields(data, within) if f.number == number and f.wire_type == SIZED]


def text(data: bytes, field: Field) -> str:
    return data[field.start : field.end].decode(errors="backslashreplace")
