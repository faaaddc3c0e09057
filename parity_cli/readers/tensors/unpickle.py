"""Reading pickles as data. Nothing is imported, built or called.

Python's own unpickler cannot be made safe by overriding `find_class` alone: a few bytes still
make it allocate gigabytes, or overflow the C stack while hashing a key.
"""

import pickle
import struct
from collections.abc import Callable
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from msgspec import Struct

from parity_cli.readers import limits
from parity_cli.readers.damage import truncated
from parity_cli.readers.tensors.pieces import damaged

PERSISTENT_ID = "<persistent id>"
_OPERATIONS_PER_CHECK = 1 << 16
_MOST_INTEGER_BYTES = 1024
_MOST_KEY_PARTS = 64
_UINT32 = struct.Struct("<I").unpack_from


@dataclass(frozen=True, slots=True)
class Global:
    """A class, function or constant, by its dotted name."""

    name: str


class Call(Struct, eq=False):
    """An object that was not made: what would have been called, and what was done to it."""

    name: str
    args: tuple[Any, ...]
    state: Any = None
    items: dict[Any, Any] | None = None
    elements: list[Any] | None = None

    __repr__ = object.__repr__  # its parts may repeat without end


class _Stop(Exception):
    pass


def unpickle(data: bytes, file: object, start: int = 0, *, allowance: int = 0) -> tuple[Any, int]:
    """The value, in built-in types, `Global` and `Call`; and where its pickle ends.

    `allowance` is how many operations beyond the limit the evidence around it justifies.
    """
    machine = _Machine(data, file, start)
    try:
        for _ in range(0, limits.PICKLE_OPERATIONS.most + allowance, _OPERATIONS_PER_CHECK):
            machine.run(_OPERATIONS_PER_CHECK)
            limits.PICKLE_STACK.enforce(len(machine.stack) + len(machine.marks), file)
    except _Stop:
        return machine.stack[-1], machine.position
    except (LookupError, TypeError, ValueError, AttributeError, struct.error) as error:
        if machine.position >= len(data):
            raise truncated(file, "a pickle ends early") from error
        raise damaged(file, f"a pickle is damaged near its byte {machine.position:,}") from error
    raise limits.PICKLE_OPERATIONS.exceeded(file)


class _Machine:
    """Each operation takes the unsigned number that follows its opcode."""

    def __init__(self, data: bytes, file: object, position: int) -> None:
        self.data = data
        self.file = file
        self.position = position
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def run(self, count: int) -> None:
        """The operations that make up most of a large pickle are done in place."""
        data, stack, memo, at = self.data, self.stack, self.memo, self.position
        push = stack.append
        try:
            for _ in repeat(None, count):
                code = data[at]
                at += 1
                if code == 0x94:  # MEMOIZE
                    memo[len(memo)] = stack[-1]
                elif code == 0x6A:  # LONG_BINGET
                    at += 4
                    push(memo[_UINT32(data, at - 4)[0]])
                elif code == 0x68:  # BINGET
                    at += 1
                    push(memo[data[at - 1]])
                elif code == 0x4B:  # BININT1
                    at += 1
                    push(data[at - 1])
                elif code == 0x28:  # MARK
                    self.marks.append(len(stack))
                elif code == 0x85:  # TUPLE1
                    stack[-1] = (stack[-1],)
                elif code == 0x86:  # TUPLE2
                    stack[-1] = (stack[-2], stack.pop())
                elif code in (0x52, 0x81):  # REDUCE, NEWOBJ
                    if type(args := stack.pop()) is not tuple:
                        raise TypeError
                    stack[-1] = Call(stack[-1].name, args)
                elif code == 0x29:  # EMPTY_TUPLE
                    push(())
                elif code == 0x7D:  # EMPTY_DICT
                    push({})
                elif code == 0x62:  # BUILD
                    state = stack.pop()
                    if type(stack[-1]) is not Call:
                        raise TypeError
                    stack[-1].state = state
                elif code == 0x75:  # SETITEMS
                    self.set_items(self.pop(0))
                elif code in _OPERATIONS:
                    operation, width = _OPERATIONS[code]
                    self.position = end = at + width
                    operation(self, int.from_bytes(data[at:end], "little") if width else 0)
                    at = self.position
                else:
                    at -= 1
                    raise KeyError(code)
        finally:
            self.position = max(at, self.position)

    def take(self, length: int) -> bytes:
        start = self.position
        self.position += length
        if self.position > len(self.data):
            raise IndexError
        return self.data[start : self.position]

    def line(self) -> str:
        end = self.data.find(b"\n", self.position)
        return self.take((len(self.data) if end < 0 else end) + 1 - self.position)[:-1].decode()

    def pop(self, count: int) -> list[Any]:
        """The top `count` values, or with 0 all those since the last mark."""
        start = len(self.stack) - count if count else self.marks.pop()
        if start < 0:
            raise IndexError
        values = self.stack[start:]
        del self.stack[start:]
        return values

    def text(self, length: int) -> None:
        self.stack.append(self.take(length).decode(errors="surrogatepass"))

    def long(self, length: int) -> None:
        if length > _MOST_INTEGER_BYTES:
            raise ValueError
        self.stack.append(int.from_bytes(self.take(length), "little", signed=True))

    def put(self, index: int) -> None:
        self.memo[index] = self.stack[-1]

    def name(self, module: str, name: str) -> None:
        if len(module) + len(name) > 1024 or not (type(module) is type(name) is str):
            raise ValueError
        module = "builtins" if module == "__builtin__" else module
        self.stack.append(Global(f"{module}.{name}"))

    def call(self, callee: Any, args: Any, *keywords: Any) -> None:
        if type(args) is not tuple:
            raise TypeError
        self.stack.append(Call(callee.name, args + keywords if any(keywords) else args))

    def append(self, values: list[Any]) -> None:
        target = self.stack[-1]
        if type(target) is Call:
            target.elements = target.elements or []
            target = target.elements
        target.extend(values)

    def set_items(self, values: list[Any]) -> None:
        target = self.stack[-1]
        if type(target) is Call:
            target.items = target.items or {}
            target = target.items
        if type(target) is not dict or len(values) % 2:
            raise TypeError
        items = iter(values)
        for key in items:
            if type(key) is tuple:
                self._require_small(key)
            target[key] = next(items)

    def _require_small(self, key: tuple[Any, ...]) -> None:
        """Hashing walks a key, through every repeated reference and to any depth."""
        parts = [key]
        for part in parts:
            if type(part) is tuple:
                parts += part
            if len(parts) > _MOST_KEY_PARTS:
                raise limits.NESTING.exceeded(self.file)

    def stop(self, _: int) -> None:
        if len(self.stack) != 1:
            raise ValueError
        raise _Stop

    def protocol(self, version: int) -> None:
        if version > 5:
            raise ValueError


