"""`record_ops`: every operator that runs inside a block, as an op trace."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, resolve_name

from parity_cli.capture.modules import Model, modules_of
from parity_cli.capture.ops import private
from parity_cli.capture.ops.observer import Call, Observer
from parity_cli.capture.ops.roles import Usage, usage_of
from parity_cli.capture.ops.writer import TraceWriter
from parity_cli.model.errors import UsageError, suggest
from parity_cli.model.ops import Kind
from parity_cli.model.strict_json import to_strict
from parity_cli.terms.rules import matches

Hook = Callable[..., Mapping[str, Any] | None]

_BOOKKEEPING = ("prim::", "profiler::", "aten::sym_", "aten::_assert_", "debug_mode_ops::")
_ANNOTATIONS = ("profiler::_record_function_enter", "debug_mode_ops::annotate")
# Ranges that compilers open only when they compile, or name after a cache key.
_COMPILER_RANGES = ("CachingAutotuner.", "InductorBenchmarker.", "compile_fx.", "## Call ")
_running: list["OpTracer"] = []


def named_arguments(usage: Usage, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    if not usage.arguments:
        return {"args": args, **kwargs}
    return dict(zip(usage.arguments, args, strict=False), **kwargs)


class OpTracer:
    """Writes `<path>/ops/rank<R>.jsonl`. It takes the options of `record_ops`."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: Model | None = None,
        *,
        modules: str | Sequence[str] = (),
        hooks: Sequence[Hook] = (),
        pre_hooks: Sequence[Hook] = (),
        hash_fn: Callable[[torch.Tensor], object] | None = None,
        save_outputs: bool = False,
        ids: bool = False,
        attributes: str | Sequence[str] = (),
        functions: bool = False,
    ) -> None:
        globs = _listed(modules)
        self._observer = Observer(
            model, modules=globs, hash_fn=hash_fn, ids=ids, attributes=_listed(attributes)
        )
        _require_modules(model, globs)
        self._hooks, self._pre_hooks = hooks, pre_hooks
        self._save_outputs = save_outputs
        self._functions = functions
        self._mode = private.OperatorMode(self)
        self._writer = TraceWriter(path, model, globs)
        self._contexts = ExitStack()
        self._depth = 0
        self._calls = 0
        self._hidden: dict[str, None] = {}

    @property
    def path(self) -> Path:
        return self._writer.path

    def start(self, step: int, *, count_steps: bool = False) -> None:
        _require_idle()
        if step < self._observer.timeline.step:
            raise UsageError(f"Step {step} cannot be recorded: steps start at 0 and only go up.")
        if not private.keeps_compiling():
            warnings.warn(
                f"torch {torch.__version__} turns torch.compile off during a recording",
                stacklevel=2,
            )
        _running.append(self)
        self._contexts.callback(_running.remove, self)
        self._contexts.callback(self._writer.flush)
        self._contexts.enter_context(
            self._observer.timeline.following(step, count_steps=count_steps)
        )
        self._contexts.enter_context(private.watching_inductor(self))
        self._contexts.enter_context(self._mode)
        if self._functions:
            self._contexts.enter_context(_FunctionMode(self))

    def stop(self) -> None:
        self._contexts.close()

    def close(self, *, complete: bool = True) -> None:
        self.stop()
        self._writer.close(complete=complete, hidden=list(self._hidden))

    def add_state(self, model: Model) -> None:
        for entry in private.unobserved(lambda: list(self._observer.state(model))):
            self._writer.add(entry)

    def annotate(self, text: str) -> None:
        """Put a label in the trace. Labels are shown, and never compared."""
        self._add_mark("annotation", str(text))

    def operator(
        self, operator: Any, types: Any, args: Any, kwargs: Any, observed: Callable[[], Any]
    ) -> Any:
        usage = usage_of(operator)
        if usage.name.startswith(_ANNOTATIONS) and not args[0].startswith(_COMPILER_RANGES):
            self.annotate(args[0])
        if usage.name.startswith(_BOOKKEEPING) or private.is_faking():
            return operator(*args, **kwargs)
        kind: Kind = "subclass" if types and private.has_wrappers(types) else usage.kind
        given = named_arguments(usage, args, kwargs)
        call = private.unobserved(self._observer.begin, usage, given, kind)
        if call is None:
            return operator(*args, **kwargs)
        self._calls += 1
        if kind == "subclass":
            return self._run_on_wrappers(call, observed)
        _run_hooks(self._pre_hooks, call, operator, args, kwargs)
        result = operator(*args, **kwargs)
        if usage.kind == "collective" and not usage.in_flight:
            private.wait_for_collective(usage.name, result)
        _run_hooks(self._hooks, call, operator, args, kwargs, result)
        self._finish(call, {"out": result})
        return result

    def redistribution(self, route: str, explicit: bool) -> AbstractContextManager[None]:
        self._add_mark(
            "redistribute", f"redistribute {route}", "explicit" if explicit else "implicit"
        )
        return self._deeper()

    def kernel(self, name: str, inputs: dict[str, Any]) -> Callable[[dict[str, Any]], None]:
        usage = Usage(name=name, kind="kernel")
        call = private.unobserved(self._observer.begin, usage, inputs, usage.kind)
        return lambda outputs: self._finish(call, outputs) if call else None

    def function(self, name: str, run: Callable[[], Any]) -> Any:
        self._add_mark("function", name)
        with self._deeper():
            return run()

    @contextmanager
    def _deeper(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def _run_on_wrappers(self, call: Call, observed: Callable[[], Any]) -> Any:
        """Its entry comes before those of its parts, but is complete only after them."""
        with self._writer.holding():
            if call.recorded:
                call.entry.depth = self._depth
                self._writer.add(call.entry)
            calls_before = self._calls
            with self._deeper():
                result = observed()
            sharded = any(tensor.placement for tensor in call.entry.inputs)
            if self._calls == calls_before and call.usage.kind == "op" and not sharded:
                call.entry.kind = "op"  # the subclass ran it out of sight, so read the results
            private.unobserved(self._observer.finish, call, {"out": result})
        return result

    def _finish(self, call: Call, results: dict[str, Any]) -> None:
        private.unobserved(self._observer.finish, call, results)
        if not call.recorded:
            return
        if call.entry.kind == "kernel":
            self._hidden[call.entry.name.partition("::")[0] + " kernels"] = None
        call.entry.depth = self._depth
        self._writer.add(call.entry)
        for record, tensor in call.outputs if self._save_outputs else ():
            private.unobserved(self._writer.save, call.entry, record, private.local_tensor(tensor))

    def _add_mark(self, kind: Kind, name: str, arguments: str = "") -> None:
        entry = self._observer.mark(kind, name)
        if entry is not None and (kind == "annotation" or self._observer.selects(entry.module)):
            entry.depth, entry.arguments = self._depth, arguments
            self._writer.add(entry)


class _FunctionMode(TorchFunctionMode):
    def __init__(self, tracer: OpTracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or func.__name__ == "__get__":
            return func(*args, **kwargs)
        name = resolve_name(func) or func.__name__
        return self._tracer.function(name, lambda: func(*args, **kwargs))


def _run_hooks(hooks: Sequence[Hook], call: Call, *arguments: Any) -> None:
    for hook in hooks if call.recorded else ():
        if (logged := hook(*arguments)) is not None:
            if not isinstance(logged, Mapping):
                raise UsageError(f"A hook must return a dict or None, not {type(logged).__name__}.")
            call.entry.log = {**(call.entry.log or {}), **to_strict(dict(logged))}


def _listed(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _require_modules(model: Model | None, globs: Sequence[str]) -> None:
    if model is None:
        return
    paths = {path for path, _ in modules_of(model)}
    for glob in globs:
        if not any(matches(path, glob) for path in paths):
            raise UsageError(f"No module matches {glob!r}. {suggest(glob, paths - {''})}")


@contextmanager
def record_ops(
    path: str | os.PathLike[str],
    model: Model | None = None,
    *,
    step: int = 1,
    **options: Any,
) -> Iterator[OpTracer]:
    """Record the operators of a block in `<path>/ops/rank<R>.jsonl`, for `parity compare-ops`.

    `model` gives modules and parameters their names. `step` numbers the first step; a forward
    pass after an optimizer's step begins the next one.

    Options:
        modules: record only these modules and those within them. Names or globs.
        hooks: each is called as `hook(operator, args, kwargs, result)`. A dict that it
            returns is kept in the entry's `log`.
        pre_hooks: the same, before the operator and without `result`.
        hash_fn: a further hash of each tensor, kept beside the digest.
        save_outputs: keep every output in `<path>/ops/rank<R>.outputs.npz`.
        ids: number the tensors, so that they can be followed from call to call.
        attributes: attributes of tensors to keep.
        functions: also record calls of the torch API, around their operators.
    """
    _require_idle()
    tracer = OpTracer(path, model, **options)
    complete = False
    try:
        tracer.start(step, count_steps=True)
        yield tracer
        if model is not None:
            tracer.add_state(model)
        complete = True
    finally:
        tracer.close(complete=complete)


def _require_idle() -> None:
    if _running:
        raise UsageError("Operators are already being recorded. Recordings cannot be nested.")


def annotate(text: str) -> None:
    """Put a label in the op trace that is being recorded, if any. Compiled code drops it."""
    if not torch.compiler.is_compiling():
        for tracer in _running:
            tracer.annotate(text)
