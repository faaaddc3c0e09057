"""NumPy's .npz archives, and goldens: those with a JSON object named `__meta__`."""

from typing import Any

import msgspec

from parity_cli.model.errors import EvidenceError, refuse_newer
from parity_cli.model.source import Location
from parity_cli.model.tensors import TensorSet
from parity_cli.readers.json_text import as_record, parse_json
from parity_cli.readers.tensors.archive import Archive, Member
from parity_cli.readers.tensors.contents import Contents
from parity_cli.readers.tensors.npy import Array, add_array, read_array
from parity_cli.readers.tensors.pieces import damaged, unknown_format
from parity_cli.readers.tensors.ranges import Window, attempt_each

META_NAME = "__meta__"
GOLDEN_VERSION = 1


class GoldenRecord(msgspec.Struct):
    """The `parity` entry of `__meta__`: the dtypes that .npy headers cannot name."""

    version: int
    dtypes: dict[str, str] = {}


def read(file: Location) -> TensorSet:
    archive = Archive(Window(file))
    if archive.members and not any(member.name.endswith(".npy") for member in archive.members):
        raise archive.problem or unknown_format(file, b"PK")

    def header(member: Member) -> Array:
        array = read_array(archive.extent(member))
        if not array.data.source.sequential:
            return array
        # A new stream, so that thousands of members do not each keep a decompressor open.
        return array._replace(data=array.data._replace(source=archive.extent(member).source))

    contents = Contents(file, problems=[archive.problem] if archive.problem else [])
    names = [member.name.removesuffix(".npy") for member in archive.members]
    arrays = attempt_each(header, archive.members, file)
    if META_NAME in names:
        contents.metadata = _read_meta(arrays[names.index(META_NAME)], file)
    dtypes = _declared_dtypes(contents.metadata.pop("parity", None), file)
    for name, array in zip(names, arrays, strict=True):
        if name != META_NAME:
            add_array(contents, name, array, dtypes.get(name))
    return contents.finish("npz", ordered=True)


def _read_meta(array: Array | EvidenceError, file: Location) -> dict[str, Any]:
    if isinstance(array, EvidenceError):
        raise array
    text = array.text() if array.is_text else None
    if isinstance(text, bytes):
        text = text.decode(errors="replace")
    meta = parse_json(text, f"{file} ({META_NAME})") if text else None
    if not isinstance(meta, dict):
        raise damaged(file, f"{META_NAME} does not hold a JSON object")
    return meta


def _declared_dtypes(entry: object, file: Location) -> dict[str, str]:
    if not isinstance(entry, dict) or "version" not in entry:
        return {}
    refuse_newer(file, "a golden", entry["version"], GOLDEN_VERSION)
    return as_record(entry, GoldenRecord, file).dtypes
