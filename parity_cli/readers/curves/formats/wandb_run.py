"""W&B's `.wandb` run files: `Record` messages in a LevelDB log."""

import json
import struct
import zlib
from collections.abc import Iterator
from typing import Any

from parity_cli.model.curves import CurveSet
from parity_cli.model.errors import EvidenceError, refuse_newer
from parity_cli.model.source import Location
from parity_cli.readers import protobuf
from parity_cli.readers.curves import names
from parity_cli.readers.curves.format import CurveFormat, Found, Kind, Tabular
from parity_cli.readers.damage import RESTORE
from parity_cli.readers.protobuf import FIXED64, SIZED, VARINT, Field
from parity_cli.readers.text import raw_blocks

_MAGIC = b":W&B\xe1\xbe"
_VERSION = 0
_BLOCK = 32_768
_FRAGMENT = struct.Struct("<IHB")  # checksum, length, kind
_WHOLE, _FIRST, _LAST = 1, 2, 4
_HISTORY = 2  # Record
_ITEM, _STEP = 1, 2  # HistoryRecord
_KEYS = ((1, SIZED), (2, SIZED))  # HistoryItem: a key, or the parts of a nested one
_INTEGER, _NUMBER, _TEXT, _JSON = (5, VARINT), (6, FIXED64), (7, SIZED), ((8, SIZED), (16, SIZED))
_ROWS_AT_ONCE = 20_000


def _find(folder: Location, children: dict[str, Location]) -> list[Found]:
    return [Found(Kind.TRACKER, children[n].name) for n in children if n.endswith(".wandb")]


def _read(reading: Tabular) -> CurveSet:
    file, table, reading.whole = reading.source, reading.table, True
    rows: list[dict[str, Any]] = []
    try:
        for position, record in _records(file):
            try:
                rows += [_row(record, history) for history in protobuf.nested(record, _HISTORY)]
            except (ValueError, RecursionError):
                reading.damage(f"the record at byte {position:,} is not a W&B record")
            if len(rows) >= _ROWS_AT_ONCE:
                table.add_records(rows)
                rows = []
    except EvidenceError as error:
        reading.problems.append(error)
    table.add_records(rows)
    return reading.curve_set()


def _row(record: bytes, history: Field) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for step in protobuf.nested(record, _STEP, history):
        numbers = (f for f in protobuf.fields(record, step) if f[:2] == (1, VARINT))
        row[names.LOG_CALLS] = next((protobuf.int64(record, f.start) for f in numbers), 0)
    media = []
    for item in protobuf.nested(record, _ITEM, history):
        path, value = _item(record, item)
        row[".".join(path)] = value
        if len(path) > 1 and path[-1] == "_type":
            media.append(".".join(path[:-1]) + ".")
    return {key: value for key, value in row.items() if not key.startswith(tuple(media))}


def _item(record: bytes, item: Field) -> tuple[list[str], Any]:
    path: list[str] = []
    value: Any = None
    for field in protobuf.fields(record, item):
        kind = field[:2]
        if kind in _KEYS:
            path.append(protobuf.text(record, field))
        elif kind in _JSON:
            value = json.loads(protobuf.text(record, field))
        elif kind == _NUMBER:
            (value,) = struct.unpack_from("<d", record, field.start)
        elif kind == _INTEGER:
            zigzag = protobuf.varint(record, field.start)[0]
            value = zigzag >> 1 ^ -(zigzag & 1)
        elif kind == _TEXT:
            value = protobuf.text(record, field)
    return path, value


def _records(file: Location) -> Iterator[tuple[int, bytes]]:
    """Yield (position, record). A record that crosses a block's end is stored in fragments."""
    parts: list[bytes] = []
    start = 0
    for position, kind, content in _fragments(file):
        if (kind in (_WHOLE, _FIRST)) == bool(parts):
            raise _damaged(file, position, "is out of order")
        if not parts:
            start = position
        parts.append(content)
        if kind in (_WHOLE, _LAST):
            yield start, b"".join(parts)
            parts = []
    if parts:
        raise _damaged(file, start, "is cut short by the end of the file")


def _fragments(file: Location) -> Iterator[tuple[int, int, bytes]]:
    for offset, block in _blocks(file):
        position = _after_header(file, block) if offset == 0 else 0
        while any(block[position : position + _FRAGMENT.size]):
            start = position + _FRAGMENT.size
            checksum, length, kind = _FRAGMENT.unpack(block[position:start].ljust(_FRAGMENT.size))
            content = block[start : start + length]
            if start + length > len(block) < _BLOCK:
                raise _damaged(file, offset + position, "is cut short by the end of the file")
            if zlib.crc32(bytes([kind]) + content) != checksum:
                raise _damaged(file, offset + position, "fails its checksum")
            yield offset + position, kind, content
            position = start + length
        if _BLOCK - position >= _FRAGMENT.size and any(block[position:]):
            raise _damaged(file, offset + position, "is blank")


def _after_header(file: Location, block: bytes) -> int:
    version = block[len(_MAGIC) : len(_MAGIC) + 1]
    refuse_newer(file, "a W&B run file", version[0] if version else None, _VERSION)
    return len(_MAGIC) + 1


def _blocks(file: Location) -> Iterator[tuple[int, bytes]]:
    offset, pending = 0, b""
    for more in raw_blocks(file):
        pending += more
        whole = len(pending) - len(pending) % _BLOCK
        for start in range(0, whole, _BLOCK):
            yield offset + start, pending[start : start + _BLOCK]
        offset, pending = offset + whole, pending[whole:]
    yield offset, pending


def _damaged(file: Location, position: int, problem: str) -> EvidenceError:
    return EvidenceError(file, f"the record at byte {position:,} {problem}", RESTORE)


FORMAT = CurveFormat("W&B run file", lambda sample: sample.start.startswith(_MAGIC), _read, _find)
