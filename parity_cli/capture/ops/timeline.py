"""The step and phase that a call belongs to, and the names of the model's tensors."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from parity_cli.capture.modules import Model, joined, modules_of
from parity_cli.capture.ops import private
from parity_cli.capture.ops.sites import Site
from parity_cli.model.place import Stage


class Named(NamedTuple):
    name: str
    module: str
    tensor: torch.Tensor  # kept alive, so that no other tensor takes its address


def _address(tensor: torch.Tensor) -> tuple[int, int] | None:
    """The same for a parameter, its `.data` and its transpose."""
    tensor = private.local_tensor(tensor)
    try:
        return (start, tensor.numel()) if (start := tensor.data_ptr()) else None
    except RuntimeError:  # it has no storage, as a sparse tensor has none
        return None


class Timeline:
    def __init__(self, model: Model | None) -> None:
        self.step = 0
        self._model = model
        self._counts_steps = False
        self._in_optimizer = self._after_backward = self._after_optimizer = False
        self._weights: dict[tuple[int, int] | None, Named] = {}
        self._state: dict[tuple[int, int] | None, Named] = {}

    @contextmanager
    def following(self, step: int, *, count_steps: bool) -> Iterator[None]:
        """With `count_steps`, a forward pass after an optimizer's step begins the next step."""
        self.step, self._counts_steps = step, count_steps
        self._in_optimizer = self._after_backward = self._after_optimizer = False
        for path, module in modules_of(self._model) if self._model is not None else ():
            owned = *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)
            for name, tensor in owned:
                if not torch.nn.parameter.is_lazy(tensor) and (address := _address(tensor)):
                    self._weights.setdefault(address, Named(joined(path, name), path, tensor))
        with ExitStack() as stack:
            stack.callback(self._weights.clear)
            stack.callback(self._state.clear)
            stack.enter_context(register_optimizer_step_pre_hook(self._before_optimizer))
            stack.enter_context(register_optimizer_step_post_hook(self._optimizer_done))
            yield

    def named(self, tensor: torch.Tensor) -> Named | None:
        address = _address(tensor)
        return self._weights.get(address) or self._state.get(address)

    def phase(self, site: Site, *, collective: bool) -> Stage:
        if site.node is not None:
            self._after_backward = True
            return Stage.BACKWARD
        if self._in_optimizer:
            return Stage.OPTIMIZER
        if site.module is not None:
            self.step += self._counts_steps and self._after_optimizer
            self._after_backward = self._after_optimizer = False
        if self._after_optimizer:
            return Stage.OPTIMIZER
        if not self._after_backward:
            return Stage.FORWARD
        if site.clipping:
            return Stage.CLIP
        if collective:
            return Stage.REDUCTION
        # After the backward pass, work without gradients is an update written by hand.
        return Stage.FORWARD if torch.is_grad_enabled() else Stage.OPTIMIZER

    def _before_optimizer(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        self._in_optimizer = True
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            private.unobserved(self._name_state, parameter, optimizer.state.get(parameter, {}))
        # A closure runs the forward and backward passes inside the optimizer's step.
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._outside_optimizer(kwargs["closure"])}
        if len(args) == 2 and callable(args[1]):
            return (args[0], self._outside_optimizer(args[1])), kwargs
        return None

    def _name_state(self, parameter: torch.Tensor, state: dict[str, Any]) -> None:
        if owner := self._weights.get(_address(parameter)):
            for key, tensor in {"grad": parameter.grad, **state}.items():
                if isinstance(tensor, torch.Tensor) and (address := _address(tensor)):
                    self._state[address] = Named(f"{owner.name}.{key}", owner.module, tensor)

    def _outside_optimizer(self, closure: Any) -> Any:
        def run() -> Any:
            self._in_optimizer = False
            try:
                return closure()
            finally:
                self._in_optimizer = True

        return run

    def _optimizer_done(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._in_optimizer, self._after_optimizer = False, True
            self._state.clear()
