"""Zarr 2 and 3 arrays as Orbax writes them. Each chunk is a piece that decompresses on reading."""

import math
import struct
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import google_crc32c

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import ByteSource
from parity_cli.model.tensors import DTYPE_BITS, Piece, StoredTensor, row_major, span
from parity_cli.readers import limits
from parity_cli.readers.json_text import parse_json
from parity_cli.readers.stores.local import MemoryLocation
from parity_cli.readers.tensors.archive import Extent
from parity_cli.readers.tensors.compressed import Zstandard, enforce_ratio
from parity_cli.readers.tensors.pieces import Shape, as_shape, damaged, element_count, unsupported

Store = Callable[[str], Extent | None]  # by key

_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
_NO_CHUNK = (1 << 64) - 1
_INDEX_CODECS = ["bytes", "crc32c"]


class _Array(NamedTuple):
    dtype: str
    shape: Shape
    chunk: Shape
    key_start: str  # of a chunk's key, before its indices
    separator: str
    compressed: bool
    fills_with_zeros: bool
    inner: Shape | None = None  # where each chunk is a shard of smaller ones


def read_array(store: Store, name: str, file: object, *, is_dense: bool) -> StoredTensor:
    """With `is_dense`, the writer stores every chunk, so an absent one is lost and not zeros."""
    array = _described(store, name, file)
    size = DTYPE_BITS[array.dtype] // 8
    box = array.inner or array.chunk
    pieces = []
    for corner, extent in _chunks(store, name, array, file):
        shape = tuple(min(n, end - at) for n, end, at in zip(box, array.shape, corner, strict=True))
        strides, offset = row_major(box), 0
        source: ByteSource
        if extent is None:
            if is_dense or not array.fills_with_zeros:
                problem = f"lacks the chunk of {name!r} at {list(corner)}"
                advice = "copy the files of every process, or save the checkpoint again"
                raise EvidenceError(file, problem, advice, code="missing")
            limits.EXPANDED_ELEMENTS.enforce(math.prod(array.shape), file)
            source, strides = MemoryLocation(str(file), bytes(size)), (0,) * len(box)
        elif array.compressed:
            enforce_ratio(math.prod(box) * size, extent.length, file)
            source = Zstandard(*extent, math.prod(box) * size)
        elif extent.length == math.prod(box) * size:
            source, offset = extent.source, extent.offset
        else:
            raise damaged(extent.source, f"a chunk of {name!r} does not fit its shape")
        place: dict[str, Any] = {"corner": corner, "shape": shape, "strides": strides}
        pieces.append(
            Piece(source=source, offset=offset, length=span(shape, strides) * size, **place)
        )
    return StoredTensor(dtype=array.dtype, shape=array.shape, pieces=tuple(pieces))


def _corners(shape: Shape, box: Shape) -> Iterator[Shape]:
    if math.prod(shape):
        yield from product(*(range(0, end, size) for end, size in zip(shape, box, strict=True)))


