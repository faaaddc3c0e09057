"""The `shard-*` files of DCP's HuggingFaceStorageWriter, joined by the offsets in their headers."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence

import msgspec
from msgspec.structs import replace

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.model.tensors import StoredTensor, TensorSet
from parity_cli.readers import limits
from parity_cli.readers.json_text import as_record, parse_json
from parity_cli.readers.tensors.contents import Contents
from parity_cli.readers.tensors.dcp_metadata import Chunk, tile_exactly
from parity_cli.readers.tensors.formats import HF_SHARDS
from parity_cli.readers.tensors.frameworks.last_ranks import sign_of_lost_ranks
from parity_cli.readers.tensors.frameworks.ranks import add_replica, lost_rank, require_ranks
from parity_cli.readers.tensors.pieces import Shape, as_shape, damaged, element_count
from parity_cli.readers.tensors.ranges import attempt_each

_FILE = re.compile(r"shard-(\d{1,9})-model-(\d{1,9})-of-(\d{1,9})\.safetensors")


class _Place(msgspec.Struct):
    saved_offsets: list[int]


def gather(_: Location, entries: Sequence[str]) -> dict[str, list[str]]:
    return {HF_SHARDS: list(filter(_FILE.fullmatch, entries))}


def read_group(
    folder: Location, names: Sequence[str], read_part: Callable[[Location], TensorSet]
) -> TensorSet:
    contents = Contents(folder)
    contents.state.open_ended = True
    chunks: dict[str, dict[Shape, StoredTensor]] = defaultdict(dict)
    lost: dict[str, EvidenceError] = {}
    for shard in attempt_each(read_part, [folder / name for name in names], folder):
        if isinstance(shard, EvidenceError):
            raise shard  # without its header, no tensor's shape is known
        contents.problems += shard.problems
        lost |= shard.unreadable
        for name, corner in _corners(shard).items():
            tensor = shard.tensors[name]
            first = chunks[name].get(corner)
            if first is None or not first.elements:
                chunks[name][corner] = tensor
            elif tensor.elements:
                add_replica(contents, name, first, tensor, shard.label)
    for name in chunks | lost:
        with contents.guarding(name):
            contents.add(name, lost.get(name) or _whole(name, chunks[name], folder))
    _require_files(folder, names)
    if sign := sign_of_lost_ranks(contents.tensors, folder):
        contents.problems.append(lost_rank(folder, f"seems to lack its last shards: {sign}"))
    return contents.finish("safetensors shards of DCP")


def _corners(shard: TensorSet) -> dict[str, Shape]:
    text = shard.metadata.get("DCP_SHARDING_INFO")
    places = parse_json(text, shard.label) if isinstance(text, str) else {}
    places = as_record(places, dict[str, _Place], shard.label)
    corners = {}
    for name, tensor in shard.tensors.items():
        if name not in places or len(places[name].saved_offsets) != len(tensor.shape):
            raise damaged(shard.label, f"its header does not say where {name!r} belongs")
        corners[name] = as_shape(places[name].saved_offsets, shard.label)
    return corners


def _whole(name: str, chunks: dict[Shape, StoredTensor], folder: Location) -> StoredTensor:
    if len({(chunk.dtype, len(corner)) for corner, chunk in chunks.items()}) > 1:
        raise damaged(folder, f"the ranks' parts of {name!r} do not fit together")
    ends = (map(sum, zip(corner, t.shape, strict=True)) for corner, t in chunks.items())
    shape = tuple(map(max, zip(*ends, strict=True)))
    element_count(shape, folder)
    pieces = tuple(replace(t.pieces[0], corner=at) for at, t in chunks.items() if t.elements)
    if not tile_exactly([Chunk(piece.corner, piece.shape, None) for piece in pieces], shape):
        raise lost_rank(folder, f"the shards of {name!r} do not tile its shape {list(shape)}")
    return StoredTensor(dtype=next(iter(chunks.values())).dtype, shape=shape, pieces=pieces)


def _require_files(folder: Location, names: Sequence[str]) -> None:
    """A rank writes only the files that it has tensors for, but each is written by some rank."""
    numbers = [tuple(map(int, found.groups())) for found in map(_FILE.fullmatch, names) if found]
    ranks, files, totals = map(set, zip(*numbers, strict=True))
    limits.RANKS.enforce(max(ranks | totals), folder)
    if len(totals) > 1:
        advice = "remove what an earlier save left there"
        raise EvidenceError(folder, "holds the shards of two saves", advice, code="ambiguous")
    require_ranks(folder, "shards", {rank - 1 for rank in ranks}, max(ranks))
    if absent := set(range(1, totals.pop() + 1)) - files:
        raise lost_rank(folder, f"has no shard of the file model-{min(absent):05d}")
