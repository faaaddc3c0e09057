"""Flattening a saved object into dotted names, as distributed checkpoints name its leaves."""

import struct
from collections.abc import Iterable
from typing import Any

from parity_cli.model.errors import EvidenceError
from parity_cli.model.tensors import StoredTensor
from parity_cli.readers import limits
from parity_cli.readers.stores.local import MemoryLocation
from parity_cli.readers.tensors.contents import LONE_NAME, Contents
from parity_cli.readers.tensors.objects import SCALARS, fields_of, interpret
from parity_cli.readers.tensors.pieces import one_piece
from parity_cli.readers.tensors.torch_tensors import TorchTensors
from parity_cli.readers.tensors.unpickle import Call, Global

# A list of this many numbers, such as a generator's state, is one tensor and not many names.
_LONG_LIST = 64
_BYTES_PER_VALUE = 64
_MODULE_FIELDS = ("_parameters", "_buffers", "_modules")


class Budget:
    """Bounds the walk of a pickle, in which one value can be referred to without end."""

    def __init__(self, file: object, pickle_bytes: int) -> None:
        self._file = file
        self._spent = -pickle_bytes

    def spend(self, value: object, name: str, depth: int) -> None:
        limits.NESTING.enforce(depth, self._file)
        if isinstance(value, StoredTensor):
            piece = value.pieces[0]
            value = piece.source.content if isinstance(piece.source, MemoryLocation) else None
        if isinstance(value, list | tuple):
            self._spent += len(value) // 2
        elif isinstance(value, str | bytes):
            self._spent += len(value) // _BYTES_PER_VALUE
        self._spent += 1 + len(name) // _BYTES_PER_VALUE
        limits.PICKLE_EXPANSION.enforce(self._spent, self._file)


def key_text(key: Any, file: object) -> str | None:
    """A dictionary key as part of a name; None where it is an unknown object."""
    key = interpret(key, file)
    if isinstance(key, tuple):
        key = tuple(interpret(part, file) for part in key)
        return str(key) if all(isinstance(part, SCALARS) for part in key) else None
    return str(key) if isinstance(key, SCALARS) else None


class Flattener:
    def __init__(self, contents: Contents, tensors: TorchTensors, pickle_bytes: int) -> None:
        self._contents = contents
        self._tensors = tensors
        self._file = tensors.file
        self._budget = Budget(self._file, pickle_bytes)
        self._enclosing: set[int] = set()

    def add(self, name: str, saved: Any, depth: int = 0) -> None:
        try:
            value = self._meaning(saved)
        except EvidenceError as error:
            value = error
        self._budget.spend(value, name, depth)
        if isinstance(value, (StoredTensor, EvidenceError, *SCALARS)):
            self._contents.add(name or LONE_NAME, value)
        elif id(saved) in self._enclosing:
            self._refuse(name, "a reference to a value that contains it")
        else:
            self._enclosing.add(id(saved))
            for key, child in self._children(name, value):
                self.add(f"{name}.{key}" if name and key else name or key, child, depth + 1)
            self._enclosing.remove(id(saved))

    def _meaning(self, value: Any) -> Any:
        for _ in range(limits.NESTING.most):
            inner = self._tensors.interpret(value) if type(value) is Call else value
            if inner is value:
                value = interpret(value, self._file)
                return self._as_leaf(value) if isinstance(value, list | tuple) else value
            value = inner
        raise limits.NESTING.exceeded(self._file)

    def _as_leaf(self, items: list[Any] | tuple[Any, ...]) -> Any:
        if not items:
            return "[]"
        kinds = set(map(type, items)) if len(items) >= _LONG_LIST else set()
        if kinds == {float}:
            dtype, code = "float64", "d"
        elif kinds == {int} and -(1 << 63) <= min(items) <= max(items) < 1 << 63:
            dtype, code = "int64", "q"
        else:
            return items
        packed = MemoryLocation(str(self._file), struct.pack(f"<{len(items)}{code}", *items))
        return one_piece(packed, 0, dtype, (len(items),))

    def _children(self, name: str, value: Any) -> Iterable[tuple[str, Any]]:
        if isinstance(value, list | tuple):
            return ((str(index), item) for index, item in enumerate(value))
        if isinstance(value, dict):
            keys = [key if type(key) is str else key_text(key, self._file) for key in value]
            if None in keys:
                self._refuse(name, "a dictionary with objects for keys")
            pairs = zip(keys, value.values(), strict=True)
            return [(key, item) for key, item in pairs if key is not None]
        kind = "a reference to" if isinstance(value, Global) else "an object made by"
        self._refuse(name, f"{kind} {value.name}")
        return self._module_state(value) if isinstance(value, Call) else ()

    def _module_state(self, module: Call) -> list[tuple[str, Any]]:
        """A whole saved nn.Module: its class stays unknown, but its weights can be judged."""
        fields = fields_of(module) or {}
        return [("", fields[key]) for key in _MODULE_FIELDS if key in fields]

    def _refuse(self, name: str, what: str) -> None:
        name = name or "object"
        error = EvidenceError(
            self._file,
            f"{name!r} is {what}, which parity does not interpret: it runs no code from a file",
            f"save plain values, such as a state dict, or leave it out with --ignore {name!r}",
            code="uninterpreted",
        )
        self._contents.add(name, error)
