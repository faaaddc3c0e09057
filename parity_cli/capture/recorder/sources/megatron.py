"""Megatron-Core: tensor-parallel layers, master weights and the DistributedOptimizer."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from parity_cli.capture.modules import Model, lineage, modules_of
from parity_cli.capture.recorder.hooks import intercepted
from parity_cli.capture.recorder.regions import Region, all_of
from parity_cli.capture.recorder.shards import Held
from parity_cli.capture.recorder.sources.base import OnUnclipped, ParameterSource, Slot, Watched
from parity_cli.model.errors import UsageError

# Each optimizer's lists of the model's parameters, and of what it changes for them.
_MASTERS = (
    ("float16_groups", "fp32_from_float16_groups"),
    ("model_float16_groups", "shard_fp32_from_float16_groups"),
    ("model_fp32_groups", "shard_fp32_groups"),
)
_UNSUPPORTED = ("use_precision_aware_optimizer", "optimizer_cpu_offload")
_UNSUPPORTED_IN_DDP = ("use_megatron_fsdp", "fp8_param_gather")
_PARALLEL_LAYERS = {"ColumnParallelLinear", "RowParallelLinear", "VocabParallelEmbedding"}


def unchained(optimizers: Sequence[Any]) -> list[Any]:
    """The optimizers in Megatron's chains, but for those with nothing to do on this rank."""
    found = []
    for optimizer in optimizers:
        if hasattr(optimizer, "chained_optimizers"):
            found += unchained(optimizer.chained_optimizers)
        elif not getattr(optimizer, "is_stub_optimizer", False):
            found.append(optimizer)
    return found


@dataclass(eq=False)
class _GatheredLate(Watched):
    """With `overlap_param_gather`, other ranks' updates arrive during the next forward pass."""

    def weights(self) -> Held:
        region = self.main_slot.region or all_of(tuple(self.tensor.shape))
        region = region.stretch(0, 0) if self.main is None else region
        return Slot(region, region.flat.start if region.flat else 0).of(self.tensor)

    def copies(self) -> list[Held]:
        return [self.slot.of(self.tensor), *super().copies()]


