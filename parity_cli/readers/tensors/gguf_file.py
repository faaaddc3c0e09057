"""GGUF files, whole or split. Shapes are in NumPy's order, the reverse of the file's.

The header is read here, since the package's reader takes only local files and has no limits.
"""

import re
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

from parity_cli.model.errors import EvidenceError, newer_version
from parity_cli.model.source import Location
from parity_cli.model.tensors import StoredTensor, TensorSet
from parity_cli.readers import limits
from parity_cli.readers.damage import ended_early
from parity_cli.readers.tensors.contents import Contents
from parity_cli.readers.tensors.pieces import (
    Shape,
    as_shape,
    damaged,
    element_count,
    needs_extra,
    one_piece,
    unknown_format,
    unsupported,
)
from parity_cli.readers.tensors.ranges import ReadAhead, attempt_each

_SPLIT = re.compile(r"(.*)-\d{5}(-of-(\d{5})\.gguf)")
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LONGEST_KEPT = 1024  # a longer array is a vocabulary
_PLAIN = {0: "float32", 1: "float16", 28: "float64", 30: "bfloat16"}
_PLAIN |= {24: "int8", 25: "int16", 26: "int32", 27: "int64"}


def gather(_: Location, entries: Sequence[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for split in filter(None, map(_SPLIT.fullmatch, entries)):
        groups.setdefault(f"{split[1]}-*{split[2]}", []).append(split[0])
    return groups


def read_group(location: Location, members: Sequence[str], _: object) -> TensorSet:
    """Any one file of a split model stands for all of them."""
    named = location / members[0] if members else location
    files = [named]
    if split := _SPLIT.fullmatch(named.name):
        names = (f"{split[1]}-{at + 1:05}{split[2]}" for at in range(int(split[3])))
        files = [named.parent / name for name in names] or files
        limits.SPLIT_FILES.enforce(len(files), named)
    contents = Contents(location)
    for part in reversed(attempt_each(_read_file, files, named)):  # the first has the metadata
        if isinstance(part, TensorSet):
            contents.include(part)
        elif len(files) == 1:
            raise part
        else:
            contents.problems.append(part)
    held = len(contents.tensors) + len(contents.unreadable)
    if (stated := contents.metadata.get("split.tensors.count", held)) != held:
        problem = f"the split model has {stated} tensors, of which {held} were found"
        advice = "put every part in one folder, under the names that llama-gguf-split gave them"
        contents.problems.append(EvidenceError(named, problem, advice, code="missing"))
    contents.notes.append("the metadata and vocabulary of a GGUF file are not compared")
    return contents.finish("gguf")


class _Header:
    def __init__(self, file: Location) -> None:
        self.file, self._bytes, self.position = file, ReadAhead(file), 0
        self.order, self.weighted = "<", False

    def take(self, length: int) -> bytes:
        start, self.position = self.position, self.position + length
        if self.position > len(self._bytes):
            raise ended_early(self.file, self.position)
        limits.HEADER_BYTES.enforce(self.position, self.file)
        return self._bytes[start : self.position]

    def number(self, form: str) -> Any:
        return struct.unpack(self.order + form, self.take(struct.calcsize(form)))[0]

    def text(self) -> str:
        return self.take(self.number("Q")).decode(errors="backslashreplace")

    def value(self, kind: int, depth: int = 0) -> Any:
        """None for a long array."""
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            raise damaged(self.file, f"the GGUF header is damaged before byte {self.position:,}")
        limits.NESTING.enforce(depth, self.file)
        kind, length = self.number("I"), self.number("Q")
        limits.GGUF_ARRAY.enforce(length, self.file)
        if length <= _LONGEST_KEPT:
            return [self.value(kind, depth + 1) for _ in range(length)]
        if kind in _NUMBERS:
            self.take(length * struct.calcsize(_NUMBERS[kind]))
        else:
            for _ in range(length):
                self.value(kind, depth + 1)
        return None


def _read_file(file: Location) -> TensorSet:
    header, contents = _Header(file), Contents(file)
    if (head := file.head(64))[:4] != b"GGUF":
        raise unknown_format(file, head)
    version = header.take(8)[4:]
    header.order = "<" if version[0] else ">"
    if (number := struct.unpack(header.order + "I", version)[0]) > 3:
        raise newer_version(file, "a GGUF file", number, 3)
    if number < 2:
        raise EvidenceError(file, "is GGUF of version 1", "convert it again", code="unsupported")
    tensors, keys = header.number("Q"), header.number("Q")
    limits.TENSOR_COUNT.enforce(max(tensors, keys), file)
    for _ in range(keys):
        key, value = header.text(), header.value(header.number("I"))
        if value is not None:
            contents.metadata[key] = value
    header.weighted = any(key.startswith("quantize.imatrix") for key in contents.metadata)
    entries = []
    for _ in range(tensors):
        name, dimensions = header.text(), header.number("I")
        limits.TENSOR_DIMENSIONS.enforce(dimensions, file)
        shape = as_shape([header.number("Q") for _ in range(dimensions)][::-1], file)
        entries.append((name, shape, header.number("I"), header.number("Q")))
    alignment = contents.metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise damaged(file, "general.alignment is not a power of two")
    data = header.position + -header.position % alignment
    ranges = []
    for name, shape, kind, offset in entries:
        with contents.guarding(name):
            tensor, length = _tensor(header, name, shape, kind, data + offset)
            if data + offset + length > file.size():
                raise ended_early(file, data + offset + length)
            contents.add(name, tensor)
            ranges.append((offset, length))
    covered = 0
    for offset, length in sorted(ranges):
        if offset < covered or offset % alignment:
            contents.problems.append(damaged(file, "its tensors overlap, or are not aligned"))
            break
        covered = offset + length
    return contents.finish("gguf")


@cache
def _quantised_type(number: int) -> str | None:
    """Its name, if the package dequantises it."""
    from gguf import GGMLQuantizationType

    from parity_cli.readers.tensors.gguf_blocks import block_sizes, dequantise

    try:
        kind: str = GGMLQuantizationType(number).name
        dequantise(bytes(block_sizes(kind)[1]), kind)
    except (ValueError, NotImplementedError):
        return None
    return kind


def _tensor(
    header: _Header, name: str, shape: Shape, number: int, start: int
) -> tuple[StoredTensor, int]:
    """The tensor, and its bytes in the file."""
    file, big_endian = header.file, header.order == ">"
    if number in _PLAIN:
        tensor = one_piece(file, start, _PLAIN[number], shape, big_endian=big_endian)
        return tensor, tensor.pieces[0].length
    with needs_extra(file, "quantised GGUF", "gguf"):
        kind = _quantised_type(number)
    if kind is None or big_endian:
        reason = "quantised and big-endian" if kind else f"of GGUF type {number}"
        raise unsupported(file, f"{name!r} is {reason}, which the gguf package does not decode")
    from parity_cli.readers.tensors.gguf_blocks import GgufBlocks, block_sizes

    elements, size = block_sizes(kind)
    if not shape or shape[-1] % elements:
        raise damaged(file, f"the rows of {name!r} are not whole blocks of {kind}")
    blocks = element_count(shape, file) // elements
    return GgufBlocks(file, start, kind, blocks, header.weighted).as_tensor(shape), blocks * size
