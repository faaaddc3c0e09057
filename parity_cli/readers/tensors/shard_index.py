"""Weights in several files, with an index that says which holds each tensor."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

import msgspec

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.model.tensors import TensorSet
from parity_cli.model.wording import some
from parity_cli.readers import limits
from parity_cli.readers.json_text import as_record, parse_json
from parity_cli.readers.tensors.contents import Contents
from parity_cli.readers.tensors.pieces import damaged
from parity_cli.readers.tensors.ranges import attempt_each
from parity_cli.readers.tensors.repeated import parsed_once
from parity_cli.readers.text import read_text


class ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]
    metadata: dict[str, Any] | None = None


class _Listing(NamedTuple):
    shards: dict[str, list[str]]  # each file's path, with the names that it should hold
    metadata: dict[str, Any]


def listed_file(folder: Location, path: str, lister: Location) -> Location:
    """A file that an index names. The name must stay inside; a link there may lead anywhere."""
    parts = PureWindowsPath(path)  # which knows both kinds of slash, and drives
    if not parts.parts or parts.anchor or ".." in parts.parts or not path.isprintable():
        raise EvidenceError(
            lister,
            f"names the file {path!r}, which is outside its folder",
            "keep the shards beside the file that lists them",
            code="unsafe_path",
        )
    file = folder / path
    if not file.is_file():
        problem = f"is listed in {lister.name} but is missing"
        raise EvidenceError(file, problem, "copy that shard, or save again", code="missing")
    return file


def _read_index(file: Location) -> _Listing:
    text = read_text(file, limits.HEADER_BYTES)
    return parsed_once(lambda: _parse_index(text, file), text)


def _parse_index(text: str, file: Location) -> _Listing:
    try:
        index = msgspec.json.decode(text, type=ShardIndex)
    except (msgspec.MsgspecError, ValueError, RecursionError):  # the slower way says what is wrong
        index = as_record(parse_json(text, file), ShardIndex, file)
    limits.TENSOR_COUNT.enforce(len(index.weight_map), file)
    shards = defaultdict(list)
    for name, path in index.weight_map.items():
        shards[path].append(name)
    return _Listing(dict(shards), index.metadata or {})


def gather(folder: Location, entries: Sequence[str]) -> dict[str, list[str]]:
    groups = {}
    for index in (name for name in entries if name.endswith(".index.json")):
        try:
            shards = set(_read_index(folder / index).shards)
        except EvidenceError:  # reading the index will report it
            shards = {name for name in entries if "-of-" in name}
        groups[index] = [index, *(name for name in entries if name in shards)]
    return groups


def read_group(file: Location, _: object, read_part: Callable[[Location], TensorSet]) -> TensorSet:
    listed, metadata = _read_index(file)

    def read_shard(path: str) -> TensorSet:
        return read_part(listed_file(file.parent, path, file))

    contents = Contents(file, metadata=dict(metadata))
    shards = attempt_each(read_shard, listed, file)
    for shard in shards:
        if isinstance(shard, TensorSet):
            contents.include(shard)
    for names, shard in zip(listed.values(), shards, strict=True):
        _hold_to_index(contents, names, shard)
    return contents.finish("sharded index")


def _hold_to_index(contents: Contents, names: list[str], shard: TensorSet | EvidenceError) -> None:
    """The index and the shard must list the same tensors."""
    index_name = contents.location.name
    if isinstance(shard, EvidenceError):
        # Also a problem of the whole, since ignoring its names cannot vouch for the file.
        contents.problems.append(shard)
        for name in names:
            if name not in contents:
                contents.add(name, shard)
        return
    held = {*shard.tensors, *shard.values, *shard.unreadable}
    if held == set(names):
        return
    for name in names:
        if name not in held and name not in shard.aliases:
            error = damaged(shard.label, f"lacks {name!r}, which {index_name} says it holds")
            if name in contents:
                contents.problems.append(error)
            else:
                contents.add(name, error)
    if unlisted := sorted(held.difference(names)):
        problem = f"holds {some(unlisted)}, which {index_name} does not list for it"
        contents.problems.append(damaged(shard.label, problem))
