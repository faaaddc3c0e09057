"""Values to measure, which need not exist as a tensor."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Scale = Tensor | float | None


class Reading(NamedTuple):
    """`values - minus` or `values / scale`, which a kernel can compute in passing."""

    values: Tensor
    minus: Tensor | None = None
    scale: Scale = None

    def viewed(self, view: Callable[[Tensor], Tensor]) -> "Reading":
        minus = None if self.minus is None else view(self.minus)
        return Reading(view(self.values), minus, self.scale)

    def computed(self) -> Tensor:
        if self.minus is not None:
            return self.values - self.minus.to(torch.promote_types(self.minus.dtype, torch.float32))
        if isinstance(self.scale, Tensor):
            return self.values / self.scale.to(self.values.device).reshape(())
        return self.values if self.scale is None else self.values / self.scale
