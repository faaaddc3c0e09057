"""Turning dropout off, and taking down the rates that it would have had.

A dropout may multiply by 1 - rate instead. That needs no mask, yet shows its rate and its place in
the values, even inside compiled code and fused attention.
"""

import inspect
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from parity_cli.capture.attach.patching import Run, replace
from parity_cli.capture.modules import Model, modules_of
from parity_cli.model.attachment import Seen

_LAYERS = (
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "alpha_dropout",
    "feature_alpha_dropout",
)
_rates: list[float] = []  # of the latest forward pass, in order
_traced: set[float] = set()


class Dropout:
    def __init__(self, *, scales: bool) -> None:
        self._latest: list[float] | None = None
        for name in _LAYERS:
            replace(functional, name, _layer(getattr(functional, name), scales))
        replace(torch, "dropout", _operator(torch.dropout, scales))
        attention = _attention(functional.scaled_dot_product_attention, scales)
        replace(functional, "scaled_dot_product_attention", attention)

    def cover(self, model: Model) -> None:
        """A recurrent layer drops out inside its kernel."""
        for _, module in modules_of(model):
            if isinstance(module, nn.RNNBase) and module.dropout:
                module.register_forward_pre_hook(_RecurrentRate(module.dropout))
                module.dropout = 0.0

    def begin_pass(self) -> None:
        _rates.clear()

    def end_step(self, step: int, seen: Seen) -> None:
        if _rates != self._latest:
            seen.dropout[step] = self._latest = list(_rates)
        seen.traced_dropout = sorted(_traced)
        _rates.clear()


class _RecurrentRate:
    def __init__(self, rate: float) -> None:
        self._rate = rate

    def __call__(self, module: nn.Module, inputs: object) -> None:
        _note(self._rate * module.training)


def _note(rate: float) -> None:
    if not rate:
        return
    if torch.compiler.is_compiling():
        _note_traced(rate)
    elif torch._C._current_graph_task_id() == -1:  # not a recomputation
        _rates.append(float(rate))


def _note_traced(rate: float) -> bool:
    _traced.add(float(rate))
    return True


# As `torch.compiler.assume_constant_result` does: it is called while tracing, and leaves no trace.
_note_traced._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _scaled(tensor: Tensor, rate: float, inplace: bool = False) -> Tensor:
    if not rate:
        return tensor
    return tensor.mul_(1 - rate) if inplace else tensor * (1 - rate)


def _layer(original: Run, scales: bool) -> Run:
    default = inspect.signature(original).parameters["training"].default

    @wraps(original)
    def dropout(
        input: Tensor, p: float = 0.5, training: bool = default, inplace: bool = False
    ) -> Any:
        _note(p * training)
        return _scaled(original(input, 0.0, training, inplace), p * training * scales, inplace)

    return dropout


def _operator(original: Run, scales: bool) -> Run:
    def dropout(input: Tensor, p: float, train: bool) -> Any:
        _note(p * train)
        return _scaled(original(input, 0.0, train), p * train * scales)

    return dropout


def _attention(original: Run, scales: bool) -> Run:
    def scaled_dot_product_attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        _note(dropout_p)
        mixed = original(query, key, value, attn_mask, 0.0, *args, **kwargs)
        return _scaled(mixed, dropout_p * scales)

    return scaled_dot_product_attention
