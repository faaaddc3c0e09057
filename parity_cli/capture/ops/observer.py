"""Turning one call into one entry: its inputs are read before it runs, its outputs after."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from parity_cli.capture.ops import private
from parity_cli.capture.ops.memory import Memory, is_dense, storage_of
from parity_cli.capture.ops.roles import Role, Usage
from parity_cli.capture.ops.sites import Sites
from parity_cli.capture.ops.tensors import dtype_name, measure, measure_number
from parity_cli.capture.ops.timeline import Timeline
from parity_cli.capture.recorder.modules import Model
from parity_cli.model.ops import Entry, Kind, OpTensor
from parity_cli.model.place import Stage
from parity_cli.model.wording import some
from parity_cli.policy.rules import matches

_WRITES = (Role.UPDATE, Role.OVERWRITE)
_NUMBERS = (bool, int, float, complex)
_SELF_DESCRIBING = (*_NUMBERS, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


@dataclass(slots=True)
class Call:
    """A call that has begun."""

    usage: Usage
    entry: Entry
    recorded: bool  # False outside the chosen modules, where only memory is followed
    arguments: list[tuple[str, torch.Tensor, Role]]
    sources_defined: bool = True
    elements_before: int = 0
    outputs: list[tuple[OpTensor, torch.Tensor]] = field(default_factory=list)  # those measured


def flatten(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from flatten(f"{path}[{index}]", item)
    else:
        yield path, value


def _text(value: Any) -> str:
    """Never an address, which would differ between runs."""
    if isinstance(value, _SELF_DESCRIBING) or value is None:
        return str(value).removeprefix("torch.")
    if isinstance(value, list | tuple):
        return f"[{some([_text(item) for item in value], 8)}]"
    if isinstance(value, torch.ScriptObject):
        return private.describe_script_object(value)
    return type(value).__name__


class Observer:
    def __init__(
        self,
        model: Model | None,
        *,
        modules: Sequence[str] = (),
        hash_fn: Callable[[torch.Tensor], object] | None = None,
        ids: bool = False,
        attributes: Sequence[str] = (),
    ) -> None:
        self.timeline = Timeline(model)
        self._sites = Sites(model)
        self._memory = Memory()
        self._modules = [glob for name in modules for glob in (name, f"{name}.*")]
        self._hash_fn = hash_fn
        self._attributes = attributes
        self._ids = WeakIdKeyDictionary() if ids else None  # type: ignore[no-untyped-call]
        self._next_id = count()

    def mark(self, kind: Kind, name: str) -> Entry | None:
        """An entry for the present moment, without tensors."""
        if (site := self._sites.locate()) is None:
            return None
        phase = self.timeline.phase(site, collective=kind == "collective")
        if site.module is None and site.parameter is not None and kind != "collective":
            owner = self.timeline.named(site.parameter)
            site.module = owner.module if owner else None
        return Entry(
            index=0,
            step=self.timeline.step,
            phase=phase,
            kind=kind,
            name=name,
            module=site.module or "",
            source=site.source,
            node=site.node,
        )

    def selects(self, module: str) -> bool:
        return not self._modules or any(matches(module, glob) for glob in self._modules)

    def begin(self, usage: Usage, given: dict[str, Any], kind: Kind) -> Call | None:
        if (entry := self.mark(kind, usage.name)) is None:
            return None
        arguments, others = [], []
        for name, value in given.items():
            role = usage.roles.get(name, Role.READ)
            found = [(p, t, role) for p, t in flatten(name, value) if isinstance(t, torch.Tensor)]
            arguments += found
            if not found and value is not None:
                others.append(f"{name}={_text(value)}")
        entry.arguments = ", ".join(others)
        owners = self._owners(entry, arguments)
        call = Call(usage, entry, any(map(self.selects, owners)), arguments)
        if usage.copies:
            sources = (tensor for _, tensor, role in arguments if role is Role.READ)
            call.sources_defined = all(map(self._is_defined, sources))
        if usage.resizes:
            call.elements_before = arguments[0][1].numel()
        if call.recorded:
            self._read_inputs(call)
        return call

    def finish(self, call: Call, results: dict[str, Any]) -> None:
        """`results` holds what the call gave back, by the name that its paths start with."""
        returned = [leaf for name, value in results.items() for leaf in flatten(name, value)]
        if call.entry.kind == "view" and self._finish_view(call, returned):
            return
        if call.entry.kind == "subclass":
            call.entry.outputs = tuple(
                self.describe(path, leaf) for path, leaf in returned if torch.is_tensor(leaf)
            )
            return
        written = [(p, t, role) for p, t, role in call.arguments if role in _WRITES]
        mutated = {id(tensor) for _, tensor, _ in written}
        returned = [(path, leaf) for path, leaf in returned if id(leaf) not in mutated]
        self._follow_memory(call, written, returned)
        if not call.recorded:
            return
        outputs = [self._output(call, path, tensor, mutated=True) for path, tensor, _ in written]
        for path, leaf in returned:
            if isinstance(leaf, torch.Tensor):
                outputs.append(self._output(call, path, leaf))
            elif type(leaf) in _NUMBERS:
                outputs.append(measure_number(leaf, path))
        call.entry.outputs = tuple(outputs)

    def describe(self, path: str, tensor: torch.Tensor) -> OpTensor:
        """All but the values."""
        shape = (tensor.size(0),) if tensor.is_nested else tuple(tensor.shape)
        record = OpTensor(path=path, dtype=dtype_name(tensor.dtype), shape=shape)
        if private.is_wrapper(tensor):
            record.placement = private.placement_text(getattr(tensor, "placements", ())) or None
        if named := self.timeline.named(tensor):
            record.name = named.name
        if self._ids is not None:
            if tensor not in self._ids:
                self._ids[tensor] = next(self._next_id)
            record.id = self._ids[tensor]
        if present := [name for name in self._attributes if hasattr(tensor, name)]:
            record.attributes = {name: _text(getattr(tensor, name)) for name in present}
        return record

    def _owners(self, entry: Entry, arguments: list[tuple[str, torch.Tensor, Role]]) -> set[str]:
        """An update runs in no module, so it belongs to those whose tensors it touches."""
        if entry.phase is not Stage.OPTIMIZER or entry.module:
            return {entry.module}
        owners = {named.module for _, t, _ in arguments if (named := self.timeline.named(t))}
        if len(owners) == 1:
            (entry.module,) = owners
        return owners or {""}

    def _read_inputs(self, call: Call) -> None:
        inputs = [self.describe(path, tensor) for path, tensor, _ in call.arguments]
        if call.entry.kind not in ("view", "subclass"):
            for record, (_, tensor, role) in zip(inputs, call.arguments, strict=True):
                if role in (Role.READ, Role.UPDATE):
                    self._measure(tensor, record)
        call.entry.inputs = tuple(inputs)

    def _finish_view(self, call: Call, returned: list[tuple[str, Any]]) -> bool:
        """False where the call made a copy after all, as `to` and `reshape` may."""
        base = call.arguments[0][1]
        views = [(path, leaf) for path, leaf in returned if isinstance(leaf, torch.Tensor)]
        plain = [view for _, view in views if not private.is_wrapper(view)]
        if any(storage_of(view) is not storage_of(base) for view in plain):
            call.entry.kind = "op"
            self._read_inputs(call)
            return False
        if call.usage.resizes and base.numel() > call.elements_before:
            self._memory.allocated(base)
        outputs = [self.describe(path, view) for path, view in views]
        for record, (_, view) in zip(outputs, views, strict=True):
            if is_dense(view):
                offset = view.storage_offset() - base.storage_offset()
                strides = [
                    step * (size > 1) for step, size in zip(view.stride(), view.shape, strict=True)
                ]
                record.layout = f"{record.dtype}{offset:+}{strides}"
        call.entry.outputs = tuple(outputs)
        return True

    def _follow_memory(
        self,
        call: Call,
        written: list[tuple[str, torch.Tensor, Role]],
        returned: list[tuple[str, Any]],
    ) -> None:
        for _, tensor, role in written:
            if role is Role.OVERWRITE:
                self._memory.overwritten(tensor, defined=call.sources_defined)
            else:
                self._memory.updated(tensor)
        for path, leaf in returned:
            if not isinstance(leaf, torch.Tensor):
                continue
            if call.usage.allocates:
                self._memory.allocated(leaf)
            elif path in call.usage.scratch or not call.sources_defined:
                self._memory.scratch(leaf)

    def _output(
        self, call: Call, path: str, tensor: torch.Tensor, *, mutated: bool = False
    ) -> OpTensor:
        record = self.describe(path, tensor)
        record.mutated = mutated
        if call.usage.in_flight or call.usage.allocates:
            record.skipped = "undefined"
        else:
            self._measure(tensor, record)
        if record.digest:
            call.outputs.append((record, tensor))
        return record

    def _is_defined(self, tensor: torch.Tensor) -> bool:
        return private.is_wrapper(tensor) or self._memory.is_defined(tensor)

    def _measure(self, tensor: torch.Tensor, record: OpTensor) -> None:
        tensor = private.local_tensor(tensor)
        if not self._is_defined(tensor):
            record.skipped = "undefined"
            return
        measure(tensor, record)
        if self._hash_fn is not None:
            hashed = self._hash_fn(tensor)
            record.hash = str(hashed.tolist() if isinstance(hashed, torch.Tensor) else hashed)
