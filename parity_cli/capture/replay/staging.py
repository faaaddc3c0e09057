"""A model made to run in another dtype, on copies, so that the caller's model stays as it was.

A parameter is converted when it is read, and again when the backward pass needs it. Its gradient
is handed on and dropped. So no more than a block's weights are ever held in float32.
"""

import copy
import ctypes
import platform
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from parity_cli.capture.determinism import capture_rng_state, restore_rng_state
from parity_cli.capture.export.subject import Case
from parity_cli.capture.modules import joined, modules_of
from parity_cli.capture.replay.trees import NARROW, copied, is_inexact, leaves, version_of
from parity_cli.model.errors import UsageError
from parity_cli.model.sides import Role

unobserved = torch._C.DisableTorchFunction
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_TAKES_NO_GRADIENT = re.compile("label|target|mask|pos|cache|past")
_GLIBC = sys.platform == "linux" and platform.libc_ver()[0] == "glibc"
_TRIM_EVERY = 1 << 23  # elements
_FLOAT32_SWITCHES = "cuda.matmul cudnn.conv cudnn.rnn mkldnn.matmul mkldnn.conv mkldnn.rnn"


@dataclass(eq=False)
class Side:
    """One model, with its inputs."""

    role: Role
    model: nn.Module
    case: Case
    evaluate: bool = False  # run it in eval mode, whatever mode it is in
    rounded: dict[Tensor, torch.dtype] = field(default_factory=dict)  # as the other side stores it
    native: set[nn.Module] = field(default_factory=set)  # these cannot run in float32

    def __post_init__(self) -> None:
        self.paths: dict[nn.Module, str] = {}
        self.names: dict[Tensor, str] = {}
        for path, module in modules_of(self.model):
            self.paths.setdefault(module, path)
            for name, parameter in module.named_parameters(recurse=False):
                self.names.setdefault(parameter, joined(path, name))
        for weight, name in self.names.items():
            lazy = isinstance(weight, nn.UninitializedParameter)
            if lazy or weight.is_meta or hasattr(weight, "device_mesh"):
                raise UsageError(
                    f"The {self.role}'s {name} is lazy, on the meta device or sharded. "
                    "Give a whole model that holds its weights."
                )
        held = (*self.names, *self.case.tensors().values())
        self.dtypes = {tensor.dtype for tensor in held if tensor.is_floating_point()}
        self.narrow = next((dtype for dtype in NARROW if dtype in self.dtypes), None)


class _Converted(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, anchor: Tensor, make: Any, receive: Any) -> Any:
        context.receive = receive
        return make()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        context.receive(gradient)
        return None, None, None


class _LazyParameters(dict[str, Any]):
    def __init__(self, parameters: Mapping[str, Any], convert: Callable[[Any], Any]) -> None:
        super().__init__(parameters)
        self._convert = convert

    def __getitem__(self, name: str) -> Any:
        return self._convert(super().__getitem__(name))

    def items(self) -> Any:
        return ((name, self[name]) for name in self)


