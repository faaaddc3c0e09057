"""Choosing the source. No framework is imported here, nor by the sources until it is in use."""

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from parity_cli.capture.modules import Model, is_megatrons, modules_of
from parity_cli.capture.recorder.sources.base import ParameterSource
from parity_cli.capture.recorder.sources.deepspeed import DeepSpeedSource, engine_of
from parity_cli.capture.recorder.sources.fsdp1 import FlatParameterSource
from parity_cli.capture.recorder.sources.megatron import MegatronSource, unchained
from parity_cli.model.errors import UsageError


def source_of(model: Model, optimizer: Any) -> ParameterSource:
    modules = [module for _, module in modules_of(model)]
    given = unchained(optimizer if isinstance(optimizer, Sequence) else [optimizer])
    optimizers = list(map(_innermost, given))
    if not optimizers or not all(isinstance(found, Optimizer) for found in optimizers):
        raise UsageError(
            f"optimizer must be a torch optimizer or a list of them, not {optimizer!r}"
        )
    if (engine := engine_of(modules, optimizers)) is not None:
        return DeepSpeedSource(model, engine, _innermost(engine.optimizer), len(optimizers))
    if any(map(is_megatrons, [*given, *modules])):
        return MegatronSource(model, optimizers, list(filter(is_megatrons, given)))
    if any("_fsdp_wrapped_module" in module._modules for module in modules):
        return FlatParameterSource(model, optimizers)
    return ParameterSource(model, optimizers)


def _innermost(optimizer: Any) -> Any:
    """Accelerate, Lightning, DeepSpeed and Megatron wrap the optimizer that does the work."""
    while hasattr(inner := getattr(optimizer, "optimizer", None), "param_groups"):
        if inner is optimizer:
            break
        optimizer = inner
    return optimizer
