"""The `.metadata` pickle of a distributed checkpoint, as checked records."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

from parity_cli.model.errors import newer_version
from parity_cli.model.source import Location
from parity_cli.model.tensors import dtype_name
from parity_cli.readers import limits
from parity_cli.readers.tensors.objects import fields_of, interpret
from parity_cli.readers.tensors.pieces import Shape, as_shape, damaged, element_count
from parity_cli.readers.tensors.unpickle import Call, Global, unpickle

_FORMAT_MAJOR = "1"
_MOST_SPLIT_AXES = 8
_OPERATIONS_PER_SHARD = 500_000  # enough for thousands of chunks


class Stored(NamedTuple):
    """Where one chunk or value was written."""

    path: str
    offset: int
    length: int
    transforms: tuple[str, ...]


class Chunk(NamedTuple):
    corner: Shape
    shape: Shape
    stored: Stored | None  # None: the metadata does not say where


class Entry(NamedTuple):
    """A tensor; or with no dtype, any other value, which is one chunk."""

    dtype: str | None
    shape: Shape
    chunks: list[Chunk]


def read_metadata(file: Location, shards: int) -> dict[str, Entry]:
    """`shards` counts the data files that it describes."""
    limits.PICKLE_BYTES.enforce(file.size(), file)
    content = bytes(file.read(0, file.size()))
    metadata = _fields(
        unpickle(content, file, allowance=shards * _OPERATIONS_PER_SHARD)[0], "Metadata", file
    )
    version = metadata.get("version")
    if isinstance(version, str) and version.partition(".")[0] != _FORMAT_MAJOR:
        raise newer_version(file, "a distributed checkpoint", version, _FORMAT_MAJOR)
    entries = interpret(metadata.get("state_dict_metadata"), file)
    places = interpret(metadata.get("storage_data"), file)
    if not isinstance(entries, dict) or not isinstance(places, dict):
        raise damaged(file, "does not list the checkpoint's items and where they are")
    limits.TENSOR_COUNT.enforce(len(entries), file)
    stored = {_place_key(index, file): _stored(info, file) for index, info in places.items()}
    result: dict[str, Entry] = {}
    chunk_count = 0
    for name, entry in entries.items():
        if not isinstance(name, str):
            raise damaged(file, "an item's name is not text")
        result[name] = _entry(name, entry, stored, file)
        chunk_count += len(result[name].chunks)
        limits.PICKLE_EXPANSION.enforce(chunk_count - len(stored), file)
    return result


def _fields(value: Any, class_name: str, file: Location) -> dict[Any, Any]:
    if type(value) is not Call or value.name.rpartition(".")[2] != class_name:
        raise damaged(file, f"is not the metadata of a distributed checkpoint: no {class_name}")
    return value.state if type(value.state) is dict else fields_of(value) or {}


def _sizes(value: Any, file: Location) -> Shape:
    if type(value) is Call and value.name == "torch.Size" and value.args:
        value = value.args[0]
    return as_shape(value, file)


def _place_key(index: Any, file: Location) -> tuple[str, Shape]:
    fields = _fields(index, "MetadataIndex", file)
    name, corner = fields.get("fqn"), fields.get("offset")
    if type(name) is not str:
        raise damaged(file, "a stored item has no name")
    return name, () if corner is None else _sizes(corner, file)


def _stored(info: Any, file: Location) -> Stored:
    fields = _fields(info, "_StorageInfo", file)
    path, transforms = fields.get("relative_path"), fields.get("transform_descriptors") or ()
    listed = not transforms or (
        isinstance(transforms, list | tuple) and all(type(t) is str for t in transforms)
    )
    if not (type(path) is str and listed and "offset" in fields and "length" in fields):
        raise damaged(file, "a stored item has no place")
    offset, length = as_shape((fields["offset"], fields["length"]), file)
    return Stored(path, offset, length, tuple(transforms))


def _entry(name: str, entry: Any, stored: dict[tuple[str, Shape], Stored], file: Location) -> Entry:
    if isinstance(entry, Call) and entry.name.endswith(".BytesStorageMetadata"):
        return Entry(None, (), [Chunk((), (), stored.get((name, ())))])
    match _fields(entry, "TensorStorageMetadata", file):
        case {
            "properties": Call(state=(Global(dtype), *_) | {"dtype": Global(dtype)}),
            "size": size,
            "chunks": list(listed),
        }:
            chunks = []
            for chunk in listed:
                fields = _fields(chunk, "ChunkStorageMetadata", file)
                corner = _sizes(fields.get("offsets"), file)
                shape = _sizes(fields.get("sizes"), file)
                if element_count(shape, file):  # a rank's share may be empty
                    chunks.append(Chunk(corner, shape, stored.get((name, corner))))
            return Entry(dtype_name(dtype), _sizes(size, file), chunks)
    raise damaged(file, f"the description of {name!r} is damaged")


def tile_exactly(chunks: Sequence[Chunk], shape: Shape) -> bool:
    """Whether the chunks cover each element once.

    A box is the signed sum of the orthants at its corners, so boxes add up to the whole
    exactly when their signed corners cancel down to those of the whole.
    """
    if any(not len(chunk.corner) == len(chunk.shape) == len(shape) for chunk in chunks):
        return False
    if not math.prod(shape):
        return not chunks
    row, origin, rest = 0, (0,) * (len(shape) - 1), shape[1:]
    for corner, sizes, _ in chunks if shape else ():  # the usual cut: whole rows, in order
        if corner[0] != row or corner[1:] != origin or sizes[1:] != rest:
            break
        row += sizes[0]
    else:
        if shape[:1] == (row,):
            return True
    split = [
        axis
        for axis, size in enumerate(shape)
        if any(chunk.corner[axis] or chunk.shape[axis] != size for chunk in chunks)
    ]
    if len(split) > _MOST_SPLIT_AXES:
        return False
    corners: Counter[Shape] = Counter()
    whole = Chunk((0,) * len(shape), shape, None)
    for weight, box in [(-1, whole), *((1, chunk) for chunk in chunks)]:
        for ends in product((0, 1), repeat=len(split)):
            point = (box.corner[a] + end * box.shape[a] for a, end in zip(split, ends, strict=True))
            corners[tuple(point)] += -weight if sum(ends) % 2 else weight
    return not any(corners.values())
