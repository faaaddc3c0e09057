"""Checkpoints written by `torch.distributed.checkpoint`, whatever their chunking."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import islice

from msgspec.structs import replace

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.model.tensors import DTYPE_BITS, Piece, StoredTensor, TensorSet
from parity_cli.readers.damage import ended_early
from parity_cli.readers.tensors.archive import MAGIC, Archive
from parity_cli.readers.tensors.compressed import Zstandard
from parity_cli.readers.tensors.contents import LONE_NAME, Contents
from parity_cli.readers.tensors.dcp_frames import Frame, frame_of
from parity_cli.readers.tensors.dcp_metadata import Chunk, Entry, read_metadata, tile_exactly
from parity_cli.readers.tensors.pieces import Shape, damaged, element_count, unsupported
from parity_cli.readers.tensors.ranges import ReadAhead, Window, attempt_each
from parity_cli.readers.tensors.safetensors import read as read_safetensors
from parity_cli.readers.tensors.shard_index import listed_file
from parity_cli.readers.tensors.torch_save import Saved, open_zip
from parity_cli.readers.tensors.torch_tensors import PACKED_FLOAT4, unpacked

_METADATA = ".metadata"


def gather(folder: Location, entries: Sequence[str]) -> dict[str, list[str]]:
    """The folder itself, and the subfolders in which Accelerate saves under FSDP."""
    own = [name for name in entries if re.fullmatch(r"(__\d+)?\.metadata|.*\.distcp", name)]
    saves = [name for name in entries if re.fullmatch(r"(pytorch_model_fsdp|optimizer)_\d+", name)]
    groups = {name: [name] for name in saves if (folder / name).is_dir()}
    return groups | ({".": own} if own else {})


def read_group(location: Location, members: Sequence[str], _: object) -> TensorSet:
    folder = location if members else location.parent
    contents = Contents(folder)
    entries = _entries(folder, contents)
    reader = _ChunkReader(folder)
    wanted = [(name, entry, chunk) for name, entry in entries.items() for chunk in entry.chunks]
    known = reader.read_alike(wanted) if folder.concurrency == 1 else [None] * len(wanted)
    others = [item for item, piece in zip(wanted, known, strict=True) if piece is None]
    read = iter(attempt_each(lambda item: reader.read(*item), others, folder))
    results = (piece or next(read) for piece in known)
    for name, entry in entries.items():
        parts = list(islice(results, len(entry.chunks)))
        errors = [part for part in parts if isinstance(part, EvidenceError)]
        with contents.guarding(name):
            if errors:
                contents.add(name, errors[0])
            elif parts and isinstance(parts[0], Saved):
                parts[0].flatten_into(contents, name)
            else:
                pieces = tuple(part for part in parts if isinstance(part, Piece))
                contents.add(name, _assemble(name, entry, pieces, folder / _METADATA))
    contents.problems += reader.lost_files.values()
    contents.state.layout = _layout(entries)
    return contents.finish("distributed checkpoint")


def _layout(entries: dict[str, Entry]) -> dict[str, object]:
    """Nothing for one process. The files name no mesh, but the chunks show how they were cut."""
    chunks = {
        (name, chunk.corner, chunk.shape, chunk.stored.path.rpartition("_")[0])
        for name, entry in entries.items()
        for chunk in entry.chunks
        if chunk.stored
    }
    ranks = len({writer for *_, writer in chunks})
    return {"ranks": ranks, "chunks": chunks} if ranks > 1 else {}


def _entries(folder: Location, contents: Contents) -> dict[str, Entry]:
    """One list of items. A save without collectives leaves one for each rank, to be joined."""
    names = {child.name for child in folder.children()}
    shards = sum(name.endswith(".distcp") for name in names)
    if (folder / _METADATA).is_file():
        return read_metadata(folder / _METADATA, shards)
    ranks = {match[1] for name in names if (match := re.match(r"__(\d+)[_.]", name))}
    lists = [folder / f"__{rank}{_METADATA}" for rank in sorted(ranks, key=int)]
    if not any(file.name in names for file in lists):
        raise EvidenceError(
            folder / _METADATA,
            "is missing, so the save did not finish, or the hidden file was not copied",
            "copy it, or save the checkpoint again",
            code="missing",
        )
    entries: dict[str, Entry] = {}
    held: dict[str, set[tuple[Shape, Shape]]] = {}
    for rank, file in enumerate(lists):
        for name, entry in read_metadata(file, shards).items():
            joined = entries.setdefault(name, entry._replace(chunks=[]))
            if name not in held:
                held[name] = {chunk[:2] for chunk in joined.chunks}
            boxes = held[name]
            if joined[:2] != entry[:2] or any(chunk[:2] in boxes for chunk in entry.chunks):
                # Copies may differ, as generator states do, so none may stand for another.
                entries[f"{name} (rank {rank})"] = entry
            else:
                joined.chunks.extend(entry.chunks)
                boxes.update(chunk[:2] for chunk in entry.chunks)
    contents.notes.append(f"{folder}: saved without collectives, so each rank's copies are named")
    return entries


def _assemble(name: str, entry: Entry, pieces: tuple[Piece, ...], file: Location) -> StoredTensor:
    element_count(entry.shape, file)
    if not tile_exactly(entry.chunks, entry.shape):
        raise EvidenceError(
            file,
            f"the chunks of {name!r} do not tile its shape {list(entry.shape)}",
            "save the checkpoint again, from every rank",
            code="bad_chunks",
        )
    if entry.dtype == PACKED_FLOAT4:
        return StoredTensor(dtype="float4_e2m1fn", shape=unpacked(entry.shape), pieces=pieces)
    if entry.dtype not in DTYPE_BITS:
        raise unsupported(file, f"{name!r} has the unknown dtype {entry.dtype!r}")
    return StoredTensor(dtype=entry.dtype, shape=entry.shape, pieces=pieces)


class _ChunkReader:
    """Each stored range is a whole torch.save archive, or the start of a safetensors file."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self.lost_files: dict[str, EvidenceError] = {}
        self._listed = cache(lambda path: listed_file(folder, path, folder / _METADATA))
        self._opened = cache(self._open)
        self._safetensors = cache(read_safetensors)

    def read(self, name: str, entry: Entry, chunk: Chunk) -> Piece | Saved:
        file, window = self._window(name, chunk)
        if entry.dtype is None:
            return open_zip(Archive(window), window)
        if window.size() > len(MAGIC) and window.read(0, len(MAGIC)) == MAGIC:
            found = Contents(file)
            open_zip(Archive(window), window).flatten_into(found)
            part, key = found.finish("chunk"), LONE_NAME
        else:
            part, key = self._safetensors(file, window.start), name.partition(" (rank ")[0]
        if errors := [*part.problems, *filter(None, [part.unreadable.get(key)])]:
            raise errors[0]
        dtype, corner, shape = entry.dtype, chunk.corner, chunk.shape
        if dtype == PACKED_FLOAT4:
            dtype, corner, shape = "float4_e2m1fn", corner and unpacked(corner), unpacked(shape)
        tensor = part.tensors.get(key)
        if tensor is None or (tensor.dtype, tensor.shape) != (dtype, shape):
            raise damaged(file, f"a chunk of {name!r} is not what {_METADATA} describes")
        return replace(tensor.pieces[0], corner=corner or (0,) * len(shape))

    def read_alike(self, wanted: Sequence[tuple[str, Entry, Chunk]]) -> list[Piece | None]:
        """File by file, the chunks that are framed like an earlier one. `read` takes the rest."""
        found: list[Piece | None] = [None] * len(wanted)
        by_file = defaultdict(list)
        for at, (_, entry, chunk) in enumerate(wanted):
            if entry.dtype in DTYPE_BITS and chunk.stored and not chunk.stored.transforms:
                by_file[chunk.stored.path].append((chunk.stored.offset, chunk.stored.length, at))
        frames: dict[object, Frame | None] = {}
        for path, ranges in by_file.items():
            with suppress(EvidenceError):
                content = ReadAhead(file := self._listed(path))
                for offset, length, at in sorted(ranges):
                    if offset + length > len(content):
                        break
                    name, entry, chunk = wanted[at]
                    kind = entry.dtype, chunk.shape, length
                    if kind not in frames:
                        frames[kind] = None
                        found[at] = piece = self._read_piece(name, entry, chunk)
                        frames[kind] = frame_of(Window(file, offset, length), piece)
                    elif (frame := frames[kind]) and chunk.corner and frame.fits(content, offset):
                        start = offset + frame.piece.offset
                        found[at] = replace(
                            frame.piece, source=file, offset=start, corner=chunk.corner
                        )
        return found

    def _read_piece(self, name: str, entry: Entry, chunk: Chunk) -> Piece:
        piece = self.read(name, entry, chunk)
        assert isinstance(piece, Piece)
        return piece

    def _open(self, path: str) -> tuple[Location, int]:
        if path not in self.lost_files:
            try:
                return (file := self._listed(path)), file.size()
            except EvidenceError as error:
                self.lost_files[path] = error
        raise self.lost_files[path].with_traceback(None)

    def _window(self, name: str, chunk: Chunk) -> tuple[Location, Window]:
        if chunk.stored is None:
            raise damaged(self._folder / _METADATA, f"does not say where a chunk of {name!r} is")
        path, offset, length, transforms = chunk.stored
        file, size = self._opened(path)
        if offset + length > size:
            raise self.lost_files.setdefault(path, ended_early(file, offset + length))
        if not transforms:
            return file, Window(file, offset, length)
        if transforms == ("stream.zstd/1",):
            return file, Window(Zstandard.measured(file, offset, length))
        raise unsupported(file, f"{name!r} was written through {', '.join(transforms)}")
