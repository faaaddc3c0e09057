"""Weights in several files: an index with its shards, or numbered shards alone."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import PureWindowsPath
from typing import Any

import msgspec

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.model.tensors import TensorSet
from parity_cli.model.wording import some
from parity_cli.readers import limits
from parity_cli.readers.json_text import as_record, parse_json
from parity_cli.readers.tensors.contents import Contents
from parity_cli.readers.tensors.formats import read_file
from parity_cli.readers.tensors.pieces import damaged
from parity_cli.readers.tensors.ranges import attempt_each
from parity_cli.readers.text import read_text


class ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]
    metadata: dict[str, Any] | None = None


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


def parse_index(file: Location) -> ShardIndex:
    index = as_record(parse_json(read_text(file, limits.HEADER_BYTES), file), ShardIndex, file)
    limits.TENSOR_COUNT.enforce(len(index.weight_map), file)
    return index


def read_index(file: Location) -> TensorSet:
    index = parse_index(file)
    listed: dict[str, list[str]] = {}
    for name, path in index.weight_map.items():
        listed.setdefault(path, []).append(name)

    def read_shard(path: str) -> TensorSet:
        return read_file(listed_file(file.parent, path, file), as_shard=True)

    contents = Contents(file, metadata=index.metadata or {})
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


def read_numbered_shards(folder: Location, names: Sequence[str]) -> TensorSet:
    """Files such as `model-00001-of-00004.safetensors` that came without their index."""
    contents = Contents(folder)
    files = [folder / name for name in names]
    for shard in attempt_each(partial(read_file, as_shard=True), files, folder):
        if isinstance(shard, TensorSet):
            contents.include(shard)
        else:
            contents.problems.append(shard)
    expected = int(re.findall(r"-of-(\d+)", names[0])[-1])
    if len(names) < expected:  # some writers count from 0, and so have one more
        problem = f"has {len(names)} of the {expected} shards named like {names[0]}"
        contents.problems.append(EvidenceError(folder, problem, "copy every shard", code="missing"))
    return contents.finish("shards")