class Stage:
    """`receiver(parameter)` is asked at each use, and gives what takes that use's gradient."""

    def __init__(
        self, side: Side, dtype: torch.dtype, receiver: Callable[[Tensor], Callable[[Tensor], None]]
    ) -> None:
        self.side, self.dtype, self._receiver = side, dtype, receiver
        self.as_stored = dtype == side.narrow
        self.anchor = torch.zeros((), requires_grad=True)
        self._in_use: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()
        self._copied = 0
        self._whole: dict[Tensor, Tensor] = {}

    @contextmanager
    def entered(self, compiled: set[nn.Module]) -> Iterator[None]:
        """A compiler cannot trace the lazy parameters, so the `compiled` get whole copies."""
        side, memo = self.side, {id(module): module for module in self.side.paths}
        attributes = [(module, dict(vars(module))) for module in side.paths]
        gradients = [(parameter, parameter.grad) for parameter in side.names]
        generators = capture_rng_state()
        try:
            for parameter in side.names:
                parameter.grad = None
            for module in side.paths:
                self._stage(module, module in compiled, memo)
            with self._arithmetic():
                yield
        finally:
            restore_rng_state(generators)
            for module, saved in attributes:
                vars(module).clear()
                vars(module).update(saved)
                if isinstance(module, torch.jit.ScriptModule) and side.evaluate:
                    module.training = side.model.training
            for parameter, gradient in gradients:
                parameter.grad = gradient

    def hand_on_gradients(self) -> None:
        """Those that did not pass through a conversion: of scripted or compiled modules."""
        for parameter in self.side.names:
            for holder in (parameter, self._whole.get(parameter)):
                if holder is not None and holder.grad is not None:
                    self._receiver(parameter)(holder.grad)

    def inputs(self) -> Case:
        case = self.side.case
        as_given = self.as_stored and any(x.dtype in NARROW for x in case.tensors().values())

        def convert(path: str, given: Tensor) -> Tensor:
            tensor = given.detach().clone() if as_given else self._cast(given, as_stored=False)
            if torch.is_grad_enabled() and (given.requires_grad or _is_activation(path, given)):
                return tensor.requires_grad_().clone()  # a leaf may not be changed in place
            return tensor

        args, kwargs = copied((case.args, case.kwargs), convert, {})
        return Case(args, kwargs)

    @contextmanager
    def natively(self, root: nn.Module) -> Iterator[None]:
        """Parameters and buffers have the dtypes that they are stored in."""
        before, self.as_stored = self.as_stored, True
        buffers = [(module, module._buffers) for module in root.modules()]
        try:
            for module, held in buffers:
                dtypes = vars(module).get("_stored_dtypes", {})
                module._buffers = {
                    name: value.to(dtypes[name]) if value is not None and name in dtypes else value
                    for name, value in held.items()
                }
            yield
        finally:
            self.as_stored = before
            for module, held in buffers:
                module._buffers = held

    def _stage(self, module: nn.Module, compiled: bool, memo: dict[int, Any]) -> None:
        if self.side.evaluate:
            module.training = False
        if isinstance(module, torch.jit.ScriptModule):
            return
        own, wide = vars(module), self.dtype not in NARROW

        def convert(_: str, tensor: Tensor, saved: bool = False) -> Tensor:
            return self._cast(tensor, self.as_stored or not (wide or saved))

        for name, value in list(own.items()):
            if wide and any(value is dtype for dtype in NARROW):
                own[name] = self.dtype
            elif name in _MODULE_INTERNALS:  # a forward pass may add hooks or modules
                own[name] = copy.copy(value)
            elif _is_state(value):
                own[name] = copied(value, convert, memo)
        buffers = {name: value for name, value in module._buffers.items() if value is not None}
        own["_stored_dtypes"] = {name: value.dtype for name, value in buffers.items()}
        unsaved = module._non_persistent_buffers_set
        own["_buffers"] = module._buffers | {
            name: memo.setdefault(id(value), convert(name, value, name not in unsaved))
            for name, value in buffers.items()
        }
        if compiled:
            own["_parameters"] = {k: self._whole_copy(p) for k, p in module._parameters.items()}
        else:
            own["_parameters"] = _LazyParameters(module._parameters, self._use)

    def _cast(self, tensor: Tensor, as_stored: bool) -> Tensor:
        value = tensor.detach()
        self._copied += value.numel()
        if self._copied > _TRIM_EVERY:
            self._copied = 0
            _return_free_memory()
        if as_stored or not value.is_floating_point() or value.element_size() == 1:
            return value.clone()
        return value.to(self.side.rounded.get(tensor, value.dtype)).to(self.dtype, copy=True)

    def _whole_copy(self, parameter: Tensor | None) -> Tensor | None:
        if parameter is not None and parameter not in self._whole:
            value = self._cast(parameter, self.as_stored)
            self._whole[parameter] = nn.Parameter(value, requires_grad=is_inexact(value))
            _share_hooks(parameter, self._whole[parameter])
        return None if parameter is None else self._whole[parameter]

    def _use(self, parameter: Any) -> Any:
        with unobserved():
            if type(parameter) is not nn.Parameter or not is_inexact(parameter):
                return parameter  # None, or a quantised weight that only its module understands
            key = (id(parameter), self.as_stored, torch.is_grad_enabled())
            if (tensor := self._in_use.get(key)) is None:
                make = partial(self._cast, parameter, self.as_stored)
                tensor = _Converted.apply(self.anchor, make, self._receiver(parameter))  # type: ignore[no-untyped-call]
                vars(tensor).update(vars(parameter), _make_again=make)
                _share_hooks(parameter, tensor)
                self._in_use[key] = tensor
            return tensor

    @contextmanager
    def _arithmetic(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_pack, _unpack))
            if self.dtype not in NARROW:
                stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(self.dtype)
            for device in {"cpu", *(parameter.device.type for parameter in self.side.names)}:
                stack.enter_context(torch.autocast(device, enabled=False))
            _turn_off_tf32(stack)
            yield


