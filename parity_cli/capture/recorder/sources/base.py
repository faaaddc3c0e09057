"""The seam between the Recorder and a framework, and its form for plain tensors and DTensors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from parity_cli.capture.modules import Model, modules_of, parameters_of
from parity_cli.capture.recorder.context import Order
from parity_cli.capture.recorder.device.reading import Scale
from parity_cli.capture.recorder.regions import Region
from parity_cli.capture.recorder.shards import Held, is_distributed, local
from parity_cli.model.errors import UsageError


class Slot(NamedTuple):
    """Which part of a parameter a tensor has. Its gradient and its states are laid out alike."""

    region: Region | None = None  # None: the tensor is whole, or a DTensor
    offset: int | None = None  # where the part starts, if the tensor is a flat buffer

    def of(self, tensor: Tensor) -> Held:
        if self.region is None:
            return Held.of(tensor)
        values = local(tensor)
        if self.offset is not None:
            values = values.view(-1)[self.offset : self.offset + self.region.size]
        if values.numel() != self.region.size:
            raise UsageError(
                f"a shard of a tensor of shape {list(self.region.whole)} should have "
                f"{self.region.size:,} elements, but has {values.numel():,}; "
                "do not offload or gather parameters while the Recorder is called"
            )
        return Held(values, self.region, tensor)


@dataclass(eq=False)
class Watched:
    """One parameter, on this rank."""

    names: list[str]
    tensor: Tensor  # what the model computes with
    main: Tensor | None  # what the optimizer changes: the same, a master copy, or nothing here
    slot: Slot = Slot()  # noqa: RUF009
    main_slot: Slot = Slot()  # noqa: RUF009
    optimizer: Optimizer | None = None
    group: int = 0  # among the optimizer's
    model_parallel: bool = False  # a plain tensor whose place among such ranks is known
    probed: list[str] = field(default_factory=list)  # those of `names` that were selected

    @property
    def trainable(self) -> bool:
        return self.tensor.requires_grad

    def weights(self) -> Held:
        return self.slot.of(self.tensor)

    def master(self) -> Held | None:
        return None if self.main is None else self.main_slot.of(self.main)

    def copies(self) -> list[Held]:
        """Everything that a change of the weights has to reach. Of views, the widest is first."""
        return [held for held in (self.weights(), self.master()) if held is not None]

    def gradient(self) -> Held | None:
        if self.main is None:
            return None
        candidates = [self.main.grad]
        if self.main_slot == self.slot:  # else the model's own is not reduced over the ranks
            candidates += [getattr(self.tensor, "main_grad", None), self.tensor.grad]
        return next((self.main_slot.of(found) for found in candidates if found is not None), None)

    def state(self) -> Iterator[tuple[str, Held]]:
        if self.main is None or self.optimizer is None:
            return
        # A ZeroRedundancyOptimizer keeps this rank's share of the state in `optim`.
        holder = getattr(self.optimizer, "optim", self.optimizer)
        region = self.main_slot.region
        for name, value in holder.state.get(self.main, {}).items():
            if not isinstance(value, Tensor | int | float):
                continue
            tensor = torch.as_tensor(value)
            if region is None or not tensor.ndim:
                yield str(name), Held.of(tensor)
            elif tensor.shape == self.main.shape:
                yield str(name), self.main_slot.of(tensor)
            elif tensor.numel() == 1 or (region.is_whole and self.main_slot.offset is None):
                yield str(name), Held.of(tensor)
            else:
                raise UsageError(
                    f"cannot tell which part of {self.names[0]} the optimizer's {name!r} of shape "
                    f"{list(tensor.shape)} belongs to; leave optimizer_state out of stages="
                )


# Is told which parameters have their reduced gradients, and the loss scale that those carry.
OnUnclipped = Callable[[Callable[[Watched], bool], Scale], None]


class ParameterSource:
    """A framework's module overrides what it does differently."""

    clips = False  # inside its own step, so that only `report_unclipped` knows the moment
    data_group: Any = None
    context_group: Any = None
    context_order: Order = "contiguous"

    def __init__(self, model: Model, optimizers: Sequence[Optimizer]) -> None:
        self.model, self.optimizers = model, list(optimizers)
        self._former: dict[int, Tensor] = {}  # all that the model ever had and an optimizer has
        self._modules: list[nn.Module] = []
        self._seen: list[object] = []

    def watch(self, is_probed: Callable[[str], bool]) -> list[Watched]:
        watched = self.parameters()
        self.link(watched)
        _require_contents(watched)
        for found in watched:
            found.probed = list(filter(is_probed, found.names))
        self._modules = [module for _, module in modules_of(self.model)]
        self._seen = self._members()
        return watched

    def is_outdated(self) -> bool:
        """Whether anything was replaced, added or removed since `watch`."""
        now, then = list(map(id, self._members())), list(map(id, self._seen))
        if now == then:
            return False
        shards = dict(_stand_ins(self._modules))
        return [shards.get(key, key) for key in now] != then

    def parameters(self) -> list[Watched]:
        watched: dict[int, Watched] = {}
        for name, tensor in parameters_of(self.model).items():
            watched.setdefault(id(tensor), Watched([], tensor, tensor)).names.append(name)
        return list(watched.values())

    def link(self, watched: list[Watched]) -> None:
        """Find what the optimizers change for each parameter, and add what else they change."""
        places = {id(tensor): (tensor, *place) for tensor, *place in self.optimized()}
        for found in watched:
            if id(found.main) in places:
                _, found.optimizer, found.group = places[id(found.main)]
        self._former = {key: tensor for key, tensor in self._former.items() if key in places}
        self._former |= {id(found.tensor): found.tensor for found in watched}
        known = {id(found.main) for found in watched}
        foreign = [place for key, place in places.items() if key not in known]
        # A parameter that the loop replaced is no master copy of its successor.
        masters = [place for place in foreign if id(place[0]) not in self._former]
        idle = [w for w in watched if w.trainable and w.main is not None and not w.optimizer]
        if [found.tensor.shape for found in idle] == [place[0].shape for place in masters]:
            for found, master in zip(idle, masters, strict=True):
                found.main, found.optimizer, found.group = master
            foreign = [place for place in foreign if id(place[0]) in self._former]
        else:
            _refuse_flat_buffers([place[0] for place in masters], idle)
        for index, (tensor, optimizer, group) in enumerate(foreign):
            name = f"(optimizer).{index}"
            watched.append(Watched([name], tensor, tensor, optimizer=optimizer, group=group))

    def optimized(self) -> Iterator[tuple[Any, ...]]:
        """Each tensor that is optimized, its optimizer, and the number of its group."""
        for optimizer in self.optimizers:
            for number, group in enumerate(optimizer.param_groups):
                yield from ((tensor, optimizer, number) for tensor in group["params"])

    def report_unclipped(self, listener: OnUnclipped, cleanup: ExitStack) -> None:
        """Have `listener` called before the framework clips, until `cleanup` is closed."""

    def pending_scale(self, optimizer: Optimizer, kwargs: dict[str, Any]) -> Scale:
        """What `optimizer.step` will divide the gradients by. Fused ones do so for GradScaler."""
        return getattr(optimizer, "grad_scale", None)

    def output_region(
        self, module: nn.Module, shape: tuple[int, ...], lengths: frozenset[int]
    ) -> Region | None:
        """The part of the module's output that a plain tensor is, if the framework cut it."""
        return None

    def _members(self) -> list[object]:
        members: list[object] = [place[0] for place in self.optimized()]
        for module in self._modules:
            members += module._parameters.values()
            members += module._modules.values()
        return members


