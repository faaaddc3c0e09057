"""Which samples, and which part of each, a module's output holds on this rank.

Some parts are inferred. A wrong inference gives the whole output a wrong shape, and outputs of
different shapes are listed as not judged.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from parity_cli.capture.recorder.context import Context
from parity_cli.capture.recorder.regions import Indices, Region, all_of, starts_of, taken
from parity_cli.capture.recorder.shards import is_distributed, local, region_under, summed
from parity_cli.capture.recorder.sources.base import ParameterSource


@dataclass(frozen=True)
class Window:
    """The samples that are passing through the model."""

    samples: tuple[int, ...]
    lengths: frozenset[int]  # of their sequences
    key: int

    def cut(self, tensor: Tensor) -> tuple[int | None, Tensor]:
        """The axis that counts samples, and the tensor with that axis first."""
        count, shape = len(self.samples), tensor.shape
        if count and shape[:1] == (count,):
            return 0, tensor
        if count and tensor.ndim > 2 and shape[1] == count:
            return 1, tensor.transpose(0, 1)
        if count and tensor.ndim and shape[0] / count in self.lengths:
            return 0, tensor.unflatten(0, (count, -1))  # type: ignore[no-untyped-call]
        return None, tensor


class Placed(NamedTuple):
    sample_axis: int | None
    values: Tensor  # with the samples first
    shape: tuple[int, ...]  # of the whole
    part: Region | None  # of each sample, unless it is all there
    starts: Indices


class Placer:
    def __init__(self, source: ParameterSource, context: Context | None) -> None:
        self._source, self._context = source, context
        self._latest: dict[tuple[int, ...], Region] = {}  # by the shape on this rank

    def forget(self) -> None:
        self._latest.clear()

    def fills(self, window: Window, given: Tensor) -> bool:
        """Whether an input of the model holds all the samples, with positions first or not."""
        window = self._on_this_rank(window)
        positions_first = (
            given.shape[1:2] == (len(window.samples),) and len(given) in window.lengths
        )
        return positions_first or window.cut(given)[0] == 0

    def region(self, module: nn.Module, tensor: Tensor, window: Window) -> Region:
        """The part that tensor parallelism leaves this rank.

        A plain tensor that came straight from a DTensor remembers it in its `grad_fn`. What is
        computed from it, such as a block's residual sum, is cut like the last one of its shape.
        """
        spec = getattr(tensor, "_spec", None) or getattr(tensor.grad_fn, "dtensor_spec", None)
        if spec is not None:
            region = region_under(spec)
            self._latest[region.shape] = region
            return region
        shape = tuple(tensor.shape)
        lengths = self._on_this_rank(window).lengths
        known = self._source.output_region(module, shape, lengths)
        return known or self._latest.get(shape) or all_of(shape)

    def place(self, window: Window, tensor: Tensor, region: Region) -> Placed:
        """`region` is that of the output, whose gradient `tensor` may be."""
        if is_distributed(tensor):
            # Other partial placements have state, which a reduction of ours would use up.
            kinds = {type(p).__name__ for p in tensor.placements if p.is_partial()}  # type: ignore[attr-defined]
            tensor = summed(tensor) if kinds == {"Partial"} else tensor
            region = region_under(tensor._spec)  # type: ignore[union-attr]
        held = local(tensor)
        axis, values = self._on_this_rank(window).cut(held)
        if axis is None:
            return Placed(None, values, tuple(values.shape), None, np.zeros(1, np.int64))
        part = all_of(tuple(values.shape[1:]))
        if region.shape == held.shape and not region.is_whole:
            if region.whole[axis] != held.shape[axis]:  # its tokens are cut, or S / tp == samples
                axis, values = _other_sample_axis(region, held, axis, values, len(window.samples))
            if region.whole[axis] == held.shape[axis]:
                others = [dim for dim in range(held.ndim) if dim != axis]
                positions = all_of(tuple(values.shape[1 : 1 + values.ndim - held.ndim]))
                part = Region(
                    positions.whole + tuple(region.whole[dim] for dim in others),
                    positions.spans + tuple(region.spans[dim] for dim in others),
                )
        part = self._within_context(part, window)
        # Each sample has 2**32 places of its own, more than any sample has elements.
        firsts = np.array([key >> 34 << 32 for key in window.samples], np.int64)
        starts = (firsts[:, None] + starts_of(part)).ravel()
        shape = (len(values), *part.whole)
        return Placed(axis, values, shape, None if part.is_whole else part, starts)

    def _on_this_rank(self, window: Window) -> Window:
        if self._context is None:
            return window
        own = {sum(map(len, self._context.spans(length))) for length in window.lengths}
        return replace(window, lengths=window.lengths | own)

    def _within_context(self, part: Region, window: Window) -> Region:
        """Positions lie on the first axis that is as long as a sequence or this rank's share."""
        for axis, size in enumerate(part.whole) if self._context is not None else ():
            for length in sorted(window.lengths):
                spans = self._context.spans(length)  # type: ignore[union-attr]
                if size == sum(map(len, spans)):
                    return part.with_axis(axis, length, taken(spans, part.spans[axis]))
            if size in window.lengths:
                break
        return part


def _other_sample_axis(
    region: Region, held: Tensor, axis: int, values: Tensor, samples: int
) -> tuple[int, Tensor]:
    if held.ndim > 2 and region.whole[1] == held.shape[1] == samples:
        return 1, held.transpose(0, 1)
    return axis, values
