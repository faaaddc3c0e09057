"""Following a training loop by what it calls in torch, and telling a Recorder."""

import os
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data import get_worker_info

from parity_cli.capture.attach import discovery
from parity_cli.capture.attach.calls import Calls
from parity_cli.capture.attach.discovery import held_by, owned_by
from parity_cli.capture.attach.patching import Run, untraced, wrap
from parity_cli.capture.attach.session import Session, at_exit
from parity_cli.capture.attach.subject import Subject, choose
from parity_cli.capture.modules import tensors_in
from parity_cli.model.wording import count, some

if TYPE_CHECKING:
    from parity_cli.capture.recorder.recorder import Recorder

_CLIPPERS = ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_")
_PATIENCE = 20  # backward passes before any optimizer exists


@dataclass
class _Step:
    reached: list[bool] = field(default_factory=list)  # for each forward pass: by a backward pass
    losses: list[Tensor] = field(default_factory=list)
    backward_passes: int = 0
    updated: set[int] = field(default_factory=set)  # parameters whose optimizer had its turn


class Loop:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._calls = Calls(self._on_call)
        self._optimizers: WeakValueDictionary[int, Optimizer] = WeakValueDictionary()
        self._has_had_optimizer = False
        self._subject: Subject | None = None
        self._entry: Any = None  # the module or function whose calls are the forward passes
        self._step = _Step()
        self._computed: WeakSet[Any] = WeakSet()  # the storages of the model's outputs
        self._scale: Tensor | None = None
        self._engine: Any = None  # DeepSpeed's, which says when a step ends
        self._backward_depth = self._optimizer_depth = self._process = 0

    def watch(self) -> None:
        for method in ("__init__", "__setstate__"):
            wrap(Optimizer, method, self._on_new_optimizer)
        register_optimizer_step_pre_hook(untraced(partial(self._before_optimizer)))
        register_optimizer_step_post_hook(untraced(partial(self._after_optimizer)))
        wrap(torch.autograd, "backward", self._on_backward, traceable=False)
        wrap(torch.amp.GradScaler, "scale", self._on_scale, traceable=False)
        wrap(torch.amp.GradScaler, "step", self._on_scaler_step, traceable=False)
        for name in _CLIPPERS:
            wrap(nn.utils, name, partial(self._on_clip, name), traceable=False)
            if hasattr(nn.utils.clip_grad, name):
                setattr(nn.utils.clip_grad, name, getattr(nn.utils, name))
        if self._session.plan.accumulation:
            import_compiler()
            self._calls.search(True)

    def follow_engine(self, engine: Any) -> None:
        self._engine = engine
        self._calls.search(self._may_begin)

    def correct_loss(self, loss: Tensor) -> None:
        """The latest backward pass was of this loss, with a scale."""
        self._step.losses[-1:] = [self._unscaled(loss)] if self._step.losses else []

    @property
    def _may_begin(self) -> bool:
        return self._session.recorder is None and get_worker_info() is None

    @property
    def _recorder(self) -> "Recorder | None":
        """None where another's Recorder follows the loop, and in a forked worker."""
        return self._session.recorder if self._subject and self._process == os.getpid() else None

    def _on_new_optimizer(self, create: Run, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        create(optimizer, *args, **kwargs)
        self._optimizers[id(optimizer)], self._has_had_optimizer = optimizer, True
        if self._may_begin:
            import_compiler()
            self._calls.search(True)

    def _begin(self, called: nn.Module | None) -> None:
        from parity_cli.capture.recorder.recorder import Recorder

        session = self._session
        if self._engine is None:
            subject = choose(session, list(self._optimizers.values()), called)
            group, how = discovery.data_group(subject.roots)
            session.found(data_parallel=how)
        else:
            subject, group = Subject({"": self._engine}, [self._engine.optimizer], False), None
            session.found(engine="DeepSpeed", model=discovery.class_name(self._engine.module))
            session.seen.clips = True
        Recorder(session.plan.folder, subject.model, subject.optimizers, data_group=group)
        self._subject, self._process, self._step = subject, os.getpid(), _Step()
        session.make_way, session.before_exit = self._make_way, self._end_if_updated

    def _make_way(self) -> None:
        self._subject = None

    def _on_call(self, callee: Any, run: Run, args: Any, kwargs: Any) -> Any:
        trains = torch.is_grad_enabled() and not self._backward_depth
        if trains and self._entry is None:
            self._consider(callee, [*args, *kwargs.values()])
        if not trains or callee is not self._entry or (recorder := self._recorder) is None:
            return run(*args, **kwargs)
        assert self._subject is not None
        if self._subject.take_turns and self._step.reached:
            return run(*args, **kwargs)  # one model's later inputs are the other's outputs
        self._end_if_updated()
        step, number = self._step, len(self._step.reached)
        if batch := self._batch(discovery.named_inputs(callee, args, kwargs)):
            self._session.found(batch=", ".join(batch))
            recorder.batch(batch)
            step.reached.append(True)
        output = run(*args, **kwargs)
        computed = [tensor for _, tensor in tensors_in(output) if type(tensor) is Tensor]
        awaited = [tensor for tensor in computed if tensor.grad_fn is not None]
        self._computed.update(t.untyped_storage() for t in awaited if t.layout is torch.strided)
        if batch and isinstance(callee, nn.Module) and not self._subject.take_turns:
            for tensor in awaited:
                step.reached[number] = False
                tensor.register_hook(lambda _: step.reached.__setitem__(number, True))  # type: ignore[no-untyped-call]
        return output

    def _consider(self, callee: Any, arguments: list[object]) -> None:
        """The first call with gradients that reaches a trained parameter begins the recording."""
        if not self._may_begin and self._recorder is None:
            self._calls.search(False)
            return
        is_module = isinstance(callee, nn.Module)
        for module in [callee] if is_module else discovery.reached_by(callee, arguments):
            if self._is_trained(module):
                if self._subject is None:
                    self._begin(module)
                if self._subject is not None and self._subject.holds(module):
                    self._entry = callee
                    self._calls.search(False)
                    self._session.seen.compiled = not is_module
                    if is_module:
                        self._calls.follow(callee)
                    return

    def _is_trained(self, module: nn.Module) -> bool:
        if self._engine is not None:
            return bool(owned_by(module) & owned_by(self._engine))
        if self._session.plan.models or self._session.plan.accumulation:
            has_optimizer = bool(self._optimizers or self._session.plan.accumulation)
            return has_optimizer and any(p.requires_grad for p in module.parameters())
        return bool(owned_by(module) & held_by(*self._optimizers.values()))

    def _batch(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """What the model computed itself, such as a recurrent state, is not data."""
        from parity_cli.capture.recorder.batches import leaves_of

        def is_computed(leaf: object) -> bool:
            plain = type(leaf) is Tensor and leaf.layout is torch.strided
            return getattr(leaf, "grad_fn", None) is not None or (
                plain and leaf.untyped_storage() in self._computed  # type: ignore[attr-defined]
            )

        return {
            name: value
            for name, value in inputs.items()
            if not isinstance(value, nn.Module | Optimizer)
            and (leaves := list(leaves_of(value)))
            and not any(map(is_computed, leaves))
        }

    def _on_backward(
        self, backward: Run, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        step, accumulation = self._step, self._session.plan.accumulation
        if self._session.plan.fair and not (seen := self._session.seen).steps:
            seen.kinks = seen.kinks or discovery.has_kinks(x for _, x in tensors_in(tensors))
        if outer := not self._backward_depth:
            step.backward_passes += 1
            if self._recorder is not None and grad_tensors is None:
                losses = [tensors] if isinstance(tensors, Tensor) else tensors
                step.losses += [self._unscaled(loss) for loss in losses if isinstance(loss, Tensor)]
            self._scale = None
        self._backward_depth += 1
        try:
            backward(tensors, grad_tensors, *args, **kwargs)
        finally:
            self._backward_depth -= 1
        if outer and self._subject is None and self._may_begin:
            self._await_optimizer()
        elif outer and self._subject is not None and step.backward_passes == accumulation:
            self._subject.optimizers[0].step()
        elif outer:
            self._end_if_all_updated()  # by optimizers that step inside the backward pass

    def _unscaled(self, loss: Tensor) -> Tensor:
        wide = loss.detach().to(torch.promote_types(loss.dtype, torch.float32)).sum()
        return wide if self._scale is None else wide / self._scale.to(wide.device)

    def _await_optimizer(self) -> None:
        if self._optimizers:
            return
        modules = discovery.named_modules()
        trained = [
            name for name, m in modules.items() if any(p.grad is not None for p in m.parameters())
        ]
        problem = (
            f"computes gradients for {some(trained) or 'no module'}, but has no torch optimizer"
        )
        advice = (
            "if it updates the weights itself, say how many backward passes make a step: "
            "--accumulation 1"
        )
        if self._step.backward_passes >= _PATIENCE:
            self._session.refuse(problem, advice)
        if self._step.backward_passes == 1:
            at_exit(partial(self._give_up, problem, advice))

    def _give_up(self, problem: str, advice: str) -> None:
        if self._may_begin and not self._has_had_optimizer:
            self._session.tell(problem=problem, next_step=advice)

    def _on_scale(self, scale: Run, scaler: Any, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        if scaler.is_enabled() and scaler._scale is not None and self._recorder is not None:
            self._scale = scaler._scale.clone()
            self._session.found(loss_scale="GradScaler")
        return scaled

    def _on_scaler_step(
        self, step: Run, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """After an overflow, the optimizer is not called."""
        result = step(scaler, optimizer, *args, **kwargs)
        self._had_its_turn(optimizer)
        return result

    def _on_clip(self, name: str, clip: Run, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder
        if recorder is not None and self._step.backward_passes and not self._backward_depth:
            self._session.found(clipping=name)
            recorder.before_clip()
        return clip(*args, **kwargs)

    def _before_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._optimizer_depth += 1
        if self._may_begin and any(map(callable, (*args[1:], *kwargs.values()))):
            self._begin(None)  # its closure makes the first forward pass
        elif self._may_begin and self._step.backward_passes:
            self._session.refuse(
                f"steps {type(optimizer).__name__}, but called no module that owns its parameters",
                "if it holds copies of the weights, name the model with --model; "
                "otherwise add the Recorder to the training loop",
            )
        elif self._optimizer_depth == 1 and held_by(optimizer) & self._step.updated:
            self.end_step()  # another optimizer sits this step out

    def _after_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._optimizer_depth -= 1
        if not self._optimizer_depth:
            self._had_its_turn(optimizer)

    def _had_its_turn(self, optimizer: Optimizer) -> None:
        if self._recorder is None or self._subject is None or self._engine is not None:
            return
        held = held_by(optimizer) & self._subject.trained
        if not held and not self._session.plan.models:
            self._session.refuse(
                f"steps a second {type(optimizer).__name__}, on other parameters than the model's",
                "name the model to record with --model, or stop before that with --max-steps",
            )
        if self._step.reached or self._step.backward_passes:
            self._step.updated |= held
            self._end_if_all_updated()

    def _end_if_all_updated(self) -> None:
        """Where the loop updates the weights itself, the next forward pass tells that it has."""
        if self._subject is None or self._backward_depth or self._session.plan.accumulation:
            return
        if self._step.updated and self._subject.trained <= self._step.updated:
            self.end_step()

    def _end_if_updated(self) -> None:
        if self._step.updated and not self._optimizer_depth:
            self.end_step()

    def end_step(self) -> None:
        step, self._step = self._step, _Step()
        if (recorder := self._recorder) is None:
            return
        if any(step.reached):  # the others were evaluation, with gradients left on
            recorder.forget_batches([n for n, reached in enumerate(step.reached) if not reached])
        if not self._session.seen.steps:
            self._session.found(
                loss="what backward is called on" if step.losses else "none was seen",
                accumulation=count(sum(step.reached) or 1, "micro-batch", "micro-batches"),
            )
        recorder.step(loss=sum(step.losses[1:], step.losses[0]) if step.losses else None)


def import_compiler() -> None:
    """It remembers how a module is called as it is imported, which must be torch's own way."""
    import torch._dynamo  # noqa: F401
