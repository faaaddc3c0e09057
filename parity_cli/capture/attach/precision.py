"""Noticing 16-bit arithmetic, and making a script compute in float32 instead."""

from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from parity_cli.capture.attach.patching import Run, replace, wrap
from parity_cli.capture.modules import Model, modules_of, tensors_in
from parity_cli.capture.recorder.hooks import takes_hooks
from parity_cli.model.tensors import dtype_name

if TYPE_CHECKING:
    from parity_cli.capture.attach.session import Session

_NARROW = (torch.bfloat16, torch.float16)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _set_up(session: "Session", dtype: object) -> None:
    if dtype in _NARROW and (name := dtype_name(dtype)) not in session.seen.narrow:
        session.seen.narrow.append(name)


def watch_autocast(session: "Session") -> None:
    def create(create: Run, autocast: Any, *args: Any, **kwargs: Any) -> None:
        create(autocast, *args, **kwargs)
        if getattr(autocast, "_enabled", False):
            _set_up(session, autocast.fast_dtype)
            autocast._enabled = not session.plan.float32

    wrap(torch.autocast, "__init__", create)


def watch_fsdp(session: "Session", module: ModuleType) -> None:
    def create(create: Run, policy: Any, *args: Any, **kwargs: Any) -> None:
        create(policy, *args, **kwargs)
        _set_up(session, policy.param_dtype)
        if session.plan.float32:
            vars(policy).update({name: _wide(value) for name, value in vars(policy).items()})

    wrap(module.MixedPrecisionPolicy, "__init__", create)


def relay_norms(session: "Session") -> None:
    """On a CPU, a norm in channels_last errs by 1e-4 in float32, which no control shows."""

    def norm(norm: Run, input: Any, *args: Any, **kwargs: Any) -> Any:
        plain = not torch.compiler.is_compiling() and type(input) is Tensor
        layout = _CHANNELS_LAST.get(input.dim()) if plain and input.is_cpu else None
        laid_last = layout is not None and input.is_contiguous(memory_format=layout)
        if not laid_last or input.is_contiguous() or input.dtype != torch.float32:
            return norm(input, *args, **kwargs)
        session.seen.relaid_norms = True
        return norm(input.contiguous(), *args, **kwargs).contiguous(memory_format=layout)

    for name in ("batch_norm", "group_norm"):
        wrap(functional, name, norm)


def _wide(value: object) -> object:
    return torch.float32 if isinstance(value, torch.dtype) and value in _NARROW else value


def widen_casts() -> None:
    """A cast to 16 bits gives float32, so weights that the script casts stay as they are."""

    def cast(cast: Run, *args: Any, **kwargs: Any) -> Any:
        return cast(*map(_wide, args), **{name: _wide(value) for name, value in kwargs.items()})

    for owner, name in ((Tensor, "to"), (Tensor, "type"), (torch, "set_default_dtype")):
        wrap(owner, name, cast)
    for name in ("half", "bfloat16"):
        replace(Tensor, name, lambda tensor, **options: tensor.float(**options))


def widen(model: Model) -> None:
    """What was made or loaded in 16 bits, and the products that round their factors."""
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    for _, module in modules_of(model):
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if tensor.dtype in _NARROW:
                tensor.data = tensor.data.float()


def round_outputs(model: Model, dtype: str) -> None:
    """Other weights alone make no ties, where a max-pool in 16 bits takes another element."""
    for _, module in modules_of(model):
        if takes_hooks(module) and next(module.parameters(recurse=False), None) is not None:
            module.register_forward_hook(partial(_rounded, getattr(torch, dtype)))


def _rounded(dtype: torch.dtype, module: object, inputs: object, output: Any) -> Any:
    if type(output) is not Tensor or output.dtype != torch.float32:
        return output
    exact = output.detach()
    return output + (exact.to(dtype) - exact).nan_to_num(0.0, 0.0, 0.0)


class NarrowResults(TorchDispatchMode):
    """One kernel that insists on 16 bits would look like a fault, so it must be known."""

    supports_higher_order_operators = True

    def __init__(self, session: "Session") -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._session = session

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or compiled code would run eagerly, and go unchecked

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        seen = self._session.seen
        if any(tensor.dtype in _NARROW for _, tensor in tensors_in(result)):
            seen.narrow_result = seen.narrow_result or str(func)
        return result
