"""Flax's msgpack files. A msgpack library would load the arrays, so they are only located here."""

import math
import struct
from typing import Any

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.model.tensors import DTYPE_BITS, StoredTensor, TensorSet
from parity_cli.readers import limits
from parity_cli.readers.damage import ended_early
from parity_cli.readers.tensors.contents import LONE_NAME, Contents
from parity_cli.readers.tensors.frameworks.ranks import joined, unflatten
from parity_cli.readers.tensors.objects import as_number
from parity_cli.readers.tensors.pieces import as_shape, damaged, one_piece, unsupported
from parity_cli.readers.tensors.ranges import ReadAhead

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
# A first byte -> what follows, and the code of its length.
_SIZED = {
    first + at: (kind, code)
    for first, kind, codes in (
        (0xC4, "bytes", "BHI"),
        (0xC7, "extension", "BHI"),
        (0xD9, "text", "BHI"),
        (0xDC, "list", "HI"),
        (0xDE, "map", "HI"),
    )
    for at, code in enumerate(codes)
}
_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3
_CHUNKED = "__msgpack_chunked_array__"  # Flax cuts an array of over 1 GiB


def read(file: Location) -> TensorSet:
    parser, contents = _Parser(file), Contents(file)
    tree = parser.value(0)
    if parser.position < file.size():
        problem = f"{file.size() - parser.position:,} bytes follow the last value"
        contents.problems.append(damaged(file, problem))
    add_tree(contents, "", tree)
    return contents.finish("Flax msgpack")


def add_tree(contents: Contents, name: str, node: object) -> None:
    """None is an empty tree, as in JAX, and has no name."""
    if node is None:
        return
    if isinstance(node, list):
        node = dict(enumerate(node))
    if not isinstance(node, dict):
        contents.add(name or LONE_NAME, node)
    elif _CHUNKED in node:
        with contents.guarding(name):
            contents.add(name, _unchunked(node, name, contents.location))
    else:
        for key, child in node.items():
            add_tree(contents, f"{name}.{key}" if name else str(key), child)


def _unchunked(node: dict[Any, Any], name: str, file: Location) -> StoredTensor:
    match node:
        case {"shape": dict(sizes), "chunks": dict(chunks)} if chunks:
            shape = as_shape([sizes.get(str(at)) for at in range(len(sizes))], file)
            flat = joined([chunks.get(str(at)) for at in range(len(chunks))], 0, name, file)
            if flat.shape == (math.prod(shape),):
                return unflatten(flat, 0, shape)
    raise damaged(file, f"the chunks of {name!r} do not fill its shape")


class _Parser:
    def __init__(self, file: Location) -> None:
        self.position = 0
        self._file, self._size = file, file.size()
        self._bytes = ReadAhead(file)
        self._values = 0

    def _skip(self, length: int) -> int:
        """Where the skipped bytes start."""
        start, self.position = self.position, self.position + length
        if self.position > self._size:
            raise ended_early(self._file, self.position)
        return start

    def _take(self, length: int) -> bytes:
        limits.HEADER_BYTES.enforce(length, self._file)
        return self._bytes[self._skip(length) : self.position]

    def _number(self, letter: str) -> Any:
        return struct.unpack(f">{letter}", self._take(struct.calcsize(f">{letter}")))[0]

    def _header(self) -> tuple[str, Any]:
        """The kind of the next value with its length, or "scalar" with the value itself."""
        [first] = self._take(1)
        if first in _SIZED:
            return _SIZED[first][0], self._number(_SIZED[first][1])
        if first in _NUMBERS:
            return "scalar", self._number(_NUMBERS[first])
        if first in _CONSTANTS:
            return "scalar", _CONSTANTS[first]
        if 0xD4 <= first <= 0xD8:
            return "extension", 1 << (first - 0xD4)
        if 0x80 <= first < 0xA0:
            return "map" if first < 0x90 else "list", first & 0xF
        if 0xA0 <= first < 0xC0:
            return "text", first & 0x1F
        if first == 0xC1:
            raise self._damaged()
        return "scalar", first - 256 * (first >= 0xE0)

    def _damaged(self) -> EvidenceError:
        return damaged(self._file, f"the msgpack is damaged near its byte {self.position:,}")

    def value(self, depth: int) -> Any:
        limits.NESTING.enforce(depth, self._file)
        self._values += 1
        limits.MSGPACK_VALUES.enforce(self._values, self._file)
        kind, length = self._header()
        match kind:
            case "map":
                return self._map(length, depth + 1)
            case "list":
                return [self.value(depth + 1) for _ in range(length)]
            case "text":
                return self._take(length).decode(errors="backslashreplace")
            case "bytes":
                return self._take(length)
            case "extension":
                return self._extension(length, depth + 1)
        return length

    def _map(self, length: int, depth: int) -> dict[Any, Any]:
        table = {}
        for _ in range(length):
            key = self.value(depth)
            if not isinstance(key, str | int) or key in table:
                raise self._damaged()
            table[key] = self.value(depth)
        return table

    def _extension(self, length: int, depth: int) -> object:
        [code] = self._take(1)
        end = self.position + length
        if code not in (_ARRAY, _COMPLEX, _SCALAR):
            self._skip(length)
            return unsupported(self._file, f"holds the msgpack extension {code}, not Flax's")
        value = self._complex(depth) if code == _COMPLEX else self._array(depth)
        if self.position != end:
            raise self._damaged()
        is_scalar = code == _SCALAR and isinstance(value, StoredTensor) and not value.shape
        return as_number(value) if is_scalar else value

    def _complex(self, depth: int) -> Any:
        match self.value(depth):
            case [float(real), float(imaginary)]:
                return {"real": real, "imag": imaginary}
        raise self._damaged()

    def _array(self, depth: int) -> Any:
        if self._header() != ("list", 3):
            raise self._damaged()
        shape, dtype = as_shape(self.value(depth), self._file), self.value(depth)
        kind, length = self._header()
        if kind != "bytes" or not isinstance(dtype, str):
            raise self._damaged()
        start = self._skip(length)
        if DTYPE_BITS.get(dtype, 0) < 8:
            return unsupported(self._file, f"an array has the unknown dtype {dtype!r}")
        tensor = one_piece(self._file, start, dtype, shape)
        if tensor.pieces[0].length != length:
            return damaged(self._file, f"an array's bytes do not fit its shape {list(shape)}")
        return tensor
