"""What the readers of checkpoints with a file for each rank share."""

import math
from collections.abc import Collection, Sequence
from itertools import islice
from typing import Any

from msgspec.structs import replace

from parity_cli.model.errors import EvidenceError
from parity_cli.model.saved_state import Replica
from parity_cli.model.source import Location
from parity_cli.model.tensors import StoredTensor, span
from parity_cli.model.wording import count, some
from parity_cli.numerics import views
from parity_cli.numerics.dtypes import item_bytes
from parity_cli.readers.json_text import as_record
from parity_cli.readers.tensors.contents import Contents
from parity_cli.readers.tensors.objects import interpret
from parity_cli.readers.tensors.pieces import Shape, damaged
from parity_cli.readers.tensors.settings import plain_value
from parity_cli.readers.tensors.torch_save import open_saved

Leaves = dict[str, object]  # tensors, plain values, and an EvidenceError for what is unreadable


class RankFile:
    """A `torch.save` of a dictionary. Its descriptions are taken out, and the rest flattened."""

    def __init__(self, file: Location) -> None:
        self.file = file
        self._saved = open_saved(file)
        if self._saved.problem:
            raise self._saved.problem
        self._top = interpret(self._saved.value, file)
        if isinstance(self._top, list):  # one entry for each of several optimizers
            self._top = {at: item for at, item in enumerate(self._top) if item is not None}
        if not isinstance(self._top, dict):
            raise damaged(file, "does not hold a dictionary")

    def take(self, path: str, kind: Any = Any) -> Any:
        """Remove the entry at a dotted path, and return it as plain values of that type."""
        value = plain_value(self._saved, self.drop(path), self.file)
        return None if value is None else as_record(value, kind, f"{self.file} ({path})")

    def drop(self, path: str) -> object:
        *parents, key = path.split(".")
        table = self._top
        for parent in parents:
            table = interpret(table.get(parent), self.file)
            if not isinstance(table, dict):
                return None
        return table.pop(key, None)

    def leaves(self) -> Leaves:
        found = Contents(self.file)
        self._saved._replace(value=self._top).flatten_into(found)
        return {**found.tensors, **found.values, **found.unreadable}


def below(leaves: Leaves, prefix: str) -> Leaves:
    """Remove the leaves whose names start so, and return them without the prefix."""
    return {n.removeprefix(prefix): leaves.pop(n) for n in list(leaves) if n.startswith(prefix)}


def add_copy(contents: Contents, name: str, leaf: object, file: object) -> None:
    """Add what several ranks hold alike. The first stands for all, and the rest must equal it."""
    if name not in contents:
        contents.add(name, leaf)
    elif name not in contents.unreadable:
        first = contents.tensors.get(name, contents.values.get(name))
        add_replica(contents, name, first, leaf, file)


def add_replica(contents: Contents, name: str, first: object, copy: object, file: object) -> None:
    if isinstance(copy, EvidenceError):
        contents.problems.append(copy)
    elif not isinstance(first, EvidenceError) and first != copy:
        contents.state.replicas.append(Replica(name, first, copy, str(file)))


def add_per_rank(contents: Contents, name: str, leaf: object) -> None:
    contents.add(name, leaf)
    contents.state.per_rank.add(name)


def add_unjoined(contents: Contents, name: str, leaf: object) -> None:
    contents.add(name, leaf)
    contents.state.unjoined.add(name)


def require_ranks(folder: Location, what: str, present: Collection[int], size: int) -> None:
    """Raise unless the files are those of the ranks from 0 up to `size`."""
    if lost := list(islice((rank for rank in range(size) if rank not in present), 6)):
        problem = f"lacks the {what} of rank {some(lost[:5])}{' and more' * (len(lost) > 5)}"
        raise lost_rank(folder, f"{problem}, of {count(size, 'rank')}")
    if stale := sorted(rank for rank in present if rank >= size):
        raise EvidenceError(
            folder,
            f"was saved by {count(size, 'rank')}, but also has the {what} of rank {some(stale)}",
            "remove what an earlier save left there",
            code="ambiguous",
        )


def lost_rank(folder: object, problem: str) -> EvidenceError:
    advice = "copy the files of every rank, or save the checkpoint again"
    return EvidenceError(folder, problem, advice, code="missing_rank")


def joined(parts: Sequence[object], axis: int, name: str, file: object) -> StoredTensor:
    """The ranks' parts, end to end."""
    tensors = [as_tensor(part, name, file) for part in parts]
    forms = {(t.dtype, len(t.shape), views.with_axis(t.shape, axis, 0)) for t in tensors}
    if len(forms) != 1 or axis >= len(tensors[0].shape):
        raise damaged(file, f"the ranks' parts of {name!r} do not fit together")
    return views.concatenate(tensors, axis)


def as_tensor(leaf: object, name: str, file: object) -> StoredTensor:
    if isinstance(leaf, EvidenceError):
        raise leaf
    if not isinstance(leaf, StoredTensor):
        raise damaged(file, f"a rank has no part of {name!r}")
    return leaf


def unflatten(flat: StoredTensor, start: int, shape: Shape) -> StoredTensor:
    """The tensor of that shape whose elements lie in a vector from `start` on. Nothing is read."""
    run, size = views.narrow(flat, 0, start, math.prod(shape)), item_bytes(flat.dtype)
    pieces = []
    for piece in run.pieces:
        [first], [length], [step] = piece.corner, piece.shape, piece.strides
        strides = tuple(step * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        offset = piece.offset
        for corner, box in views.boxes_of_range(first, first + length, shape) if length else ():
            place = {"corner": corner, "shape": box, "strides": strides}
            pieces.append(replace(piece, offset=offset, length=span(box, strides) * size, **place))
            offset += math.prod(box) * step * size
    return StoredTensor(dtype=flat.dtype, shape=shape, pieces=tuple(pieces))


def unstack(tensor: StoredTensor) -> list[StoredTensor]:
    """The slices along the first axis."""
    tensor, size = views.bytewise(tensor), item_bytes(tensor.dtype)
    slices: list[list[Any]] = [[] for _ in range(tensor.shape[0])]
    for piece in tensor.pieces:
        corner, shape, strides = piece.corner[1:], piece.shape[1:], piece.strides[1:]
        part = replace(piece, corner=corner, shape=shape, strides=strides)
        for at in range(piece.shape[0] if math.prod(shape) else 0):
            offset, length = (
                piece.offset + at * piece.strides[0] * size,
                span(shape, strides) * size,
            )
            slices[piece.corner[0] + at].append(replace(part, offset=offset, length=length))
    return [replace(tensor, shape=tensor.shape[1:], pieces=tuple(pieces)) for pieces in slices]