_Operation = Callable[[_Machine, int], Any]


def _pushing(make: Callable[[_Machine, int], Any]) -> _Operation:
    return lambda machine, number: machine.stack.append(make(machine, number))


def _widths(operation: _Operation, **opcodes: int) -> dict[int, tuple[_Operation, int]]:
    return {getattr(pickle, name)[0]: (operation, width) for name, width in opcodes.items()}


# Protocols 2 to 5, which are those that torch can write, less what `run` does itself.
_OPERATIONS = {
    **_widths(_Machine.protocol, PROTO=1),
    **_widths(lambda m, n: None, FRAME=8),
    **_widths(_Machine.stop, STOP=0),
    **_widths(lambda m, n: m.stack.pop(), POP=0),
    **_widths(lambda m, n: m.pop(0), POP_MARK=0),
    **_widths(_Machine.put, BINPUT=1, LONG_BINPUT=4),
    # Scalars
    **_widths(lambda m, n: m.stack.append(None), NONE=0),
    **_widths(lambda m, n: m.stack.append(True), NEWTRUE=0),
    **_widths(lambda m, n: m.stack.append(False), NEWFALSE=0),
    **_widths(lambda m, n: m.stack.append(n), BININT2=2),
    **_widths(lambda m, n: m.stack.append(n - (n >> 31 << 32)), BININT=4),
    **_widths(_Machine.long, LONG1=1, LONG4=4),
    **_widths(_pushing(lambda m, n: struct.unpack(">d", m.take(8))[0]), BINFLOAT=0),
    **_widths(_Machine.text, SHORT_BINUNICODE=1, BINUNICODE=4, BINUNICODE8=8),
    **_widths(_pushing(lambda m, n: m.take(n).decode("latin-1")), SHORT_BINSTRING=1, BINSTRING=4),
    **_widths(_pushing(_Machine.take), SHORT_BINBYTES=1, BINBYTES=4, BINBYTES8=8, BYTEARRAY8=8),
    # Containers
    **_widths(lambda m, n: m.stack.append(tuple(m.pop(0))), TUPLE=0),
    **_widths(lambda m, n: m.stack.append(tuple(m.pop(3))), TUPLE3=0),
    **_widths(lambda m, n: m.stack.append([]), EMPTY_LIST=0),
    **_widths(lambda m, n: m.append(m.pop(1)), APPEND=0),
    **_widths(lambda m, n: m.append(m.pop(0)), APPENDS=0, ADDITEMS=0),
    **_widths(lambda m, n: m.set_items(m.pop(2)), SETITEM=0),
    **_widths(_pushing(lambda m, n: Call("builtins.set", ())), EMPTY_SET=0),
    **_widths(_pushing(lambda m, n: Call("builtins.set", (m.pop(0),))), FROZENSET=0),
    # Objects
    **_widths(lambda m, n: m.name(m.line(), m.line()), GLOBAL=0),
    **_widths(lambda m, n: m.name(*m.pop(2)), STACK_GLOBAL=0),
    **_widths(lambda m, n: m.call(*m.pop(3)), NEWOBJ_EX=0),
    **_widths(_pushing(lambda m, n: Call(PERSISTENT_ID, (m.stack.pop(),))), BINPERSID=0),
}