def _stand_ins(modules: list[Any]) -> Iterator[tuple[int, int]]:
    """The ids of what FSDP2 puts into the model for a pass, and of the parameter it stands for."""
    for module in modules:
        state = module._get_fsdp_state() if hasattr(module, "_get_fsdp_state") else None
        alone = getattr(state, "__dict__", {}).get("_fsdp_param_group")  # in older releases
        for group in filter(None, getattr(state, "_fsdp_param_groups", [alone])):
            for held in group.fsdp_params:
                for name in ("_unsharded_param", "_sharded_post_forward_param"):
                    if (stand_in := getattr(held, name, None)) is not None:
                        yield id(stand_in), id(held.sharded_param)


def _refuse_flat_buffers(foreign: list[Tensor], idle: list[Watched]) -> None:
    """Vectors large enough to be this rank's share of the parameters that nothing trains."""
    flat = sum(tensor.numel() for tensor in foreign if tensor.ndim == 1 and tensor.numel() > 1)
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    if idle and flat and 2 * flat * ranks >= sum(found.tensor.numel() for found in idle):
        raise UsageError(
            f"the optimizer works on flat buffers of {flat:,} elements and not on "
            f"{idle[0].names[0]}, so its gradients and updates cannot be recorded; pass the "
            "framework's own optimizer, or add the modules that own those tensors to the model"
        )


def _require_contents(watched: list[Watched]) -> None:
    """An empty vector under another name is a common way to ask a module for its device."""
    plain = [w for w in watched if w.slot.region is None and not is_distributed(w.tensor)]
    nothing = not any(found.tensor.numel() for found in watched)
    for found in plain:
        tensor, name = found.tensor, found.names[0]
        vacant = nothing or name.endswith("weight") or hasattr(tensor, "ds_numel")
        if tensor.is_meta or (tensor.shape == (0,) and vacant):
            raise UsageError(
                f"{name} is empty on this rank: something keeps its values elsewhere, or they "
                "were never loaded; create the Recorder after the weights are loaded, and under "
                "DeepSpeed give it the engine and engine.optimizer"
            )
    if not watched:
        raise UsageError("the model has no parameters to record")
