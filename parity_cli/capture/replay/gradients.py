"""Parameters' gradients, kept small: a large one is sketched as soon as it exists."""

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from parity_cli.capture.replay.layouts import Distance, as_real, distance, norm
from parity_cli.capture.replay.weights import Group, Weights

_KEPT_WHOLE = 1 << 14
_PROJECTIONS = 4
_BUCKET_BITS = 12
_CHUNK = 1 << 20


@cache
def _projection(columns: int) -> Tensor:
    generator = torch.Generator().manual_seed(columns)
    drawn = torch.randn(columns, _PROJECTIONS, generator=generator, dtype=torch.float32)
    return drawn / math.sqrt(_PROJECTIONS)


def _by_position(gradient: Tensor) -> Tensor:
    rows = gradient.reshape(len(gradient) if gradient.dim() > 1 else 1, -1)
    return rows @ _projection(rows.shape[1]).to(rows)


def _by_weight(gradient: Tensor, weight: Tensor) -> Tensor:
    """A count sketch in which an element's weight chooses its bucket and its sign.

    So it is the same however the parameter is transposed, reordered, split or fused.
    """
    sums = torch.zeros(2 << _BUCKET_BITS, dtype=torch.float64)
    for values, part in zip(
        *(torch.split(x.flatten(), _CHUNK) for x in (weight, gradient)), strict=True
    ):
        mixed = values.float().view(torch.int32) * -0x61C8864F
        buckets = mixed.bitwise_right_shift_(31 - _BUCKET_BITS).add_(1 << _BUCKET_BITS)
        sums += torch.bincount(buckets.cpu(), part.cpu().double(), len(sums))
    return sums[::2] - sums[1::2]


class Gradients:
    """Those of one pass. Every form is linear, so the uses of a parameter add up."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._forms: dict[tuple[Tensor, bool], Tensor] = {}
        self._squares: dict[Tensor, float] = {}

    def add(self, parameter: Tensor, gradient: Tensor) -> None:
        gradient = as_real(gradient.detach().to_dense())
        self._squares[parameter] = self._squares.get(parameter, 0.0) + norm(gradient) ** 2
        forms = {}
        if parameter.numel() <= _KEPT_WHOLE:
            forms[True] = gradient.clone()
        else:
            if parameter in self._weights.in_order:
                forms[True] = _by_position(gradient)
            if parameter not in self._weights.only_in_order:
                forms[False] = _by_weight(gradient, self._values(parameter))
        for in_order, form in forms.items():
            self._forms[parameter, in_order] = self._forms.get((parameter, in_order), 0) + form

    def reached(self, parameter: Tensor) -> bool:
        return bool(self._squares.get(parameter))

    def _values(self, parameter: Tensor) -> Tensor:
        return as_real(parameter.detach().to(getattr(torch, self._weights.grain)))

    def _summed(self, parameters: Sequence[Tensor], in_order: bool) -> Tensor | None:
        forms = []
        for parameter in filter(self._squares.__contains__, parameters):
            form = self._forms.get((parameter, in_order))
            if form is None:
                form = _by_weight(self._forms[parameter, True], self._values(parameter))
            forms.append(form)
        return torch.stack(forms).sum(0) if forms else None

    def against(
        self, group: Group, other: "Gradients", theirs: Sequence[Tensor]
    ) -> tuple[Distance, Tensor, Tensor] | None:
        """The distance from `theirs` in the `other` pass, and the forms that were compared."""
        first = self._summed(group.baseline, group.in_order)
        second = other._summed(theirs, group.in_order)
        if (either := second if first is None else first) is None:
            return None
        first, second = (torch.zeros_like(either) if x is None else x for x in (first, second))
        found = distance(first, second)
        whole = math.sqrt(sum(self._squares.get(parameter, 0.0) for parameter in group.baseline))
        return found._replace(scale=max(found.scale, whole)), first, second.to(first)
