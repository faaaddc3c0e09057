"""What is noted, and what is changed, in each torch function that a model calls."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from parity_cli.capture.replay.calls import Attention, Call, Dropout
from parity_cli.capture.replay.dropouts import products_of, weighed
from parity_cli.capture.replay.ties import Choices
from parity_cli.capture.replay.trees import NARROW

# Where each function takes its rate of dropout.
_RATES: dict[Any, tuple[int, str]] = {
    functional.scaled_dot_product_attention: (4, "dropout_p"),
    functional.multi_head_attention_forward: (10, "dropout_p"),
    **{
        function: (1, "p")
        for space in (functional, torch)
        for name, function in vars(space).items()
        if "dropout" in name and callable(function) and not name.startswith("_")
    },
}
_DRAWS = ("rand", "randn", "rand_like", "randn_like")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class Observer(TorchFunctionMode):
    def __init__(self, current: Callable[[], Call], choices: Choices, dtype: torch.dtype) -> None:
        super().__init__()
        self._current, self._choices = current, choices
        self._doubles = dtype == torch.float64
        self.watches_attention: Callable[[Call], bool] = lambda call: False
        self.differentiates = False  # some result needs a gradient
        self.in_dropout = False  # a module, which is weighed as a whole
        self._queries: Tensor | None = None

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        function, args, kwargs, rate = self._adjusted(function, args, kwargs or {})
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "").strip("_")
        if name == "get":  # an attribute, such as a shape
            return function(*args, **kwargs)
        call = self._current()
        if self._doubles and name in _DRAWS:  # float64 would draw other numbers
            return function(*args, **kwargs | {"dtype": torch.float32}).double()
        result = self._choices.made(name, function, args, kwargs)
        if rate:
            call.dropouts.append(dropout := Dropout(float(rate), _is_training(name, args, kwargs)))
            if name == "scaled_dot_product_attention":
                result = weighed(
                    result, dropout, partial(_attention_products, *_detached(args, kwargs))
                )
            elif "dropout" in name and not self.in_dropout:
                result = weighed(result, dropout, products_of(name))
        if isinstance(result, Tensor):
            call.operators[name + "_tanh" * (kwargs.get("approximate") == "tanh")] += 1
            self.differentiates |= result.requires_grad and torch.is_grad_enabled()
            if result.dtype in NARROW:
                call.narrow = result.dtype
            if self.watches_attention(call):
                self._note_attention(call, name, args, kwargs)
        return result

    def _adjusted(self, function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any, Any]:
        """Without dropout, and in a float64 pass, without casts to float32."""
        rate = None
        if function in _RATES:
            position, keyword = _RATES[function]
            if position < len(args):
                rate, args = args[position], (*args[:position], 0.0, *args[position + 1 :])
            elif keyword in kwargs:
                rate, kwargs = kwargs[keyword], {**kwargs, keyword: 0.0}
        elif getattr(function, "__name__", "") in _RECURRENT:
            rate = next((item for item in args if isinstance(item, float)), None)
            args = tuple(0.0 if isinstance(item, float) else item for item in args)
        if self._doubles:
            function = Tensor.double if function is Tensor.float else function
            args = tuple(torch.float64 if item is torch.float32 else item for item in args)
            kwargs = {k: torch.float64 if v is torch.float32 else v for k, v in kwargs.items()}
            if function is functional.rms_norm and len(args) < 4 and kwargs.get("eps") is None:
                kwargs["eps"] = torch.finfo(torch.float32).eps  # its default follows the dtype
        return function, args, kwargs, rate

    def _note_attention(self, call: Call, name: str, args: Any, kwargs: Any) -> None:
        if name == "matmul" and args[0].dim() == 4:
            self._queries = args[0].detach()
        elif name == "softmax" and args and args[0].dim() >= 3:
            call.attention = Attention(args[0].detach(), self._queries)
        elif name == "scaled_dot_product_attention":
            with torch.no_grad():
                call.attention = _attention_of(*args, **kwargs)


def _is_training(name: str, args: Any, kwargs: Any) -> bool:
    if name == "scaled_dot_product_attention":
        return True
    flags = [item for item in args if isinstance(item, bool)]  # a recurrent one has biases first
    given = flags[1:2] if name in _RECURRENT else flags[:1]
    return bool(kwargs.get("training", kwargs.get("train", all(given))))


def _detached(args: Any, kwargs: Any) -> Any:
    return tree_map_only(Tensor, Tensor.detach, (args, kwargs))


def _attention_products(args: Any, kwargs: Any, mixed: Tensor, gradient: Tensor) -> Tensor:
    """Each weight of a fused attention, times its gradient."""
    value = args[2] if len(args) > 2 else kwargs["value"]
    if kwargs.get("enable_gqa"):
        value = value.repeat_interleave(mixed.shape[-3] // value.shape[-3], -3)
    weights = _attention_of(*args, **kwargs).scores.softmax(-1).nan_to_num()
    return torch.mul(weights, gradient @ value.mT.to(gradient.dtype))


def _attention_of(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Attention:
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        return Attention(scores.masked_fill(~attn_mask, -math.inf), query.detach())
    return Attention(scores if attn_mask is None else scores + attn_mask, query.detach())
