"""Saving the logs of a user's own `DebugMode` session as an op trace."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import torch

from parity_cli.capture.modules import Model
from parity_cli.capture.ops import private
from parity_cli.capture.ops.observer import Call, Observer
from parity_cli.capture.ops.roles import Role, Usage, usage_of
from parity_cli.capture.ops.sites import dotted_path, user_line
from parity_cli.capture.ops.tensors import measure
from parity_cli.capture.ops.tracer import named_arguments
from parity_cli.capture.ops.writer import TraceWriter
from parity_cli.model.errors import UsageError
from parity_cli.model.ops import Entry, Kind, OpTensor
from parity_cli.model.place import Stage
from parity_cli.model.wording import without_addresses

_RECORD_KEY = "parity"
# DebugMode keeps shapes only in text, such as `dt$3: f32[8, 32]| S(0)`.
_TENSOR = re.compile(
    r"\b[df]?t(?:\$(?P<id>\d+))?: (?P<dtype>\w+)\[(?P<shape>[\d, ]*)\](?:\{.*?\})?"
    r"(?:\| (?P<placement>(?:_?[A-Z]\w*(?:\([^)]*\))?(?:\[\d+\])?)+))?"
)


@contextmanager
def log_digests(model: Model | None = None) -> Iterator[None]:
    """Make any DebugMode in this block keep what `record_ops` would, for `save_debug_mode`."""
    observer = Observer(model)
    begun: list[Call | None] = []

    def before(operator: Any, types: Any, args: Any, kwargs: Any, entry: Any) -> None:
        usage = usage_of(operator)
        kind: Kind = "subclass" if private.has_wrappers(types) else usage.kind
        given = named_arguments(usage, args, kwargs)
        begun.append(private.unobserved(observer.begin, usage, given, kind))

    def after(operator: Any, types: Any, args: Any, kwargs: Any, result: Any) -> Any:
        if (call := begun.pop()) is None:
            return None
        if call.entry.kind == "collective" and not call.usage.in_flight:
            private.wait_for_collective(call.usage.name, result)
        private.unobserved(observer.finish, call, {"out": result})
        return {_RECORD_KEY: call.entry}

    with observer.timeline.following(0, count_steps=False), private.debug_mode_hooks(before, after):
        yield


def save_debug_mode(path: str | os.PathLike[str], mode: Any, *, step: int = 1) -> Path:
    """Write a DebugMode, or its `logs`, to `<path>/ops/rank<R>.jsonl`.

    Values come from `log_digests`, else `DebugMode.record_outputs`, else `log_tensor_hashes`.
    """
    logs = getattr(mode, "operators", mode)
    if not isinstance(logs, list | tuple) or not all(hasattr(call, "call_depth") for call in logs):
        raise UsageError(
            f"save_debug_mode takes a DebugMode or its logs, not this {type(mode).__name__}. "
            "If it is one, this torch is too old or too new: use parity_cli.capture.record_ops."
        )
    writer = TraceWriter(path, None, ())
    complete = False
    try:
        for entry in _entries(logs, step):
            writer.add(entry)
        complete = True
    finally:
        writer.close(complete=complete)
    return writer.path


def _entries(logs: Sequence[Any], step: int) -> Iterator[Entry]:
    modules: list[tuple[int, str]] = []  # a module lasts while calls are deeper than its entry
    for call in logs:
        while modules and modules[-1][0] >= call.call_depth:
            modules.pop()
        if str(getattr(call, "header", "")).startswith("nn.Mod") or hasattr(call, "module_name"):
            path = str(getattr(call, "module_name", None) or call.tag)
            modules.append((call.call_depth, dotted_path(path.partition(".")[2])))
            continue
        if observed := (getattr(call, "record", None) or {}).get(_RECORD_KEY):
            entry = msgspec.structs.replace(observed, step=step)
        else:
            forward_stack = getattr(call, "fwd_stack_trace", None)
            entry = Entry(
                index=0,
                step=step,
                phase=Stage.BACKWARD if forward_stack else Stage.FORWARD,
                name="",
                module=modules[-1][1] if modules else "",
                source=user_line(forward_stack or getattr(call, "stack_trace", None)),
            )
            _fill(entry, call)
        entry.depth = max(0, call.call_depth - len(modules) - 1)
        yield entry


def _fill(entry: Entry, call: Any) -> None:
    if hasattr(call, "op"):
        _fill_operator(entry, call)
    elif hasattr(call, "kernel_name"):
        entry.kind, entry.name = "kernel", f"triton::{call.kernel_name}"
        entry.inputs, entry.outputs = (
            tuple(
                OpTensor(path=name, dtype="", shape=(), hash=str(value))
                for name, value in (hashes or {}).items()
                if role in name
            )
            for role, hashes in (("in_", call.pre_hashes), ("out_ptr", call.post_hashes))
        )
    elif hasattr(call, "dst_placement") and getattr(call, "transform_info_str", None):
        entry.kind, entry.name = "redistribute", f"redistribute {call.transform_info_str}"
        entry.arguments = "explicit" if getattr(call, "is_explicit", False) else "implicit"
    else:  # annotations, and kinds of entry that we do not know
        entry.kind, entry.name = "annotation", str(getattr(call, "tag", None) or call)


def _fill_operator(entry: Entry, call: Any) -> None:
    if not hasattr(call.op, "name"):
        entry.kind, entry.name = "function", getattr(call.op, "__name__", str(call.op))
        return
    usage = usage_of(call.op)
    given = str(call).partition("(")[2].partition("  ->  ")[0].partition("  # ")[0]
    log = call.log or {}
    inputs, outputs = _parse("args", given), _parse("out", call.output_str or "")
    entry.name = usage.name
    entry.kind = "subclass" if any(tensor.placement for tensor in inputs) else usage.kind
    entry.arguments = without_addresses(_TENSOR.sub("t", given.removesuffix(")")))
    if entry.kind == "view":
        for view in outputs:
            view.layout = entry.arguments
    elif usage.allocates:
        for tensor in outputs:
            tensor.skipped = "undefined"
    elif entry.kind != "subclass":
        if not usage.roles:  # or an input may be a buffer that is about to be written
            _attach_hashes(inputs, log.get("input_hash"))
        outputs = _with_values(usage, outputs, log.get("hash"), (call.record or {}).get("output"))
    entry.inputs, entry.outputs = tuple(inputs), tuple(outputs)


def _with_values(usage: Usage, outputs: list[OpTensor], hashes: Any, saved: Any) -> list[OpTensor]:
    _attach_hashes(outputs, hashes)
    tensors = [leaf for leaf in private.leaves(saved) if isinstance(leaf, torch.Tensor)]
    for record, tensor in zip(outputs, tensors, strict=False):
        measure(tensor, record)
    for record in outputs:
        if record.path in usage.scratch:
            record.digest = record.hash = record.summary = record.non_finite = None
            record.skipped = "undefined"
        elif record.digest is None and record.hash is None:
            record.skipped = "unread"
    written = [name for name, role in usage.roles.items() if role is not Role.SHAPE]
    if written and not outputs:  # an in-place foreach operator returns nothing to hash
        return [OpTensor(path=written[0], dtype="", shape=(), skipped="unread", mutated=True)]
    return outputs


def _parse(name: str, text: str) -> list[OpTensor]:
    dtypes = private.dtype_names()
    return [
        OpTensor(
            path=f"{name}[{index}]",
            dtype=dtypes.get(found["dtype"], found["dtype"]),
            shape=tuple(map(int, re.findall(r"\d+", found["shape"]))),
            placement=found["placement"],
            id=int(found["id"]) if found["id"] else None,
        )
        for index, found in enumerate(_TENSOR.finditer(text))
    ]


def _attach_hashes(tensors: list[OpTensor], hashes: Any) -> None:
    """Hashes mirror the tensors' tree. With several hash functions, each tensor has as many."""
    values = [str(leaf) for leaf in private.leaves(hashes) if leaf is not None]
    if values and tensors and len(values) % len(tensors) == 0:
        each = len(values) // len(tensors)
        for index, tensor in enumerate(tensors):
            tensor.hash = ", ".join(values[index * each : (index + 1) * each])
