"""Tapping every module of a torch model, through the hooks that the model itself offers."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from parity_cli.model.errors import UsageError
from parity_cli.model.names import ACT, ACT_GRAD, GRAD, MODEL_OUTPUT, unwrapped
from parity_cli.model.trees import branches

if TYPE_CHECKING:
    from parity_cli.testing.taps import TapRegistry


@contextmanager
def watching(taps: "TapRegistry", model: Any) -> Iterator["TapRegistry"]:
    if not hasattr(model, "named_modules"):
        raise UsageError(f"watch takes a torch module, not a {type(model).__name__}.")
    with ExitStack() as hooks:
        watcher = _Watcher(taps, hooks)
        for path, module in _modules(model).items() if taps.enabled else ():
            hooks.callback(module.register_forward_hook(partial(watcher.on_output, path)).remove)
        yield taps
    for name, parameter in model.named_parameters() if watcher.saw_backward else ():
        if parameter.grad is not None:
            taps.record(GRAD + taps.scoped(unwrapped(name)), parameter.grad)


def _modules(model: Any) -> dict[str, Any]:
    """By path. Of a wrapper and the module inside it, which share a path, the inner one."""
    named = model.named_modules()
    return {unwrapped(f"{path}.").rstrip(".") or MODEL_OUTPUT: module for path, module in named}


def _size(tensor: Any) -> float:
    plain = tensor.is_floating_point() and not (tensor.is_nested or tensor.is_meta)
    return float(tensor.detach().float().abs().sum()) if plain else 0.0


class _Watcher:
    def __init__(self, taps: "TapRegistry", hooks: ExitStack) -> None:
        self._taps = taps
        self._hooks = hooks
        self._torch = sys.modules["torch"]  # the caller imported it, or it would have no model
        self._calls: dict[str, int] = {}
        self._graphless: dict[str, dict[int, float]] = {}  # name -> call -> the output's size
        self.saw_backward = False

    def on_output(self, path: str, module: object, inputs: object, output: object) -> None:
        # Activation checkpointing runs the module again, inside the backward pass.
        recomputed = self._torch._C._current_graph_task_id() != -1
        for position, (key, tensor) in enumerate(self._tensors(output, "")):
            name = self._taps.scoped(f"{path}:{key}" if position else path)
            call = self._repeated_call(name, tensor) if recomputed else self._tap(name, tensor)
            if call is not None and tensor.requires_grad:
                hook = tensor.register_hook(partial(self._on_gradient, name, call))
                self._hooks.callback(hook.remove)

    def _tap(self, name: str, tensor: Any) -> int:
        call = self._calls[name] = self._calls.get(name, self._taps.uses(ACT + name)) + 1
        self._taps.record(ACT + name, tensor, call)
        if not self._torch.is_grad_enabled() and self._taps.wants(ACT_GRAD + name):
            self._graphless.setdefault(name, {})[call] = _size(tensor)
        return call

    def _repeated_call(self, name: str, tensor: Any) -> int | None:
        """Reentrant checkpointing builds its graph only now. The values tell which call it is."""
        if not (sizes := self._graphless.get(name)):
            return None
        size = _size(tensor)
        call = min(reversed(sizes), key=lambda earlier: abs(sizes[earlier] - size))
        del sizes[call]
        return call

    def _on_gradient(self, name: str, call: int, gradient: object) -> None:
        self.saw_backward = True
        if gradient is not None:
            self._taps.record(ACT_GRAD + name, gradient, call)

    def _tensors(self, value: object, key: str) -> Iterator[tuple[str, Any]]:
        if isinstance(value, self._torch.Tensor):
            yield key, value
        for part, item in branches(value) or ():
            yield from self._tensors(item, f"{key}.{part}" if key else part)