def _chunks(
    store: Store, name: str, array: _Array, file: object
) -> Iterator[tuple[Shape, Extent | None]]:
    for corner in _corners(array.shape, array.chunk):
        indices = [str(at // size) for at, size in zip(corner, array.chunk, strict=True)]
        key = array.separator.join(filter(None, [array.key_start, *indices])) or "0"
        extent = store(f"{name}/{key}")
        if array.inner is None:
            yield corner, extent
            continue
        corners = list(_corners(array.chunk, array.inner))
        parts = _shard(extent, len(corners), name) if extent else [None] * len(corners)
        for inside, part in zip(corners, parts, strict=True):
            start = tuple(map(sum, zip(corner, inside, strict=True)))
            if all(at < end for at, end in zip(start, array.shape, strict=True)):
                yield start, part


def _shard(extent: Extent, count: int, name: str) -> list[Extent | None]:
    """A shard ends with the place of each of its chunks, and a checksum of those."""
    index = extent.read(max(extent.length - 16 * count - 4, 0), 16 * count + 4)
    if len(index) != 16 * count + 4 or (
        google_crc32c.value(index[:-4]) != int.from_bytes(index[-4:], "little")
    ):
        raise damaged(extent.source, f"the index of a shard of {name!r} is damaged")
    parts: list[Extent | None] = []
    for offset, length in struct.iter_unpack("<QQ", index[:-4]):
        if offset != _NO_CHUNK and offset + length > extent.length:
            raise damaged(extent.source, f"a chunk of {name!r} ends after its shard")
        absent = offset == _NO_CHUNK
        parts.append(None if absent else Extent(extent.source, extent.offset + offset, length))
    return parts


def _described(store: Store, name: str, file: object) -> _Array:
    extent = store(f"{name}/.zarray") or store(f"{name}/zarr.json")
    if extent is None:
        advice = "copy the whole folder, or save the checkpoint again"
        raise EvidenceError(file, f"lacks the array {name!r}", advice, code="missing")
    limits.CONFIG_BYTES.enforce(extent.length, extent.source)
    header = parse_json(extent.read(0, extent.length).decode(errors="replace"), extent.source)
    array = _version_2(header, file) or _version_3(header, file)
    if array is None or DTYPE_BITS.get(array.dtype, 0) < 8:
        raise unsupported(file, f"{name!r} has a dtype or an encoding that parity does not read")
    box = array.chunk if array.inner is None else array.inner
    fits = len(array.shape) == len(array.chunk) == len(box) and all(array.chunk) and all(box)
    if not fits or any(outer % inner for outer, inner in zip(array.chunk, box, strict=True)):
        raise damaged(extent.source, f"the chunks of {name!r} do not fit its shape")
    for shape in (array.shape, array.chunk):
        element_count(shape, file)
    sizes = zip(array.shape, array.chunk, box, strict=True)
    count = math.prod(-(-end // outer) * (outer // inner) for end, outer, inner in sizes)
    limits.ARRAY_CHUNKS.enforce(count, file)
    return array


def _version_2(header: Any, file: object) -> _Array | None:
    match header:
        case {
            "zarr_format": 2,
            "dtype": str(dtype),
            "order": "C",
            "filters": None | [],
            "compressor": None | {"id": "zstd"} as compressor,
        } if (separator := header.get("dimension_separator", ".")) in (".", "/"):
            if dtype[:1] in ("<", "|") and dtype[2:] in ("1", "2", "4", "8", "16"):
                dtype = "bool" if dtype == "|b1" else f"{_KINDS.get(dtype[1])}{8 * int(dtype[2:])}"
            shape, chunk = (as_shape(header.get(key), file) for key in ("shape", "chunks"))
            zeros = not header.get("fill_value")
            return _Array(dtype, shape, chunk, "", separator, compressor is not None, zeros)
    return None


def _version_3(header: Any, file: object) -> _Array | None:
    match header:
        case {
            "zarr_format": 3,
            "data_type": str(dtype),
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
            "chunk_key_encoding": {"name": "default", **encoding},
            "codecs": codecs,
        } if encoding in ({}, {"configuration": {"separator": "/"}}):
            inner = None
            match codecs:
                case [{"name": "sharding_indexed", "configuration": dict(shard)}]:
                    at_end = shard.get("index_location", "end") == "end"
                    if not at_end or _codec_names(shard.get("index_codecs")) != _INDEX_CODECS:
                        return None
                    inner, codecs = as_shape(shard.get("chunk_shape"), file), shard.get("codecs")
            if (names := _codec_names(codecs)) in (["bytes"], ["bytes", "zstd"]):
                shape, zeros = as_shape(header.get("shape"), file), not header.get("fill_value")
                chunk = as_shape(chunk, file)
                return _Array(dtype, shape, chunk, "c", "/", "zstd" in names, zeros, inner)
    return None


def _codec_names(codecs: Any) -> list[Any]:
    names: list[Any] = []
    for codec in codecs if isinstance(codecs, list) else ():
        match codec:
            case {"configuration": {"endian": "big"}}:
                names.append("big-endian bytes")
            case _:
                names.append(codec.get("name") if isinstance(codec, dict) else codec)
    return names
