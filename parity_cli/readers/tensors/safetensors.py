"""One safetensors file."""

from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.model.tensors import DTYPE_BITS, Piece, StoredTensor, TensorSet
from parity_cli.readers import limits
from parity_cli.readers.damage import ended_early
from parity_cli.readers.json_text import as_record, parse_json
from parity_cli.readers.tensors.contents import Contents
from parity_cli.readers.tensors.pieces import Shape, as_shape, damaged, one_piece, unsupported
from parity_cli.readers.tensors.repeated import parsed_once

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


_PARTS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ENTRIES = msgspec.json.Decoder(list[_Entry])


def read(file: Location, start: int = 0) -> TensorSet:
    """`start` is where the format begins, in a file that holds more."""
    header_length = int.from_bytes(file.read(start, 8), "little")
    limits.HEADER_BYTES.enforce(header_length, file)
    header, data_start = bytes(file.read(start + 8, header_length)), start + 8 + header_length
    size = file.size()
    describe = partial(_described, file, header, data_start, size)
    alike = parsed_once(describe, header, data_start, size)
    if alike.problems or alike.unreadable:  # each error names its file
        return describe().finish("safetensors")
    tensors = dict(alike.tensors) if alike.location is file else _moved_to(file, alike.tensors)
    contents = Contents(file, tensors, aliases=alike.aliases, metadata=dict(alike.metadata))
    return contents.finish("safetensors")


def _moved_to(file: Location, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    return {
        name: StoredTensor(tensor.dtype, tensor.shape, (replace(tensor.pieces[0], source=file),))
        for name, tensor in tensors.items()
    }


def _described(file: Location, header: bytes, data_start: int, size: int) -> Contents:
    contents = Contents(file)
    contents.metadata, entries = _read_header(header, file)
    contents.add_all(_tensors(file, entries, data_start, size))
    _check_coverage(contents, entries, size - data_start)
    # save_model notes each tied weight that it drops.
    contents.aliases = {
        name: kept
        for name, kept in contents.metadata.items()
        if isinstance(kept, str) and kept in entries and name != "format"
    }
    return contents


def _read_header(content: bytes, file: Location) -> tuple[dict[str, Any], dict[str, _Entry]]:
    """An ordinary header is decoded straight into records. Any other is checked key by key."""
    with suppress(msgspec.MsgspecError, ValueError, RecursionError, EvidenceError):
        parts = _PARTS.decode(content)
        stated = bytes(parts.pop("__metadata__", b""))
        listed = _ENTRIES.decode(b"[%b]" % b",".join(parts.values()))
        # An entry has five strings, so a key that is there twice leaves quotes over.
        if content.count(b'"') == 10 * len(parts) + (stated.count(b'"') + 2 if stated else 0):
            return _parse_header(stated or b"{}", file), dict(zip(parts, listed, strict=True))
    header = _parse_header(content, file)
    metadata = as_record(header.pop("__metadata__", None) or {}, dict[str, Any], file)
    return metadata, as_record(header, dict[str, _Entry], file)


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


def _tensors(
    file: Location, entries: dict[str, _Entry], data_start: int, size: int
) -> dict[str, StoredTensor | EvidenceError]:
    found: dict[str, StoredTensor | EvidenceError] = {}
    # A file has many tensors but few shapes, so each is checked and laid out once.
    layouts: dict[tuple[str, Shape], tuple[Piece, int]] = {}
    cut = None
    for name, entry in entries.items():
        begin, end = entry.data_offsets
        if data_start + end > size:
            found[name] = cut = cut or ended_early(
                file, data_start + max(other.data_offsets[1] for other in entries.values())
            )
            continue
        if (dtype := _DTYPES.get(entry.dtype)) is None:
            found[name] = unsupported(file, f"{name!r} has the unknown dtype {entry.dtype!r}")
            continue
        if (layout := layouts.get((dtype, entry.shape))) is None:
            tensor = one_piece(file, 0, dtype, as_shape(entry.shape, file))
            layout = tensor.pieces[0], tensor.elements * DTYPE_BITS[dtype]
            layouts[dtype, entry.shape] = layout
        piece, bits = layout
        if begin < 0 or bits != 8 * (end - begin):
            problem = f"the bytes of {name!r} do not fit its shape {list(entry.shape)}"
            found[name] = damaged(file, problem)
            continue
        found[name] = StoredTensor(dtype, piece.shape, (replace(piece, offset=data_start + begin),))
    return found


def _check_coverage(contents: Contents, entries: dict[str, _Entry], data_length: int) -> None:
    """Bytes that belong to no tensor, or to two, mean that the header is not to be trusted."""
    covered = 0
    for begin, end in sorted([entry.data_offsets for entry in entries.values()]):
        if begin != covered:
            fault = "overlap" if begin < covered else "leave a gap"
            contents.problems.append(damaged(contents.location, f"its tensors {fault}"))
            return
        covered = end
    if covered < data_length:
        problem = f"{data_length - covered:,} bytes follow the last tensor"
        contents.problems.append(damaged(contents.location, problem))