class MegatronSource(ParameterSource):
    context_order = "zigzag"

    def __init__(self, model: Model, optimizers: Sequence[Optimizer], own: list[Any]) -> None:
        super().__init__(model, optimizers)
        self._own, self.clips = own, bool(own)
        self._distributed = [found for found in own if "DistributedOptimizer" in lineage(found)]
        settings = [(found.config, name) for found in own for name in _UNSUPPORTED]
        settings += [
            (o.ddp_config, name) for o in self._distributed for name in _UNSUPPORTED_IN_DDP
        ]
        for config, name in settings:
            if getattr(config, name, False):
                raise _refusal(name)
        self._state: Any = sys.modules["megatron.core.parallel_state"]
        self._tensor_group = None
        if self._state.model_parallel_is_initialized():
            self._tensor_group = self._state.get_tensor_model_parallel_group()
            self.data_group = self._state.get_data_parallel_group()
            if self._state.get_context_parallel_world_size() > 1:
                self.context_group = self._state.get_context_parallel_group()
        configs = (vars(module).get("config") for _, module in modules_of(model))
        self._cuts_sequences = any(getattr(c, "sequence_parallel", False) for c in configs)

    def parameters(self) -> list[Watched]:
        owners = {
            id(tensor): module
            for _, module in modules_of(self.model)
            for tensor in module._parameters.values()
        }
        late = any(found.ddp_config.overlap_param_gather for found in self._distributed)
        watched = []
        for plain in super().parameters():
            tensor, owner = plain.tensor, owners[id(plain.tensor)]
            slot = Slot(self._region(plain.names[0], tensor, owner))
            is_cut = slot.region is not None
            kind = _GatheredLate if late and hasattr(tensor, "main_grad") else Watched
            names = [self._global_name(name, owner) for name in plain.names]
            watched.append(kind(names, tensor, tensor, slot, slot, model_parallel=is_cut))
        return watched

    def link(self, watched: list[Watched]) -> None:
        masters = {id(tensor): (master, stretch) for tensor, master, stretch in self._masters()}
        for found in watched:
            if id(found.tensor) in masters:
                found.main, stretch = masters[id(found.tensor)]
                if stretch is not None:
                    block = found.slot.region or all_of(tuple(found.tensor.shape))
                    found.main_slot = Slot(block.stretch(stretch.start, stretch.end), 0)
            elif self._distributed and hasattr(found.tensor, "main_grad"):
                found.main = None  # other ranks update it
        super().link(watched)
        # The last stage's copy of a tied embedding, which one process does not have.
        watched[:] = [found for found in watched if not getattr(found.tensor, "shared", False)]

    def report_unclipped(self, listener: OnUnclipped, cleanup: ExitStack) -> None:
        def then_report(method: Callable[[], bool]) -> bool:
            overflowed, inner = method(), owners[method]
            listener(lambda found: found.optimizer is inner, None)
            return overflowed

        owners = {found.prepare_grads: found.optimizer for found in self._own}
        for found in self._own:
            cleanup.enter_context(intercepted(found, "prepare_grads", then_report))

    def output_region(
        self, module: nn.Module, shape: tuple[int, ...], lengths: frozenset[int]
    ) -> Region | None:
        group = self._group_of(module)
        if group is None or group.size() == 1 or len(shape) != 3:
            return None
        weight = module._parameters.get("weight")
        by_column = any("ColumnParallelLinear" in kind for kind in lineage(module))
        if by_column and shape[-1] == getattr(module, "output_size_per_partition", None):
            return _shard(shape, 2, group, getattr(weight, "partition_stride", 1))
        if self._cuts_sequences and shape[0] * group.size() in lengths:
            return _shard(shape, 0, group, 1)
        return None

    def _masters(self) -> Iterator[tuple[Tensor, Tensor, Any]]:
        for found in self._own:
            for names in _MASTERS:
                lists = (chain.from_iterable(getattr(found, name, ())) for name in names)
                for tensor, master in zip(*lists, strict=True):
                    is_cut = found in self._distributed
                    stretch = found._get_model_param_range_map(tensor)["param"] if is_cut else None
                    yield tensor, master, stretch

    def _group_of(self, module: nn.Module) -> Any:
        """Experts may be cut over other ranks than the rest."""
        own = (vars(module).get(name) for name in ("tp_group", "_tp_group"))
        return next((group for group in own if group is not None), self._tensor_group)

    def _region(self, name: str, tensor: Any, owner: nn.Module) -> Region | None:
        group, kinds = self._group_of(owner), lineage(owner)
        is_cut = group is not None and group.size() > 1
        if "GroupedMLP" in kinds and (is_cut or not getattr(tensor, "allreduce", True)):
            raise _refusal(f"the legacy GroupedMLP ({name})")
        if not is_cut:
            return None
        if getattr(tensor, "tensor_model_parallel", False):
            return _shard(tuple(tensor.shape), tensor.partition_dim, group, tensor.partition_stride)
        if kinds & _PARALLEL_LAYERS and tensor.ndim > 1:
            raise _refusal(f"perform_initialization=False, since {name} then lacks partition_dim")
        return None

    def _global_name(self, name: str, owner: nn.Module) -> str:
        """A grouped linear layer numbers this rank's experts from 0: `weight0`, `weight1`."""
        if not (experts := getattr(owner, "num_gemms", 0)):
            return name
        first = experts * self._state.get_expert_model_parallel_rank()
        return re.sub(r"\d+$", lambda number: str(first + int(number[0])), name)


def _shard(shape: tuple[int, ...], axis: int, group: Any, packed: int) -> Region:
    whole = list(shape)
    whole[axis] *= group.size()
    return all_of(tuple(whole)).cut(axis, group.rank(), group.size(), packed=packed)


def _refusal(what: str) -> UsageError:
    return UsageError(f"the Recorder cannot see whole tensors under Megatron with {what}")
