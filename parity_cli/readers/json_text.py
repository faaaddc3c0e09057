"""JSON documents and JSON Lines, with the bare NaN and Infinity that Python writes."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
import orjson

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.readers import limits
from parity_cli.readers.damage import RESTORE
from parity_cli.readers.text import decode, line_blocks, read_text

Row = TypeVar("Row")
MAX_DAMAGED_LINES = 20
# Small enough to stay in cache, and for the allocator to reuse without asking the system.
ROW_BLOCK_BYTES = 1 << 18
_PIECE_BYTES = 1 << 15
# orjson takes twelve times the text in memory, and crashes where that runs out.
_ORJSON_BYTES = 1 << 20
_DIGITS = bytes(ord("0" if n in b"0123456789" else "." if n in b"." else " ") for n in range(256))
_LONG_INTEGER = b"0" * 19
_PART_OF_RECORD = re.compile(rb'^\s*(?:\{|\[[\d\s,.]*\]?$|[-\d.]+$)|":|\0|^[^{]*\}')
_NOT_PLAIN = (msgspec.MsgspecError, ValueError, RecursionError)


def _require_fit_for_orjson(content: bytes) -> None:
    """It would round an integer beyond 64 bits, and two seeds could then be equal."""
    if len(content) > _ORJSON_BYTES:
        raise ValueError("too large for orjson")
    digits = content.translate(_DIGITS)
    # From the right, this search is three times as fast.
    if digits.startswith(_LONG_INTEGER) or digits.rfind(b" " + _LONG_INTEGER) >= 0:
        raise ValueError("an integer may be too long for orjson")


class _FreeFormRows:
    """Reads tables of any keys, as a msgspec decoder reads records."""

    def decode_lines(self, block: bytes) -> list[Any]:
        _require_fit_for_orjson(block)
        rows: list[Any] = orjson.loads(b"[%b]" % block.removesuffix(b"\n").replace(b"\n", b",\n"))
        if set(map(type, rows)) != {dict}:
            raise ValueError("a row is not a table")
        return rows

    def decode(self, line: bytes) -> Any:
        (row,) = self.decode_lines(line)
        return row


def parse_json(text: str, file: object, line: int | None = None, **options: Any) -> Any:
    """`options` are those of `json.loads`, which also takes NaN and says where damage is."""
    if not options and len(text) <= _ORJSON_BYTES:
        with suppress(ValueError):
            _require_fit_for_orjson(content := text.encode())
            return orjson.loads(content)
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError as error:
        problem = f"not valid JSON at column {error.colno}: {error.msg.removesuffix(' at')}"
        if not text.strip():
            problem = "the file is empty"
        raise EvidenceError(file, problem, RESTORE, line=line or error.lineno) from error
    except RecursionError as error:
        raise limits.NESTING.exceeded(file, line) from error
    except ValueError as error:  # an integer of thousands of digits
        raise EvidenceError(file, f"not usable JSON: {error}", RESTORE, line=line) from error


def as_record(value: Any, kind: type[Row], file: object, line: int | None = None) -> Row:
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
        raise EvidenceError(file, f"not a valid record: {error}", RESTORE, line=line) from error


def read_json(file: Location, kind: type[Row]) -> Row:
    """One document, validated as `kind`."""
    return as_record(parse_json(read_text(file), file), kind, file)


def read_rows(
    file: Location, kind: type[Row], problems: list[EvidenceError], prose: list[int] | None = None
) -> Iterator[tuple[Sequence[int], list[Row]]]:
    """Yield (line numbers, rows) block by block. Damage is appended to `problems`.

    Given `prose`, the numbers of lines that are no part of any record go there instead.
    """
    return parse_rows(line_blocks(file, ROW_BLOCK_BYTES), file, kind, problems, prose)


def in_pieces(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Nested records are several times as large as their text, and should stay in the cache."""
    for block in blocks:
        end = 0
        while (start := end) < len(block):
            end = block.find(b"\n", start + _PIECE_BYTES) + 1 or len(block)
            yield block[start:end]


def count_lines(block: bytes) -> int:
    # `replace` searches with memchr, several times faster than `count`.
    return len(block) - len(block.replace(b"\n", b""))


def parse_rows(
    blocks: Iterable[bytes],
    file: Location,
    kind: type[Row],
    problems: list[EvidenceError],
    prose: list[int] | None = None,
    line: int = 1,
) -> Iterator[tuple[Sequence[int], list[Row]]]:
    """As `read_rows`, for blocks of whole lines that start at `line` of the file."""
    decoder: Any = _FreeFormRows() if kind == dict[str, Any] else msgspec.json.Decoder(kind)
    first_line = line
    damaged = 0
    try:
        for block in blocks:
            line_count = count_lines(block)
            try:
                rows = decoder.decode_lines(block)
            except _NOT_PLAIN:
                rows = []
            if rows and len(rows) == line_count:
                yield range(first_line, first_line + line_count), rows
                first_line += line_count
                continue
            numbers, rows = [], []
            for number, text in enumerate(block.splitlines(), first_line):
                first_line = number + 1
                try:
                    if (row := _read_line(text, decoder, kind, file, number)) is not None:
                        numbers.append(number)
                        rows.append(row)
                except EvidenceError as error:
                    if prose is not None and not _PART_OF_RECORD.search(text):
                        prose.append(number)
                        continue
                    damaged += 1
                    if damaged <= MAX_DAMAGED_LINES:
                        problems.append(error)
            yield numbers, rows
    except EvidenceError as error:
        problems.append(error)
    if damaged > MAX_DAMAGED_LINES:
        problems.append(EvidenceError(file, f"{damaged:,} lines are damaged in all", RESTORE))


def _read_line(
    line: bytes, decoder: "msgspec.json.Decoder[Row]", kind: type[Row], file: Location, number: int
) -> Row | None:
    try:
        return decoder.decode(line)
    except _NOT_PLAIN:
        text = decode(line).strip().lstrip("\ufeff")  # joined files keep their marks
    if not text:
        return None
    return as_record(parse_json(text, file, number), kind, file, number)
