"""Undoing a rule's form: the whole, seen as one of its parts. Nothing is read here."""

import math
from collections.abc import Sequence
from itertools import accumulate

from parity_cli.model.tensors import StoredTensor
from parity_cli.numerics import views
from parity_cli.numerics.loading import reshape
from parity_cli.numerics.measurement import Index
from parity_cli.terms.maps.rules import PLAIN, Form


def part_of(
    whole: StoredTensor, shapes: Sequence[Index], at: int, form: Form
) -> StoredTensor | None:
    """The view of `whole` that should equal part `at`. None where the shapes do not allow it."""
    shape = shapes[at]
    if len(shapes) == 1 and form == PLAIN:
        return whole if whole.shape == shape else None
    if form.padded and shape and whole.shape[1:] == shape[1:] and whole.shape > shape:
        whole = views.narrow(whole, 0, 0, shape[0])
    if whole.elements != sum(map(math.prod, shapes)) or not whole.elements:
        return None
    found = slot(whole, [math.prod(each) for each in shapes], at, form)
    if found is None or (form.axes and len(form.axes) != len(shape)):
        return None
    moved = tuple(shape[axis] for axis in form.axes) or shape
    if found.shape != moved:
        if not form.reshape:
            return None
        found = reshape(found, moved)
    if form.axes:
        found = views.permute(found, sorted(range(len(shape)), key=form.axes.__getitem__))
    if form.regroup and form.regroup[at]:
        found = _ungrouped(found, *form.regroup[at])
    if found and (heads := int(form.rope[at] if isinstance(form.rope, tuple) else form.rope)):
        if not shape:
            return None
        axis = len(shape) - 1 if form.axis < 0 else 0
        half = shape[axis] // heads // 2
        found = _ungrouped(found, axis, heads, *((2, half) if form.rope_in_parts else (half, 2)))
    return found


def slot(whole: StoredTensor, sizes: Sequence[int], at: int, form: Form) -> StoredTensor | None:
    """The stretches of `whole` that hold a part. `sizes` counts the elements of each."""
    if len(sizes) == 1 and not form.order:
        return whole
    if not -len(whole.shape) <= form.axis < len(whole.shape):
        return None
    axis, groups = form.axis % len(whole.shape), int(form.groups)
    length = whole.shape[axis]
    if form.order:
        starts, lengths = zip(*sorted(form.order), strict=True)
        if (*starts, length) != tuple(accumulate(lengths, initial=0)):
            return None  # every row must be used once
        whole = views.concatenate([views.narrow(whole, axis, *run) for run in form.order], axis)
    unit = whole.elements // length * groups
    if any(size % unit for size in sizes):
        return None
    start, share = sum(sizes[:at]) // unit, sizes[at] // unit
    if groups == 1:
        return views.narrow(whole, axis, start, share)
    grouped = reshape(
        whole, (math.prod(whole.shape[:axis]), groups, length // groups, _after(whole, axis))
    )
    taken = views.narrow(grouped, 2, start, share)
    return reshape(taken, views.with_axis(whole.shape, axis, groups * share))


def _after(tensor: StoredTensor, axis: int) -> int:
    return math.prod(tensor.shape[axis + 1 :])


def _ungrouped(
    tensor: StoredTensor, axis: int, outer: int, first: int, second: int
) -> StoredTensor | None:
    """Along `axis` the tensor is outer × first × second × any. This exchanges the middle two."""
    size = outer * first * second
    if axis >= len(tensor.shape) or not size or tensor.shape[axis] % size:
        return None
    lead = math.prod(tensor.shape[:axis]) * outer
    grouped = reshape(tensor, (lead, first, second, tensor.elements // (lead * first * second)))
    return reshape(views.permute(grouped, (0, 2, 1, 3)), tensor.shape)
