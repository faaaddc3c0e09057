"""One run of a model, with a say at the boundaries of each module call."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from parity_cli.capture.determinism import capture_rng_state
from parity_cli.capture.modules import tensors_in
from parity_cli.capture.replay.calls import Call, Dropout, End, Port
from parity_cli.capture.replay.dropouts import products_of, weighed
from parity_cli.capture.replay.gradients import Gradients
from parity_cli.capture.replay.inputs import Inputs
from parity_cli.capture.replay.observer import Observer
from parity_cli.capture.replay.padding import unpadded
from parity_cli.capture.replay.staging import Side, Stage, unobserved
from parity_cli.capture.replay.ties import Choices
from parity_cli.capture.replay.trees import NARROW, is_dense, is_inexact, swapped, version_of
from parity_cli.capture.replay.weights import Weights

Tensors = dict[str, Tensor]
OnGradient = Callable[[Tensor | None], Tensor | None]
_TABLES = re.compile("mask|pos|cos|sin|freq|rope|rot|bias|cache|past")
_MOST_PORTS = 8  # at each end of a call


class ModelFailed(Exception):
    def __init__(self, side: Side, path: str, backward: bool, error: BaseException) -> None:
        super().__init__(f"{type(error).__name__}: {error}")
        self.side, self.path, self.backward = side, path, backward


class _Splice(torch.autograd.Function):
    """Puts a value in a tensor's place. Its second result makes the backward pass come by."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, anchor: Tensor, value: Any, handle: Any) -> Any:
        context.handle, context.like = handle, (tensor.dtype, tensor.device)
        context.set_materialize_grads(False)
        return torch.empty_like(tensor).copy_(value[0]), anchor.new_zeros(())

    @staticmethod
    def backward(context: Any, gradient: Tensor | None, _: Any) -> Any:
        with unobserved():
            onward, (dtype, device) = context.handle(gradient), context.like
            return None if onward is None else onward.to(device, dtype), None, None, None


def is_dropout(module: nn.Module) -> bool:
    name = type(module).__name__
    return not module._modules and not module._parameters and ("Drop" in name or "Stoch" in name)


def is_compiled(module: nn.Module) -> bool:
    wrapped = hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
    return wrapped or "_orig_mod" in module._modules or module._compiled_call_impl is not None


@cache
def _argument_names(forward: Any) -> list[str]:
    try:
        found = inspect.signature(forward).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in found if p.kind is p.POSITIONAL_OR_KEYWORD][1:]


