"""Module outputs and their gradients, placed by sample so that any split of a batch adds up."""

import inspect
import sys
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any
from zlib import crc32

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from parity_cli.capture.modules import Model, modules_of, roots_of, tensors_in
from parity_cli.capture.recorder.batches import key_of
from parity_cli.capture.recorder.hooks import Observer, capturing_a_graph, takes_hooks, uncompiled
from parity_cli.capture.recorder.measure import PendingSurvey, start_survey, unobserved
from parity_cli.capture.recorder.placing import Placed, Placer, Window
from parity_cli.capture.recorder.regions import Region
from parity_cli.capture.recorder.selection import Selection
from parity_cli.model.names import MODEL_OUTPUT
from parity_cli.model.probes import ACTIVATION, ACTIVATION_GRAD
from parity_cli.numerics.survey import Survey

_NOTHING = Survey()


@dataclass(frozen=True)
class Call:
    """One output of one call of a module, or the sum of several that are placed by sample."""

    sample_axis: int | None  # None: the tensor cannot be cut into samples
    key: int  # the sum of its samples' keys, or else a key of the micro-batch
    shape: tuple[int, ...]  # with the samples first, and whole
    dtype: str
    survey: Survey
    flattened: bool  # samples and positions share an axis, and samples were taken to come first
    times: int = 1
    part: Region | None = None  # of each sample, where this rank has only a part
    draws: int = 0  # the sum of keys of the random state, where the pass has drawn from it


@dataclass
class Outputs:
    """What one rank saw in one step."""

    order: dict[str, int] = field(default_factory=dict)  # in which the forward pass made them
    calls: dict[tuple[str, str], list[Call]] = field(default_factory=dict)  # by stage and name