def _share_hooks(parameter: Tensor, stand_in: Tensor) -> None:
    """A hook that masks or scales a parameter's gradient is part of the backward pass."""
    if stand_in.requires_grad:
        for hook in (parameter._backward_hooks or {}).values():
            stand_in.register_hook(hook)  # type: ignore[no-untyped-call]


def _turn_off_tf32(stack: ExitStack) -> None:
    """torch has two sets of switches, and refuses to read the older where they disagree."""
    for name in _FLOAT32_SWITCHES.split():
        with suppress(AttributeError):
            backend = attrgetter(name)(torch.backends)
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
    with suppress(RuntimeError):
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    with suppress(RuntimeError):
        stack.callback(setattr, torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    for name in _FLOAT32_SWITCHES.split():
        with suppress(AttributeError):
            backend = attrgetter(name)(torch.backends)
            if backend.fp32_precision not in ("ieee", "none"):
                backend.fp32_precision = "ieee"


def _return_free_memory() -> None:
    """glibc seldom fills the hole that a dropped copy leaves between activations, and keeps it."""
    if _GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def _is_state(value: object) -> bool:
    """Whether a forward pass may write to it."""
    if isinstance(value, Tensor | list | dict | set) or "cache" in type(value).__name__.lower():
        return True
    held = value if isinstance(value, tuple) else getattr(value, "__dict__", {}).values()
    return any(isinstance(item, Tensor) for item in held) and any(True for _ in leaves(value))


def _is_activation(path: str, tensor: Tensor) -> bool:
    """As against a mask, a label or a position, whose gradient nobody needs."""
    if not is_inexact(tensor) or _TAKES_NO_GRADIENT.search(path):
        return False
    if tensor.is_complex() or tensor.layout is not torch.strided or not tensor.numel():
        return tensor.is_complex()
    return not bool(((tensor == tensor.min()) | (tensor == tensor.max())).all())


def _pack(tensor: Tensor) -> Callable[[], Tensor]:
    with unobserved():
        base = tensor if tensor._base is None else tensor._base
        make = getattr(base, "_make_again", None)
        if make is not None and not version_of(base) and base.dtype == tensor.dtype:
            view = tensor.size(), tensor.stride(), tensor.storage_offset()
            return lambda: make().as_strided(*view)
        kept, version = tensor.detach(), version_of(tensor)

    def unpack() -> Tensor:
        if version_of(kept) != version:  # autograd leaves this test to the hooks
            raise RuntimeError("a tensor that the backward pass needs was changed in place")
        return kept

    return unpack


def _unpack(packed: Callable[[], Tensor]) -> Tensor:
    return packed()
