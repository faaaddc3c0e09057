"""An Orbax checkpoint: one tree, or the items of one step of a CheckpointManager."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.model.tensors import TensorSet
from parity_cli.readers.json_text import read_json
from parity_cli.readers.tensors.archive import Extent
from parity_cli.readers.tensors.contents import Contents
from parity_cli.readers.tensors.frameworks.flax import add_tree
from parity_cli.readers.tensors.frameworks.ocdbt import MANIFEST, Ocdbt
from parity_cli.readers.tensors.frameworks.zarr import Store, read_array
from parity_cli.readers.tensors.objects import as_number
from parity_cli.readers.tensors.pieces import unsupported
from parity_cli.readers.tensors.ranges import attempt_each
from parity_cli.readers.tensors.shard_index import listed_file

_TREE, _STEP = "_METADATA", "_CHECKPOINT_METADATA"
_OWN = re.compile(rf"{_TREE}|{_STEP}|{MANIFEST}|d|ocdbt\.process_\w+|array_metadatas")
_EMPTY = ("None", "Dict", "List", "Tuple", "NamedTuple")
_UNNAMED_ITEM = "default"


class _Key(msgspec.Struct):
    key: str | int


class _Value(msgspec.Struct):
    value_type: str
    skip_deserialize: bool = False


class _Leaf(msgspec.Struct):
    key_metadata: list[_Key]
    value_metadata: _Value


class _Tree(msgspec.Struct):
    tree_metadata: dict[str, _Leaf]
    use_ocdbt: bool | None = None
    store_array_data_equal_to_fill_value: bool = False


class _Step(msgspec.Struct):
    item_handlers: dict[str, Any] | str | None = None


def gather(folder: Location, entries: Sequence[str]) -> dict[str, list[str]]:
    def is_own(name: str) -> bool:
        if _is_tree(folder):
            described = (folder / name / header for header in (".zarray", "zarr.json"))
            return bool(_OWN.fullmatch(name)) or any(file.is_file() for file in described)
        return name == _STEP or (folder / name).is_dir()

    return {".": list(filter(is_own, entries))}


def _is_tree(folder: Location) -> bool:
    return (folder / _TREE).is_file() or (folder / MANIFEST).is_file()


def read_group(location: Location, members: Sequence[str], _: object) -> TensorSet:
    folder = location if members else location.parent
    contents = Contents(folder)
    items = None if _is_tree(folder) else read_json(folder / _STEP, _Step).item_handlers
    if not isinstance(items, dict):
        _add_arrays(contents, folder, "")
        return contents.finish("Orbax")
    for item in sorted({*items, *(child.name for child in folder.children() if child.is_dir())}):
        prefix = "" if item == _UNNAMED_ITEM else f"{item}."
        inside = [child for child in folder.children() if child.name == item]
        try:
            _add_item(contents, inside[0] if inside else None, item, prefix)
        except EvidenceError as error:
            contents.add(item, error)
            if not prefix:
                contents.problems.append(error)
    return contents.finish("Orbax")


def _add_item(contents: Contents, folder: Location | None, item: str, prefix: str) -> None:
    """A tree of arrays, or else JSON, as which metrics, settings and iterators are saved."""
    if folder is not None and (_is_tree(folder) or (folder / "_sharding").is_file()):
        _add_arrays(contents, folder, prefix)
        return
    children = folder.children() if folder else []
    files = [file for file in children if file.name not in ("commit_success.txt", _STEP)]
    if not files:
        problem = f"lacks its item {item!r}"
        raise EvidenceError(contents.location, problem, "copy the whole folder", code="missing")
    for file in files:
        name = item if len(files) == 1 else f"{item}.{file.name}"
        add_tree(contents, name, read_json(file, Any))
    contents.state.per_rank.update(n for n in contents.values if re.search(r"process_\d+-of-", n))


def _add_arrays(contents: Contents, folder: Location, prefix: str) -> None:
    if not (folder / _TREE).is_file():
        problem = "is missing, so the save did not finish, or is of an Orbax before 0.5"
        advice = "copy it, or save the checkpoint again"
        raise EvidenceError(folder / _TREE, problem, advice, code="missing")
    tree = read_json(folder / _TREE, _Tree)
    in_ocdbt = (folder / MANIFEST).is_file() if tree.use_ocdbt is None else tree.use_ocdbt
    store: Store = Ocdbt(folder).get if in_ocdbt else partial(_plain_file, folder)
    listed = tree.tree_metadata.values()
    leaves = [(".".join(str(k.key) for k in leaf.key_metadata), leaf) for leaf in listed]
    leaves = [(name, leaf) for name, leaf in leaves if leaf.value_metadata.value_type not in _EMPTY]
    strings = folder / "_strings.json"
    texts = read_json(strings, dict[str, str]) if strings.is_file() else {}

    def read(entry: tuple[str, _Leaf]) -> object:
        name, value = entry[0], entry[1].value_metadata
        if value.value_type == "string" and name in texts:
            return texts[name]
        if value.skip_deserialize:
            raise unsupported(folder, f"{name!r} is kept in the aggregate file of an old Orbax")
        dense = tree.store_array_data_equal_to_fill_value
        tensor = read_array(store, name, folder, is_dense=dense)
        return as_number(tensor) if value.value_type == "scalar" and not tensor.shape else tensor

    for (name, _), leaf in zip(leaves, attempt_each(read, leaves, folder), strict=True):
        contents.add(prefix + name, leaf)


def _plain_file(folder: Location, key: str) -> Extent | None:
    try:
        file = listed_file(folder, key, folder / _TREE)
    except EvidenceError as error:
        if error.code != "missing":
            raise
        return None
    return Extent(file, 0, file.size())
