"""DeepSpeed: ZeRO's flat partitions, and the master weights of its 16-bit optimizers."""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from parity_cli.capture.modules import Model
from parity_cli.capture.recorder.device.reading import Scale
from parity_cli.capture.recorder.hooks import intercepted
from parity_cli.capture.recorder.regions import Region, all_of
from parity_cli.capture.recorder.shards import Held
from parity_cli.capture.recorder.sources.base import OnUnclipped, ParameterSource, Slot, Watched
from parity_cli.model.errors import UsageError


def engine_of(modules: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> Any:
    """The engine that drives these optimizers. Nothing leads to it from what it was given."""
    if (engines := sys.modules.get("deepspeed.runtime.engine")) is None:
        return None

    def among(objects: Sequence[Any]) -> Iterator[Any]:
        for found in objects:
            if issubclass(type(found), engines.DeepSpeedEngine):
                outer = vars(found).get("optimizer")
                own = (outer, getattr(outer, "optimizer", None), vars(found).get("basic_optimizer"))
                if any(optimizer is mine for optimizer in optimizers for mine in own):
                    yield found

    return next(among(modules), None) or next(among(gc.get_objects()), None)


class _Master(NamedTuple):
    parameter: Tensor
    buffer: Tensor
    slot: Slot
    group: int
    gradients: Tensor | None = None  # where they are not the buffer's `grad`


@dataclass(eq=False, kw_only=True)
class _Parameter(Watched):
    parameter: Tensor  # under ZeRO-3, `tensor` is its partition
    zero: Any
    gradients: Tensor | None = None

    @property
    def trainable(self) -> bool:
        return self.parameter.requires_grad

    def copies(self) -> list[Held]:
        gathered = self.parameter is not self.tensor and self.parameter.numel()
        return [*([Held.of(self.parameter)] if gathered else []), *super().copies()]

    def gradient(self) -> Held | None:
        if self.optimizer is None or self.main is None or self.zero.overflow:
            return None
        found = self.main.grad if self.gradients is None else self.gradients
        return None if found is None else self.main_slot.of(found)


class DeepSpeedSource(ParameterSource):
    def __init__(self, model: Model, engine: Any, optimizer: Optimizer, given: int) -> None:
        super().__init__(model, [optimizer])
        self._engine, self._zero = engine, engine.optimizer
        self.clips = self._zero is not optimizer
        self.data_group = engine.data_parallel_group
        self._kind = type(self._zero).__name__
        if self.clips and self._kind not in _MASTERS:
            raise _refusal(f"its {self._kind}")
        if given > 1:
            raise _refusal("several optimizers; make a Recorder for each engine")
        for setting, what in _UNSUPPORTED.items():
            if getattr(self._zero, setting, False):
                raise _refusal(what)
        if getattr(self._zero, "backup_optimizer", None) is not None:
            raise _refusal("an optimizer that is offloaded in part")
        if engine.has_moe_layers and dist.get_world_size() > 1:
            raise _refusal("its expert parallelism")

    def parameters(self) -> list[Watched]:
        watched = super().parameters()
        return list(map(self._own, watched)) if self.clips else watched

    def link(self, watched: list[Watched]) -> None:
        if not self.clips:
            return super().link(watched)
        by_parameter = {id(w.parameter): w for w in watched if isinstance(w, _Parameter)}
        for index, master in enumerate(_MASTERS[self._kind](self._zero)):
            if (found := by_parameter.get(id(master.parameter))) is None:
                found = self._own(Watched([f"(optimizer).{index}"], master.parameter, None))
                watched.append(found)
            found.main, found.main_slot = master.buffer, master.slot
            found.optimizer, found.group = self.optimizers[0], master.group
            found.gradients = master.gradients
        return None

    def optimized(self) -> Iterator[tuple[Any, ...]]:
        # ZeRO puts one buffer after another into the optimizer's groups, and never adds any.
        return iter(()) if self.clips else super().optimized()

    def report_unclipped(self, listener: OnUnclipped, cleanup: ExitStack) -> None:
        def is_ready(found: Watched) -> bool:
            """A group's gradients are flattened only when its turn comes."""
            return found.main is not None and found.main.grad is not None

        def before_group(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            scaler = getattr(self._zero, "loss_scale_config", None)
            scale = float(self._zero.loss_scale if scaler is None else scaler.cur_scale)
            listener(is_ready, None if scale == 1 else scale)
            return method(*args, **kwargs)

        def before_all(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self.clips:
                self._zero.overflow = False  # as its step does first
            listener(lambda _: True, None)
            return method(*args, **kwargs)

        if not self.clips:
            cleanup.enter_context(intercepted(self._engine, "clip_fp32_gradients", before_all))
        elif self._kind == "BF16_Optimizer":
            cleanup.enter_context(intercepted(self._zero, "step", before_all))
        else:
            for name in ("unscale_and_clip_grads", "_grad_scale_for_cpu_adam"):
                if hasattr(self._zero, name):
                    cleanup.enter_context(intercepted(self._zero, name, before_group))

    def pending_scale(self, optimizer: Optimizer, kwargs: dict[str, Any]) -> Scale:
        factor = kwargs.get("grad_scale")  # which its CPU Adam multiplies by
        return 1 / factor if factor else super().pending_scale(optimizer, kwargs)

    def _own(self, found: Watched) -> _Parameter:
        parameter: Any = found.tensor
        tensor, slot = parameter, Slot()
        if hasattr(parameter, "ds_tensor"):
            tensor, slot = parameter.ds_tensor, Slot(_partition(parameter), 0)
        return _Parameter(
            found.names, tensor, tensor, slot, slot, parameter=parameter, zero=self._zero
        )


def _refusal(what: str) -> UsageError:
    return UsageError(f"the Recorder cannot see whole tensors under DeepSpeed with {what}")


def _partition(parameter: Any) -> Region:
    """ZeRO-3 gives each rank as many elements of every parameter, and pads the last ones."""
    size = parameter.partition_numel()
    start = size * dist.get_rank(parameter.ds_process_group)
    return all_of(tuple(parameter.ds_shape)).stretch(start, start + size)


def _in_partition(parameter: Tensor, offset: int, start: int, size: int) -> Slot:
    """The parameter lies at `offset` of a flat group, of which this rank has one stretch."""
    region = all_of(tuple(parameter.shape)).stretch(start - offset, start + size - offset)
    return Slot(region, max(offset - start, 0))


def _back_to_back(parameters: Sequence[Tensor]) -> Iterator[tuple[Tensor, int]]:
    return zip(parameters, accumulate(map(Tensor.numel, parameters), initial=0), strict=False)


def _stage_1_and_2(zero: Any) -> Iterator[_Master]:
    for group, buffer in enumerate(zero.single_partition_of_fp32_groups):
        start = buffer.numel() * dist.get_rank(zero.real_dp_process_group[group])
        first = zero.bit16_groups_flat[group].storage_offset()
        for parameter in zero.bit16_groups[group]:  # each is a view of the flat group
            slot = _in_partition(parameter, parameter.storage_offset() - first, start, len(buffer))
            yield _Master(parameter, buffer, slot, group)


def _stage_3(zero: Any) -> Iterator[_Master]:
    for index, buffer in enumerate(zero.fp32_partitioned_groups_flat):
        offset = 0
        for parameter in zero.fp16_groups[index]:
            slot = Slot(_partition(parameter), offset)
            yield _Master(parameter, buffer, slot, zero.sub_group_to_group_id[index])
            offset += parameter.partition_numel()


def _bf16(zero: Any) -> Iterator[_Master]:
    for group, buffer in enumerate(zero.fp32_groups_flat_partition):
        start = buffer.numel() * dist.get_rank(zero.real_dp_process_group[group])
        gradients = zero.fp32_groups_gradient_flat_partition[group]
        for parameter, offset in _back_to_back(zero.bf16_groups[group]):
            slot = _in_partition(parameter, offset, start, len(buffer))
            yield _Master(parameter, buffer, slot, group, gradients)


def _fused(zero: Any) -> Iterator[_Master]:
    for group, buffer in enumerate(zero.fp32_groups_flat):
        for parameter, offset in _back_to_back(zero.fp16_groups[group]):
            yield _Master(
                parameter, buffer, _in_partition(parameter, offset, 0, len(buffer)), group
            )


def _unfused(zero: Any) -> Iterator[_Master]:
    for group, pairs in enumerate(map(zip, zero.fp16_groups, zero.fp32_groups)):
        yield from (_Master(parameter, master, Slot(), group) for parameter, master in pairs)


_MASTERS = {
    "DeepSpeedZeroOptimizer": _stage_1_and_2,
    "DeepSpeedZeroOptimizer_Stage3": _stage_3,
    "BF16_Optimizer": _bf16,
    "FP16_Optimizer": _fused,
    "FP16_UnfusedOptimizer": _unfused,
}
_UNSUPPORTED = {
    "swap_optimizer": "its optimizer state on NVMe",
    "params_in_nvme_and_cpu": "its parameters on NVMe",
    "zenflow": "ZenFlow",
    "torch_autocast_gradscaler": "torch_autocast in float16",
    "zero_quantized_nontrainable_weights": "quantized frozen weights",
}
