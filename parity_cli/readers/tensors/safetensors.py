"""One safetensors file."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import msgspec

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.model.tensors import DTYPE_BITS, Piece, StoredTensor, TensorSet
from parity_cli.readers import limits
from parity_cli.readers.damage import ended_early
from parity_cli.readers.json_text import as_record, parse_json
from parity_cli.readers.tensors.contents import Contents
from parity_cli.readers.tensors.pieces import Shape, as_shape, damaged, one_piece, unsupported

_DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn",
}


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def read(file: Location, start: int = 0) -> TensorSet:
    """`start` is where the format begins, in a file that holds more."""
    header_length = int.from_bytes(file.read(start, 8), "little")
    limits.HEADER_BYTES.enforce(header_length, file)
    header = _parse_header(bytes(file.read(start + 8, header_length)), file)
    contents = Contents(file)
    contents.metadata = as_record(header.pop("__metadata__", None) or {}, dict[str, Any], file)
    entries = as_record(header, dict[str, _Entry], file)
    data_start, size = start + 8 + header_length, file.size()
    ends = [data_start + entry.data_offsets[1] for entry in entries.values()]
    cut = ended_early(file, max(ends, default=0))
    # A file has many tensors but few shapes, so each is checked and laid out once.
    layout = cache(partial(_layout, file))
    for (name, entry), end in zip(entries.items(), ends, strict=True):
        contents.add(name, _tensor(file, name, entry, data_start, layout) if end <= size else cut)
    _check_coverage(contents, entries, size - data_start)
    # save_model notes each tied weight that it drops.
    contents.aliases = {
        name: kept
        for name, kept in contents.metadata.items()
        if isinstance(kept, str) and kept in entries and name != "format"
    }
    return contents.finish("safetensors")


def _parse_header(content: bytes, file: Location) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table = dict(pairs)
        if len(table) < len(pairs):
            name = next(name for name, value in pairs if table.pop(name, pairs) is pairs)
            raise damaged(file, f"the header lists {name!r} twice")
        return table

    try:
        header = parse_json(content.decode(), file, object_pairs_hook=without_repeats)
    except UnicodeDecodeError as error:
        raise damaged(file, "the safetensors header is not UTF-8") from error
    if not isinstance(header, dict):
        raise damaged(file, "the safetensors header is not a table")
    return header


def _layout(file: Location, dtype: str, shape: Shape) -> tuple[Piece, int]:
    """Such a tensor at the start of the file, and its size in bits."""
    tensor = one_piece(file, 0, dtype, as_shape(shape, file))
    return tensor.pieces[0], tensor.elements * DTYPE_BITS[dtype]


def _tensor(
    file: Location,
    name: str,
    entry: _Entry,
    data_start: int,
    layout: Callable[[str, Shape], tuple[Piece, int]],
) -> StoredTensor | EvidenceError:
    begin, end = entry.data_offsets
    if (dtype := _DTYPES.get(entry.dtype)) is None:
        return unsupported(file, f"{name!r} has the unknown dtype {entry.dtype!r}")
    piece, bits = layout(dtype, entry.shape)
    if begin < 0 or bits != 8 * (end - begin):
        return damaged(file, f"the bytes of {name!r} do not fit its shape {list(entry.shape)}")
    pieces = (msgspec.structs.replace(piece, offset=data_start + begin),)
    return StoredTensor(dtype=dtype, shape=piece.shape, pieces=pieces)


def _check_coverage(contents: Contents, entries: dict[str, _Entry], data_length: int) -> None:
    """Bytes that belong to no tensor, or to two, mean that the header is not to be trusted."""
    covered = 0
    for begin, end in sorted(entry.data_offsets for entry in entries.values()):
        if begin != covered:
            fault = "overlap" if begin < covered else "leave a gap"
            contents.problems.append(damaged(contents.location, f"its tensors {fault}"))
            return
        covered = end
    if covered < data_length:
        problem = f"{data_length - covered:,} bytes follow the last tensor"
        contents.problems.append(damaged(contents.location, problem))
