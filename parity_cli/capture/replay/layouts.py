"""How far apart two activations are, once the baseline's is laid out as the candidate's."""

import math
from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

NEAR = 1e-4  # closer than this, two tensors are the same quantity
_MASKING = 1e9  # a value so large stands for infinity, and would dwarf every error
_SAME_AXES = 0.1  # no other order of axes comes so close
_SAMPLES = 256
_MOST_AXES = 5
_MOST_ROWS = 4096


class Distance(NamedTuple):
    l2: float
    scale: float  # the baseline's norm
    max_abs: float

    @property
    def relative(self) -> float:
        if not math.isfinite(self.l2):
            return math.inf
        return self.l2 / self.scale if self.scale else math.inf if self.l2 else 0.0


def norm(tensor: Tensor) -> float:
    quick = float(torch.linalg.vector_norm(tensor))
    return quick if 1e-12 < quick < 1e12 else float(torch.linalg.vector_norm(tensor.double()))


def as_real(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    if not tensor.is_floating_point():
        return tensor.double()
    return tensor if tensor.element_size() >= 4 else tensor.float()


def distance(baseline: Tensor, candidate: Tensor) -> Distance:
    """Of equal shapes. An infinity or a NaN agrees only with itself."""
    ours, theirs = as_real(baseline), as_real(candidate.detach().to(baseline.device))
    gap, scale = theirs - ours, norm(ours)
    if not scale < _MASKING:
        same = (ours == theirs) | (ours.isnan() & theirs.isnan())
        gap = gap.masked_fill(same, 0)
        scale = norm(ours.masked_fill(~ours.isfinite() | (same & (ours.abs() >= _MASKING)), 0))
    l2 = norm(gap)
    return Distance(l2, scale, float(gap.abs_().max()) if l2 else 0.0)


def same_values(baseline: Tensor, candidate: Tensor) -> bool:
    """Whether one holds the other's values in some other order."""
    ours, theirs = as_real(baseline), as_real(candidate.detach())
    ours, theirs = ours.flatten(), theirs.flatten()
    # Sorting shrinks any small error too, so the gain must be great.
    room = NEAR * min(distance(ours, theirs).relative, 1.0)
    if not math.isclose(norm(ours), norm(theirs), rel_tol=room + 1e-5):
        return False
    ours, theirs = (torch.from_numpy(np.sort(x.cpu().numpy())) for x in (ours, theirs))  # faster
    return distance(ours, theirs).relative < room


@dataclass(frozen=True, eq=False)
class Layout:
    """The baseline's axes in the order `before`, reshaped, and then in the order `after`."""

    before: tuple[int, ...] | None = None
    after: tuple[int, ...] | None = None
    rows: Tensor | None = None  # the order of a batch, or of an expert's tokens

    def lay(self, tensor: Tensor, shape: torch.Size) -> Tensor:
        if self.before:
            tensor = tensor.permute(self.before)
        if self.after:
            back = sorted(range(len(shape)), key=self.after.__getitem__)
            tensor = tensor.reshape([shape[axis] for axis in self.after]).permute(back)
        tensor = tensor.reshape(shape)
        return tensor if self.rows is None else tensor[self.rows.to(tensor.device)]


PLAIN = Layout()


def _orders(shape: torch.Size) -> list[tuple[int, ...]]:
    moving = [axis for axis, size in enumerate(shape) if size > 1]
    fixed = [axis for axis, size in enumerate(shape) if size == 1]
    if len(moving) > _MOST_AXES:
        return []
    return [(*order, *fixed) for order in permutations(moving)][1:]


def _sizes(shape: torch.Size, order: tuple[int, ...] | None = None) -> list[int]:
    return [shape[axis] for axis in order or range(len(shape)) if shape[axis] > 1]


class Layouts:
    """Finds layouts by the values. Where those are too wrong to tell, an earlier find decides."""

    def __init__(self) -> None:
        self._known: dict[tuple[torch.Size, torch.Size], Layout] = {}

    def fit(self, baseline: Tensor, candidate: Tensor) -> tuple[Layout, Distance]:
        shapes = baseline.shape, candidate.shape
        known = self._known.get(shapes, PLAIN)
        for layout in dict.fromkeys((PLAIN, known)):
            found = distance(layout.lay(baseline, candidate.shape), candidate)
            if found.relative <= NEAR:
                return layout, found
        candidate = candidate.detach().to(baseline.device)
        if found.relative > _SAME_AXES:
            layout = _best_axes(baseline, candidate, known)
            found = distance(layout.lay(baseline, candidate.shape), candidate)
        if found.relative <= NEAR:
            self._known[shapes] = layout
        elif shapes[0] == shapes[1] and (rows := _row_order(baseline, candidate)) is not None:
            reordered = distance(baseline[rows], candidate)
            if reordered.relative < found.relative / 10:
                return Layout(rows=rows), reordered
        return layout, found


def _best_axes(baseline: Tensor, candidate: Tensor, known: Layout) -> Layout:
    generator = torch.Generator().manual_seed(0)
    picks = torch.randint(baseline.numel(), (_SAMPLES,), generator=generator).to(baseline.device)
    wanted = _sizes(candidate.shape)

    def cost(layout: Layout) -> float:
        ours = baseline.permute(layout.before) if layout.before else baseline
        theirs = candidate.permute(layout.after) if layout.after else candidate
        exact = not layout.after and _sizes(baseline.shape, layout.before) == wanted
        doubt = (0.3 if layout is PLAIN else 0.6) if exact else 0.7 if layout is PLAIN else 1.0
        if layout is known and known is not PLAIN:
            doubt = 0.25
        return doubt * distance(ours.take(picks), theirs.take(picks)).relative

    layouts = [PLAIN, known, *(Layout(before=order) for order in _orders(baseline.shape))]
    layouts += [Layout(after=order) for order in _orders(candidate.shape)]
    return min(layouts, key=cost)


def _row_order(baseline: Tensor, candidate: Tensor) -> Tensor | None:
    if baseline.dim() < 2 or not 2 <= len(baseline) <= _MOST_ROWS:
        return None
    ours, theirs = (as_real(x).reshape(len(x), -1) for x in (baseline, candidate))
    stride = max(ours.shape[1] // 64, 1) | 1
    nearest = torch.cdist(theirs[:, ::stride].double(), ours[:, ::stride].double()).argmin(1)
    return nearest if len(set(nearest.tolist())) == len(nearest) else None
