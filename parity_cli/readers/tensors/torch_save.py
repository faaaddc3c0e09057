"""Files written by `torch.save`, in the zip format and in the legacy one."""

from collections.abc import Callable
from typing import Any, NamedTuple

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import ByteSource, Location
from parity_cli.model.tensors import DTYPE_BITS, TensorSet
from parity_cli.readers import limits
from parity_cli.readers.damage import ended_early
from parity_cli.readers.tensors.archive import Archive, Extent
from parity_cli.readers.tensors.contents import Contents
from parity_cli.readers.tensors.objects import interpret
from parity_cli.readers.tensors.pieces import damaged
from parity_cli.readers.tensors.ranges import Window, attempt_each
from parity_cli.readers.tensors.torch_tensors import TorchTensors, storage_dtype
from parity_cli.readers.tensors.tree import Flattener
from parity_cli.readers.tensors.unpickle import PERSISTENT_ID, Call, Global, unpickle

_FIRST_READ_BYTES = 1 << 16
_LEGACY_VERSION = 1001


class Saved(NamedTuple):
    """One saved object, still inert, and the means to find its tensors."""

    value: Any
    pickle_bytes: int
    tensors: TorchTensors
    problem: EvidenceError | None = None

    def flatten_into(self, contents: Contents, name: str = "") -> None:
        Flattener(contents, self.tensors, self.pickle_bytes).add(name, self.value)
        contents.notes += self.tensors.notes
        if self.problem:
            contents.problems.append(self.problem)


def read(file: Location) -> TensorSet:
    contents = Contents(file)
    saved = open_saved(file)
    saved.flatten_into(contents)
    contents.state.tables = _tables(saved.value, file)
    contents.state.is_shard = bool(saved.tensors.notes)
    return contents.finish("torch.save" if file.head(2) == b"PK" else "torch.save (legacy)")


def _tables(value: Any, file: Location) -> set[str]:
    """The keys under which a dictionary holds further ones."""

    def as_table(value: Any) -> dict[Any, Any]:
        is_mapping = type(value) is dict or (type(value) is Call and bool(value.items))
        table = interpret(value, file) if is_mapping else None
        return table if isinstance(table, dict) else {}

    return {key for key, item in as_table(value).items() if type(key) is str and as_table(item)}


def open_saved(file: Location) -> Saved:
    return open_zip(Archive(Window(file)), file) if file.head(2) == b"PK" else _open_legacy(file)


def open_zip(archive: Archive, file: ByteSource) -> Saved:
    members = {member.name.partition("/")[2]: member for member in archive.members}
    if "constants.pkl" in members:
        raise EvidenceError(
            file,
            "is a TorchScript program, not a saved state",
            "save the module's state_dict()",
            code="unsupported",
        )
    if "data.pkl" not in members:
        raise archive.problem or damaged(file, "the archive has no data.pkl")
    pickled = archive.content(members["data.pkl"])
    value, _ = unpickle(pickled, file)
    order = archive.content(members["byteorder"]) if "byteorder" in members else b"little"
    if order not in (b"little", b"big"):
        raise damaged(file, "the archive's byte order is damaged")
    stored = {name[5:]: member for name, member in members.items() if name.startswith("data/")}
    extents = dict(zip(stored, attempt_each(archive.extent, stored.values(), file), strict=True))
    lost = archive.problem or damaged(file, "the archive lacks a tensor's storage")
    tensors = TorchTensors(file, _lookup(extents, lost), big_endian=order == b"big")
    return Saved(value, len(pickled), tensors, archive.problem)


def _lookup(
    extents: dict[str, Extent | EvidenceError], lost: EvidenceError
) -> Callable[[str], Extent]:
    def storage(key: str) -> Extent:
        extent = extents.get(key, lost)
        if isinstance(extent, EvidenceError):
            raise extent.with_traceback(None)
        return extent

    return storage


def _open_legacy(file: ByteSource) -> Saved:
    """Five pickles, then each storage as a count of elements and the elements."""
    (_, version, _, value, keys), position = _leading_pickles(file, 5)
    if version != _LEGACY_VERSION or type(keys) is not list:
        raise damaged(file, "the header of the legacy torch format is damaged")
    pickle_bytes, size, lengths = position, file.size(), _storage_lengths(value)
    extents: dict[str, Extent | EvidenceError] = {}
    problem = None
    for key in keys:
        if type(key) is not str or key not in lengths:
            problem = damaged(file, "a storage is listed that no tensor uses")
            break
        position += 8 + lengths[key]
        if position > size:
            problem = ended_early(file, position)
            break
        extents[key] = Extent(file, position - lengths[key], lengths[key])
    if problem is None and position < size:
        problem = damaged(file, f"{size - position:,} bytes follow the last storage")
    lost = problem or damaged(file, "a tensor's storage is not listed")
    return Saved(value, pickle_bytes, TorchTensors(file, _lookup(extents, lost)), problem)


def _leading_pickles(file: ByteSource, count: int) -> tuple[list[Any], int]:
    """Their length is not recorded, so read more until they are whole."""
    data, size = b"", file.size()
    values: list[Any] = []
    position = 0
    while len(values) < count:
        try:
            value, position = unpickle(data, file, position)
            values.append(value)
        except EvidenceError as error:
            if error.code != "truncated" or len(data) == size:
                raise
            limits.PICKLE_BYTES.enforce(len(data) + 1, file)
            wanted = min(max(4 * len(data), _FIRST_READ_BYTES), size, limits.PICKLE_BYTES.most)
            data += file.read(len(data), wanted - len(data))
    return values, position


def _storage_lengths(root: Any) -> dict[str, int]:
    """The bytes of every storage that the object refers to, wherever in it."""
    lengths: dict[str, int] = {}
    pending, seen = [root], set()
    while pending:
        value = pending.pop()
        if not isinstance(value, Call | dict | list | tuple) or id(value) in seen:
            continue
        seen.add(id(value))
        match value:
            case Call(name, (("storage", Global() as kind, str(key), _, int(count), *_),)):
                if name == PERSISTENT_ID and count >= 0 and (dtype := storage_dtype(kind)):
                    lengths[key] = count * DTYPE_BITS[dtype] // 8
            case Call():
                pending += (value.args, value.state, value.items, value.elements)
            case dict():
                pending += (*value, *value.values())
            case _:
                pending += value
    return lengths
