"""Two checkpoints of one model mostly have the very same headers, which are parsed once."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

Parsed = TypeVar("Parsed")

_MOST_BYTES = 64 << 20
_parsed: dict[tuple[Hashable, ...], Any] = {}
_held_bytes = 0


def parsed_once(parse: Callable[[], Parsed], header: bytes | str, *context: Hashable) -> Parsed:
    """What `parse` gave before for this header and context. Callers must not change it."""
    global _held_bytes
    key = (header, *context)
    if (parsed := _parsed.get(key)) is None:
        parsed = parse()
        if _held_bytes + len(header) <= _MOST_BYTES:
            _parsed[key], _held_bytes = parsed, _held_bytes + len(header)
    return cast(Parsed, parsed)


def forget_headers() -> None:
    """Once both sides are read, to free their memory."""
    global _held_bytes
    _parsed.clear()
    _held_bytes = 0
