"""Turning one call into one entry: its inputs are read before it runs, its outputs after."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from parity_cli.capture.modules import Model, joined, modules_of
from parity_cli.capture.ops import private
from parity_cli.capture.ops.memory import Memory, storage_of
from parity_cli.capture.ops.recall import Recall
from parity_cli.capture.ops.roles import Role, Usage
from parity_cli.capture.ops.sites import Sites
from parity_cli.capture.ops.tensors import measure_number
from parity_cli.capture.ops.timeline import Timeline
from parity_cli.model.ops import Entry, Kind, OpTensor
from parity_cli.model.place import Stage
from parity_cli.model.tensors import dtype_name
from parity_cli.model.wording import some
from parity_cli.terms.rules import matches

_WRITES = (Role.UPDATE, Role.OVERWRITE)
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_SEQUENCES = (list, tuple)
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


def _flatten(path: str, value: Any) -> list[tuple[str, Any]]:
    if not isinstance(value, _SEQUENCES):
        return [(path, value)]
    return [leaf for at, item in enumerate(value) for leaf in _flatten(f"{path}[{at}]", item)]


def _text(value: Any) -> str:
    """Never an address, which would differ between runs."""
    if isinstance(value, _SELF_DESCRIBING) or value is None:
        return dtype_name(value)
    if isinstance(value, _SEQUENCES):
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
        self._recall = Recall()
        self._modules = [glob for name in modules for glob in (name, f"{name}.*")]
        self._hash_fn = hash_fn
        self._attributes = attributes
        self._ids = WeakIdKeyDictionary() if ids else None
        self._next_id = count()

    def mark(self, kind: Kind, name: str) -> Entry | None:
        """An entry for the present moment, without tensors."""
        if (site := self._sites.locate()) is None:
            return None
        if name == "aten::detach" and site.compiled_root is not None:
            return None  # a graph's first run makes some that later runs do not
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
            if isinstance(value, torch.Tensor):
                arguments.append((name, value, role))
                continue
            leaves = _flatten(name, value) if isinstance(value, _SEQUENCES) else ()
            found = [(p, t, role) for p, t in leaves if isinstance(t, torch.Tensor)]
            arguments += found
            if not found and value is not None:
                others.append(f"{name}={_text(value)}")
        entry.arguments = ", ".join(others)
        owners = self._owners(entry, arguments)
        call = Call(usage, entry, not self._modules or any(map(self.selects, owners)), arguments)
        if usage.copies:
            sources = (tensor for _, tensor, role in arguments if role is Role.READ)
            call.sources_defined = all(self._memory.is_defined(t, storage_of(t)) for t in sources)
        if usage.resizes:
            call.elements_before = arguments[0][1].numel()
        if call.recorded:
            self._read_inputs(call)
        return call

    def finish(self, call: Call, results: dict[str, Any]) -> None:
        """`results` holds what the call gave back, by the name that its paths start with."""
        returned = [leaf for name, value in results.items() for leaf in _flatten(name, value)]
        if call.entry.kind == "view" and self._finish_view(call, returned):
            return
        if call.entry.kind == "subclass":
            call.entry.outputs = tuple(
                self.describe(path, leaf) for path, leaf in returned if torch.is_tensor(leaf)
            )
            return
        written = [(p, t, role) for p, t, role in call.arguments if role in _WRITES]
        if mutated := {id(tensor) for _, tensor, _ in written}:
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

    def state(self, model: Model) -> Iterator[Entry]:
        """The gradients and buffers. They can be assigned or left out without any operator."""
        for path, module in modules_of(model):
            held = [(f"{k}.grad", p.grad) for k, p in module.named_parameters(recurse=False)]
            held += module.named_buffers(recurse=False)
            for name, tensor in held if self.selects(path) else ():
                record = OpTensor(path="value", dtype="none", shape=())
                if tensor is not None and not torch.nn.parameter.is_lazy(tensor):
                    record = self.describe(record.path, tensor)
                    self._measure(tensor, record, written=False)
                record.name = joined(path, name)
                yield Entry(
                    index=0,
                    step=self.timeline.step,
                    phase=Stage.BACKWARD if name.endswith(".grad") else Stage.FORWARD,
                    kind="state",
                    name=name,
                    module=path,
                    outputs=(record,),
                )

    def describe(self, path: str, tensor: torch.Tensor) -> OpTensor:
        """All but the values."""
        shape = (tensor.size(0),) if tensor.is_nested else tuple(tensor.size())
        record = OpTensor(path=path, dtype=dtype_name(tensor.dtype), shape=shape)
        if type(tensor) not in _PLAIN_TYPES:
            record.placement = private.placement_text(getattr(tensor, "placements", ())) or None
        if named := self.timeline.named(tensor):
            record.name = named.name
        if self._ids is not None:
            if tensor not in self._ids:
                self._ids[tensor] = next(self._next_id)
            record.id = self._ids[tensor]
        if self._attributes:
            present = (name for name in self._attributes if hasattr(tensor, name))
            record.attributes = {name: _text(getattr(tensor, name)) for name in present} or None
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
                    self._measure(tensor, record, written=False)
        call.entry.inputs = tuple(inputs)

    def _finish_view(self, call: Call, returned: list[tuple[str, Any]]) -> bool:
        """False where the call made a copy after all, as `to` and `reshape` may."""
        base = call.arguments[0][1]
        views = [(path, leaf) for path, leaf in returned if isinstance(leaf, torch.Tensor)]
        storages = [storage_of(view) for _, view in views]
        shared = storage_of(base)
        if any(storage is not None and storage is not shared for storage in storages):
            call.entry.kind = "op"
            self._read_inputs(call)
            return False
        if call.usage.resizes and base.numel() > call.elements_before:
            self._memory.allocated(base)
        outputs = [self.describe(path, view) for path, view in views]
        for record, (_, view), storage in zip(outputs, views, storages, strict=True):
            if storage is not None:
                offset = view.storage_offset() - base.storage_offset()
                strides = [
                    n * (size > 1) for n, size in zip(view.stride(), record.shape, strict=True)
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
            self._recall.forget(storage_of(tensor))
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
            self._measure(tensor, record, written=True)
        if record.digest:
            call.outputs.append((record, tensor))
        return record

    def _measure(self, tensor: torch.Tensor, record: OpTensor, *, written: bool) -> None:
        tensor = private.local_tensor(tensor)
        storage = storage_of(tensor)
        if not self._memory.is_defined(tensor, storage):
            record.skipped = "undefined"
            return
        self._recall.measure(tensor, storage, record, anew=written)
        if self._hash_fn is not None:
            hashed = self._hash_fn(tensor)
            record.hash = str(hashed.tolist() if isinstance(hashed, torch.Tensor) else hashed)
