"""A saved settings object, such as `training_args.bin`, as plain values."""

from typing import Any

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.model.tensors import StoredTensor
from parity_cli.readers import limits
from parity_cli.readers.tensors.objects import fields_of, interpret
from parity_cli.readers.tensors.torch_save import Saved, open_saved
from parity_cli.readers.tensors.tree import Budget
from parity_cli.readers.tensors.unpickle import Call, Global

CLASS_KEY = "!class"


def read_inert_object(file: Location) -> dict[str, Any]:
    limits.CONFIG_BYTES.enforce(file.size(), file)
    saved = open_saved(file)
    if saved.problem:
        raise saved.problem
    settings = _Plain(saved, file).of(saved.value, 0)
    if not isinstance(settings, dict):
        raise EvidenceError(
            file, "does not hold an object with fields", "give a config", code="unknown_format"
        )
    settings.pop(CLASS_KEY, None)
    return settings


def plain_value(saved: Saved, value: Any, file: Location) -> Any:
    """One part of what was saved, with any object shown by its class and fields."""
    return _Plain(saved, file).of(value, 0)


class _Plain:
    """Shows any object by its class and fields, since settings are compared as written."""

    def __init__(self, saved: Saved, file: Location) -> None:
        self._tensors = saved.tensors
        self._file = file
        self._budget = Budget(file, saved.pickle_bytes)
        self._enclosing: set[int] = set()

    def of(self, saved: Any, depth: int) -> Any:
        value = self._tensors.interpret(saved) if isinstance(saved, Call) else saved
        value = interpret(value, self._file)
        self._budget.spend(value, "", depth)
        if id(saved) in self._enclosing:
            return "<enclosing value>"
        self._enclosing.add(id(saved))
        plain = self._convert(value, depth + 1)
        self._enclosing.remove(id(saved))
        return plain

    def _convert(self, value: Any, depth: int) -> Any:
        match value:
            case dict():
                return {str(self.of(k, depth)): self.of(item, depth) for k, item in value.items()}
            case list() | tuple():
                return [self.of(item, depth) for item in value]
            case bytes():
                return value.hex()
            case Global(name):
                return name
            case StoredTensor(pieces=(piece,)):
                content = piece.source.read(piece.offset, piece.length).hex()
                self._budget.spend(content, "", depth)
                return f"{value.dtype}{list(value.shape)} {content}"
            # The two ways in which Python saves a member of an enum.
            case Call("builtins.getattr", (Global(), str(member))):
                return member
            case Call(_, (str() | int() as member,), None, None, None):
                return member
            case Call():
                return self._convert(_described(value), depth)
        return value


def _described(call: Call) -> dict[Any, Any]:
    fields = fields_of(call)
    parts = {"args": call.args, "items": call.items, "elements": call.elements}
    if fields is None:
        parts["state"] = call.state
    given = {f"!{name}": part for name, part in parts.items() if part not in (None, ())}
    return {CLASS_KEY: call.name, **given, **(fields or {})}