class ActivationProbes:
    def __init__(
        self,
        model: Model,
        selection: Selection,
        placer: Placer,
        *,
        checksums: bool,
        break_graphs: bool,
    ) -> None:
        self._model, self._selection, self._placer = model, selection, placer
        self._checksums, self._break_graphs = checksums, break_graphs
        self._handles: dict[tuple[str | None, nn.Module], list[RemovableHandle]] = {}
        self._untouched = 0  # the random state as the model was entered
        self.begin([])
        self.follow_model()

    def follow_model(self) -> None:
        """Hook the modules that the model has now."""
        if not {ACTIVATION, ACTIVATION_GRAD} & set(self._selection.stages):
            return
        wanted: list[tuple[str | None, nn.Module]] = [
            (name, module)
            for path, module in _outermost(self._model)
            if self._selection.has_name(name := path or MODEL_OUTPUT)
        ]
        wanted += [(None, root) for _, root in roots_of(self._model)]
        # Hooks stay for the whole run: compiled code would be compiled anew for each new hook.
        before = self._handles
        self._handles = {
            key: before.pop(key, []) or self._hook(*key)
            for key in dict.fromkeys(wanted)
            if takes_hooks(key[1])
        }
        for handle in chain.from_iterable(before.values()):
            handle.remove()

    def _hook(self, name: str | None, module: nn.Module) -> list[RemovableHandle]:
        observer = partial(Observer, break_graphs=self._break_graphs)
        if name is not None:
            return [module.register_forward_hook(observer(partial(self._on_output, name)))]
        return [
            module.register_forward_pre_hook(observer(self._enter), with_kwargs=True),
            module.register_forward_hook(observer(self._leave), always_call=True),
        ]

    def begin(self, stages: list[str]) -> None:
        """Forget what was seen, and watch for `stages`."""
        self._stages = {ACTIVATION, ACTIVATION_GRAD}.intersection(stages)
        self._outputs = Outputs()
        self._pending: list[tuple[str, str, Call, PendingSurvey]] = []
        self._batch_starts: list[int] = []  # in `_pending`
        self._announced = self._window = Window((), frozenset(), 0)
        self._taken: Counter[int] = Counter()  # of the announced samples, by root
        self._times_called: Counter[tuple[str, int]] = Counter()
        self._to_recompute: dict[str, list[tuple[str, Window]]] = defaultdict(list)
        self._training: bool | None = None  # None outside a call of the model

    def announce(self, samples: list[int], lengths: set[int]) -> None:
        """These samples come next, after any that are still waiting for their forward pass."""
        if self._stages:
            waiting = () if self._times_called else self._announced.samples
            self._announced = self._window = _window(waiting + tuple(samples), frozenset(lengths))
            self._taken.clear()
            self._times_called.clear()
            self._batch_starts.append(len(self._pending))
            self._untouched = _random_state()

    def forget(self, batches: Container[int]) -> None:
        """The outputs that followed those announcements, counted from 0."""
        self._pending = [
            entry
            for position, entry in enumerate(self._pending)
            if entry[0] != ACTIVATION or bisect(self._batch_starts, position) - 1 not in batches
        ]

    def finish(self) -> Outputs:
        outputs = self._outputs
        for stage, name, call, pending in self._pending:
            survey = pending()
            survey = survey if self._checksums else replace(survey, checksum=0)
            _add(outputs.calls.setdefault((stage, name), []), replace(call, survey=survey))
        return outputs

    def close(self) -> None:
        self.begin([])
        for handle in chain.from_iterable(self._handles.values()):
            handle.remove()

    def _enter(self, root: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._stages or _in_backward():
            return
        self._training = torch.is_grad_enabled() and not _inferring_shapes()
        if not self._training:
            return
        self.follow_model()
        self._placer.forget()
        self._window = announced = self._announced
        self._untouched = _random_state()
        # A pipeline schedule cuts the announced batch into micro-batches by itself.
        given = next((tensor for _, tensor in tensors_in((args, kwargs)) if tensor.ndim), None)
        if given is not None and not self._placer.fills(announced, given):
            taken, size = self._taken[id(root)], given.size(0)
            if taken + size <= len(announced.samples):
                self._window = _window(announced.samples[taken : taken + size], announced.lengths)
                self._taken[id(root)] = (taken + size) % len(announced.samples)

    def _leave(self, *_: object) -> None:
        self._training = None

    def _on_output(self, path: str, module: nn.Module, args: Any, output: Any) -> None:
        if not self._stages or capturing_a_graph():
            return
        if _in_backward():
            self._on_recomputed(path, module, output)
        elif torch.is_grad_enabled() if self._training is None else self._training:
            window = self._window
            self._times_called[path, window.key] += 1
            times = self._times_called[path, window.key]
            call = path if times == 1 else f"{path}#{times}"
            for name, tensor in _named_outputs(call, output):
                self._outputs.order.setdefault(name, len(self._outputs.order))
                region = self._placer.region(module, tensor, window)
                self._record(ACTIVATION, name, window, tensor, region)
                self._await_gradient(name, window, tensor, region)
            if not torch.is_grad_enabled():
                self._to_recompute[path].append((call, window))

    def _on_recomputed(self, path: str, module: nn.Module, output: Any) -> None:
        """Reentrant checkpointing builds its graph only now. Several calls cannot be told apart."""
        calls = self._to_recompute.pop(path, [])
        if len(calls) == 1:
            for name, tensor in _named_outputs(calls[0][0], output):
                region = self._placer.region(module, tensor, calls[0][1])
                self._await_gradient(name, calls[0][1], tensor, region)

    def _await_gradient(self, name: str, window: Window, tensor: Tensor, region: Region) -> None:
        awaited = True

        def on_gradient(gradient: Tensor | None) -> None:
            nonlocal awaited
            if awaited and gradient is not None:
                awaited = False  # split backward passes come by twice
                self._record(ACTIVATION_GRAD, name, window, gradient, region)

        if ACTIVATION_GRAD in self._stages and tensor.grad_fn is not None:
            tensor.register_hook(on_gradient)  # type: ignore[no-untyped-call]

    @uncompiled
    def _record(
        self, stage: str, name: str, window: Window, tensor: Tensor, region: Region
    ) -> None:
        if stage not in self._stages:
            return
        with unobserved():
            placed = self._placer.place(window, tensor, region)
            pending = self._survey(placed)
        values, axis = placed.values, placed.sample_axis
        key = window.key if axis is None else sum(window.samples)
        flattened = values.ndim > tensor.ndim
        dtype = str(values.dtype)
        call = Call(axis, key, placed.shape, dtype, _NOTHING, flattened, part=placed.part)
        if stage == ACTIVATION and (state := _random_state()) != self._untouched:
            call = replace(call, draws=state)
        self._pending.append((stage, name, call, pending))

    def _survey(self, placed: Placed) -> PendingSurvey:
        return start_survey(placed.values, placed.starts, checksum=self._checksums)


def _random_state() -> int:
    with unobserved():
        states = [torch.get_rng_state()]
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            states.append(torch.cuda.get_rng_state())
        return sum(crc32(state.numpy().data) for state in states)


def _window(samples: tuple[int, ...], lengths: frozenset[int]) -> Window:
    return Window(samples, lengths, key_of(repr(samples)))


def _add(calls: list[Call], call: Call) -> None:
    """Micro-batches of one form are added up at once, which keeps a rank's message small."""
    last = calls[-1] if calls else None
    if (
        last is not None
        and call.sample_axis is not None
        and (last.sample_axis, last.shape[1:]) == (call.sample_axis, call.shape[1:])
        and last.part == call.part
    ):
        shape = (last.shape[0] + call.shape[0], *call.shape[1:])
        survey = last.survey + call.survey
        key, times = last.key + call.key, last.times + 1
        calls[-1] = replace(
            last, key=key, shape=shape, survey=survey, times=times, draws=last.draws + call.draws
        )
    else:
        calls.append(call)


def _outermost(model: Model) -> Iterator[tuple[str, nn.Module]]:
    """Each module once, and of a wrapper and its content the wrapper."""
    seen: set[int] = set()
    previous = None
    roots = {id(root) for _, root in roots_of(model)}
    for path, module in modules_of(model):
        if id(module) not in seen and (path != previous or id(module) in roots):
            yield path, module
        seen.add(id(module))
        previous = path


def _named_outputs(call: str, output: object) -> Iterator[tuple[str, Tensor]]:
    """The first tensor takes the module's name; others add their place in the output."""
    for position, (path, tensor) in enumerate(tensors_in(output)):
        opaque = tensor.is_nested or tensor.is_meta or tensor.is_quantized
        if not opaque and not torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            yield f"{call}:{path}" if position else call, tensor


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _inferring_shapes() -> bool:
    """A pipeline stage first runs once on stand-in tensors, and only the stack tells."""
    frame = inspect.currentframe() if "torch.distributed.pipelining" in sys.modules else None
    while frame is not None and frame.f_code.co_name != "_forward_metadata_inference":
        frame = frame.f_back
    return frame is not None