def _named_arguments(module: nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
    """In the order of the signature."""
    names = _argument_names(inspect.getattr_static(type(module), "forward", None))
    given = {names[at] if at < len(names) else str(at): item for at, item in enumerate(args)}
    return {**given, **{name: kwargs[name] for name in names if name in kwargs}, **kwargs}


def _distinct(value: Any) -> Tensors:
    first: dict[int, tuple[str, Tensor]] = {}
    for path, tensor in tensors_in(value):
        if is_dense(tensor):
            first.setdefault(id(tensor), (path, tensor))
    return dict(first.values())


class Pass:
    """This runs the model freely. Subclasses record or replace what crosses a boundary."""

    def __init__(
        self, side: Side, weights: Weights, dtype: torch.dtype, earlier: "Pass | None" = None
    ) -> None:
        self.side, self.weights, self.dtype = side, weights, dtype
        self.calls: list[Call] = []
        self.choices: Choices = Choices(earlier.choices if earlier else None)
        self.gradients = Gradients(weights)
        self.users: dict[Tensor, list[Call]] = defaultdict(list)
        self.observer = Observer(lambda: self._open[-1], self.choices, dtype)
        self.output: Any = None
        self.inputs: Inputs | None = None  # of a free pass
        self.dtypes: dict[str, torch.dtype] = {}  # of its inexact outputs
        self.random = False
        self.read: set[Tensor] = set()  # parameters
        self._stage = Stage(side, dtype, self._receiver)
        self._open: list[Call] = []
        self._tokens: list[Tensor] = []
        self._hidden = 0  # the depth of calls whose insides are not looked at
        self._finished = False
        self._failed_in: tuple[BaseException | None, str] = None, ""

    def run(self, *, graph: bool, backward: bool = False, compiled: bool = False) -> Self:
        """Compiled modules run eagerly, unless `compiled`: then each is one sealed box."""
        boxes = {module for module in self.side.paths if is_compiled(module)}
        stance = torch.compiler.set_stance("force_eager") if boxes and not compiled else None
        inside = {inner for box in boxes for inner in box.modules()} if compiled else set()
        with stance or nullcontext(), torch.inference_mode(False), torch.set_grad_enabled(graph):
            with self._stage.entered(inside):
                inner = {m for box in boxes for m in box.modules() if m is not box and compiled}
                self._wrap(inner, compiled)
                self._run(backward)
            self._tokens.clear()
        if type(self) is not Pass:
            self.output = None  # and with it the graph
        return self

    def _run(self, backward: bool) -> None:
        case, before = self._stage.inputs(), _random_state()
        self.inputs = Inputs(case) if type(self) is Pass else None
        try:
            with self.observer:
                self.output = self.side.model(*case.args, **case.kwargs)
            self.dtypes = {k: x.dtype for k, x in tensors_in(self.output) if is_inexact(x)}
            self._finished, self.random = True, before != _random_state()
            if backward and self._tokens:
                torch.autograd.backward(self._tokens)
        except Exception as error:
            path = self._failed_in[1] if self._failed_in[0] is error else ""
            raise ModelFailed(self.side, path, self._finished, error) from error
        self._stage.hand_on_gradients()

    def _wrap(self, skipped: Collection[nn.Module], compiled: bool) -> None:
        """`_compiled_call_impl` stands around a module's hooks too, which no hook could."""
        for module in self.side.paths:
            if module not in skipped:
                inner = (compiled and module._compiled_call_impl) or module._call_impl
                vars(module)["_compiled_call_impl"] = partial(self._call, module, inner)

    def holder(self, parameter: Tensor) -> Call:
        """The last call of the innermost module that holds it."""
        held = self.weights.held
        holders = (c for c in reversed(self.calls) if any(p is parameter for p in held(c.module)))
        return next(holders, self.calls[0])

    def _receiver(self, parameter: Tensor) -> Callable[[Tensor], None]:
        call = self._open[-1] if self._open else None
        self.read.add(parameter)

        def receive(gradient: Tensor) -> None:
            with unobserved():
                self.users[parameter].append(call or self.holder(parameter))
                self.gradients.add(parameter, gradient)

        return receive

    def _call(self, module: nn.Module, inner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return inner(*args, **kwargs)
        path, around = self.side.paths[module], self._open[-1] if self._open else None
        if self._finished and around is None:
            return self._recomputed(module, inner, args, kwargs)
        if around is not None and is_dropout(module):
            return self._dropped(module, around, partial(inner, *args, **kwargs))
        wrapped = around is not None and around.path == path and around.module is not module
        if wrapped or self._hidden or self._finished or (around and type(module) is nn.Identity):
            return self._invoke(module, inner, args, kwargs)
        call = Call(len(self.calls), path, module, around)
        self.calls.append(call)
        self._open.append(call)
        try:
            with self.inputs.watched(call.name) if self.inputs else nullcontext():
                return self._observed(call, inner, args, kwargs)
        except Exception as error:
            if self._failed_in[0] is not error:
                self._failed_in = error, path
            raise
        finally:
            self._open.pop()
            call.end = len(self.calls)

    def _dropped(self, module: nn.Module, around: Call, run: Callable[[], Any]) -> Any:
        rates = (v for k, v in vars(module).items() if isinstance(v, float) and "p" in k)
        around.dropouts.append(dropout := Dropout(next(rates, 0.0), training := module.training))
        noted, module.training, self.observer.in_dropout = len(around.dropouts), False, True
        result = run()
        module.training, self.observer.in_dropout = training, False
        inner = [found for found in around.dropouts[noted:] if found.active]
        around.dropouts[noted:] = inner
        if self._finished:  # a recomputation, which was counted the first time
            del around.dropouts[noted - 1 :]
            return result
        products = products_of(type(module).__name__)
        return weighed(result, inner[0] if inner and not training else dropout, products)

    def _recomputed(self, module: nn.Module, inner: Any, args: Any, kwargs: Any) -> Any:
        """Activation checkpointing calls a module again during the backward pass."""
        self._open.append(next((c for c in self.calls if c.module is module), self.calls[0]))
        try:
            with Observer(partial(Call, 0, "", module, None), Choices(), self.dtype):
                return self._invoke(module, inner, args, kwargs)
        finally:
            self._open.pop()

    def _observed(self, call: Call, inner: Any, args: Any, kwargs: Any) -> Any:
        with unobserved():
            given = _distinct(_named_arguments(call.module, args, kwargs))
            call.arguments = {path: x for path, x in given.items() if not x.requires_grad}
            new = self.enter(call, _carriers(given, "input"))
            args, kwargs = swapped((args, kwargs), {id(given[k]): x for k, x in new.items()})
            versions = {path: version_of(tensor) for path, tensor in new.items()}
            buffers = {name: x.detach().clone() for name, x in _statistics(call.module).items()}
        result = self._invoke(call.module, inner, args, kwargs)
        with unobserved():
            if new:
                swapped(
                    list(kwargs.values()) + list(args), {id(x): given[k] for k, x in new.items()}
                )
            for path, tensor in new.items():
                if version_of(tensor) != versions[path]:
                    call.overwrites = True
                    given[path].copy_(tensor)
            _note_updates(call, buffers)
            if call.parent is None:
                self.finish(call, dict(tensors_in(result)))
                return result
            made = _distinct(result)
            call.made = [tensor for tensor in made.values() if not is_inexact(tensor)]
            new = self.leave(call, _carriers(made, "output"))
            return swapped(result, {id(made[path]): tensor for path, tensor in new.items()})

    def _invoke(self, module: nn.Module, inner: Any, args: Any, kwargs: Any) -> Any:
        side = self.side
        if side.narrow is None or self._stage.as_stored or self.dtype in NARROW:
            return inner(*args, **kwargs)
        if module not in side.native:
            try:
                return inner(*args, **kwargs)
            except Exception:
                # Where the caller passed 16 bits, it is the caller that cannot run in float32.
                narrowed = any(x.dtype in NARROW for _, x in tensors_in((args, kwargs)))
                if narrowed or type(self) is not Pass:
                    raise
        self._hidden += 1
        try:
            with self._stage.natively(module):
                args, kwargs = _cast((args, kwargs), [self.dtype], side.narrow)
                result = _cast(inner(*args, **kwargs), NARROW, self.dtype)
        finally:
            self._hidden -= 1
        side.native.add(module)
        self._open[-1].narrow = side.narrow
        return result

    def splice(self, tensor: Tensor, value: Tensor, handle: OnGradient | None) -> Tensor:
        """`value` stands in for `tensor`, and what `handle` returns for its gradient."""
        if handle is None and not tensor.requires_grad:
            return torch.empty_like(tensor).copy_(value)
        anchor = self._stage.anchor
        spliced, token = _Splice.apply(tensor, anchor, [value], handle or (lambda given: given))  # type: ignore[no-untyped-call]
        if token.requires_grad and handle is not None:
            self._tokens.append(token)
        return spliced  # type: ignore[no-any-return]

    def enter(self, call: Call, tensors: Tensors) -> Tensors:
        """The tensors that the call gets instead."""
        return {}

    def leave(self, call: Call, tensors: Tensors) -> Tensors:
        """The tensors that the call returns instead."""
        return {}

    def finish(self, call: Call, outputs: Tensors) -> None:
        """The whole model has returned."""


class Recording(Pass):
    """The baseline's activations and gradients at every boundary."""

    seeded: Collection[str] = ()  # the outputs that the backward pass starts from
    padding: Tensor | None = None  # positions that are not judged

    def enter(self, call: Call, tensors: Tensors) -> Tensors:
        return {path: self._record(call, "input", path, x) for path, x in tensors.items()}

    def leave(self, call: Call, tensors: Tensors) -> Tensors:
        return {path: self._record(call, "output", path, x) for path, x in tensors.items()}

    def finish(self, call: Call, outputs: Tensors) -> None:
        """The gradient is random, since a plain sum would hide a softmax or a permutation."""
        generator = torch.Generator().manual_seed(0)
        for path in filter(outputs.__contains__, self.seeded):  # not a number or an array
            output = outputs[path]
            seed = torch.randn(output.shape, generator=generator, dtype=torch.float32, device="cpu")
            seed = unpadded(self.padding, output, seed.to(output), output.new_zeros(()))
            self._record(call, "output", path, output, seed / output.numel() ** 0.5)

    def _record(
        self, call: Call, end: End, path: str, tensor: Tensor, seed: Tensor | None = None
    ) -> Tensor:
        version, value = getattr(tensor, "_recorded", (None, None))
        if value is None or version != version_of(tensor):
            value = tensor.detach().clone()
        differentiable = tensor.requires_grad and torch.is_grad_enabled()
        port = Port(call, end, path, value, not call.ports[end], differentiable)
        call.ports[end].append(port)

        def keep(gradient: Tensor | None) -> Tensor | None:
            onward = gradient if seed is None else seed
            port.gradient = None if onward is None else onward.clone()
            return onward

        spliced = self.splice(tensor, value, keep if differentiable else None)
        vars(spliced)["_recorded"] = version_of(spliced), value
        return spliced


def _carriers(tensors: Tensors, end: End) -> Tensors:
    """The activations, as against masks and tables, which each model makes in its own way."""
    found = [(path, tensor) for path, tensor in tensors.items() if is_inexact(tensor)]
    if end == "input" and found:
        likely = [(k, x) for k, x in found if not x.is_complex() and not _TABLES.search(k)]
        found = [(path, tensor) for path, tensor in found if tensor.requires_grad] or likely[:1]
    return dict(found[:_MOST_PORTS])


def _statistics(module: nn.Module) -> Tensors:
    """The buffers that training may update. Counters and caches are each model's own affair."""
    held = module._buffers.items() if module.training else ()
    found = {name: x for name, x in held if x is not None and "cache" not in name}
    return {name: x for name, x in found.items() if is_dense(x) and is_inexact(x)}


def _note_updates(call: Call, before: Tensors) -> None:
    """By value, since a norm's kernel and a write to `.data` leave the version as it was."""
    for name, buffer in _statistics(call.module).items():
        call.buffers[name] = buffer.detach()
        if name not in before or not torch.equal(before[name].to(buffer), buffer):
            call.buffers[name] = buffer.detach().clone()
            call.updated.add(name)


def _cast(value: Any, dtypes: Iterable[torch.dtype], to: torch.dtype) -> Any:
    return swapped(value, {id(x): x.to(to) for _, x in tensors_in(value) if x.dtype in dtypes})


def _random_state() -> list[bytes]:
    found = capture_rng_state()
    return [state.numpy().tobytes() for state in (found.torch_cpu, *found.torch_cuda)]
