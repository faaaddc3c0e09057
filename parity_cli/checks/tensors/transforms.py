"""Applying a policy's transforms to one side, as views that read nothing."""

import math
import re
from itertools import accumulate

from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.model.tensors import StoredTensor
from parity_cli.numerics import views
from parity_cli.numerics.loading import reshape
from parity_cli.terms.names import Transform
from parity_cli.terms.rules import matches

Leaves = dict[str, object]  # tensors, plain values, and an EvidenceError for what is unreadable


def apply_transform(transform: Transform, leaves: Leaves) -> tuple[Leaves, int]:
    """The new leaves, and how many tensors were changed."""
    if transform.concatenate:
        return _concatenate(transform, leaves)
    changed: Leaves = {}
    applied = 0
    for name, leaf in leaves.items():
        results = {name: leaf}
        if transform.split and (wild := _wildcards(transform.match, name)) is not None:
            names = [_filled(part, wild) for part in transform.split]
            if isinstance(leaf, StoredTensor):
                results = dict(zip(names, _split(transform, name, leaf), strict=True))
            elif isinstance(leaf, EvidenceError):
                results = dict.fromkeys(names, leaf)
        elif isinstance(leaf, StoredTensor) and matches(name, transform.match):
            results = {name: _rearranged(transform, name, leaf)}
        applied += results.get(name) is not leaf
        for new_name, result in results.items():
            _add(changed, new_name, result, transform)
    return changed, applied


def _wildcards(glob: str, name: str) -> tuple[str, ...] | None:
    found = re.fullmatch("(.*)".join(map(re.escape, glob.split("*"))), name, re.DOTALL)
    return found.groups() if found else None


def _filled(glob: str, wildcards: tuple[str, ...]) -> str:
    parts = zip(glob.split("*"), (*wildcards, ""), strict=True)
    return "".join(literal + wild for literal, wild in parts)


def _add(leaves: Leaves, name: str, leaf: object, transform: Transform) -> None:
    if name in leaves:
        raise UsageError(f"The transform {transform.match!r} makes a second tensor named {name!r}.")
    leaves[name] = leaf


def _unfit(transform: Transform, name: str, tensor: StoredTensor, why: str) -> UsageError:
    return UsageError(
        f"The transform {transform.match!r} does not fit the {transform.side}'s {name!r} of shape "
        f"{list(tensor.shape)}: {why}. Mend it, or make its match narrower."
    )


def _axis(transform: Transform, name: str, tensor: StoredTensor) -> int:
    if not -len(tensor.shape) <= transform.axis < len(tensor.shape):
        raise _unfit(transform, name, tensor, f"it has no axis {transform.axis}")
    return transform.axis % len(tensor.shape)


def _rearranged(transform: Transform, name: str, tensor: StoredTensor) -> StoredTensor:
    axes = list(range(len(tensor.shape)))
    if transform.split:
        return tensor
    if transform.transpose:
        if len(axes) < 2:
            raise _unfit(transform, name, tensor, "it has fewer than two axes")
        return views.permute(tensor, [*axes[:-2], axes[-1], axes[-2]])
    if transform.permute:
        if sorted(transform.permute) != axes:
            raise _unfit(transform, name, tensor, f"permute must list each of {axes} once")
        return views.permute(tensor, transform.permute)
    if transform.trim:
        axis = _axis(transform, name, tensor)
        return views.narrow(tensor, axis, 0, min(transform.trim, tensor.shape[axis]))
    wanted = transform.reshape or ()
    rest = tensor.elements // max(1, math.prod(size for size in wanted if size >= 0))
    shape = tuple(rest if size < 0 else size for size in wanted)
    if math.prod(shape) != tensor.elements or wanted.count(-1) > 1:
        raise _unfit(transform, name, tensor, f"its elements do not fill {list(wanted)}")
    return reshape(tensor, shape)


def _split(transform: Transform, name: str, tensor: StoredTensor) -> list[StoredTensor]:
    axis, parts = _axis(transform, name, tensor), len(transform.split)
    sizes = transform.sizes or (tensor.shape[axis] // parts,) * parts
    if sum(sizes) != tensor.shape[axis]:
        raise _unfit(transform, name, tensor, f"the sizes {list(sizes)} do not add up to its own")
    starts = accumulate(sizes, initial=0)
    return [views.narrow(tensor, axis, at, size) for at, size in zip(starts, sizes, strict=False)]


def _concatenate(transform: Transform, leaves: Leaves) -> tuple[Leaves, int]:
    """A group that lacks a part stays as it is, and so is reported as unpaired."""
    joined: dict[str, tuple[str, object]] = {}  # the first part's name -> the whole
    consumed: set[str] = set()
    for name in leaves:
        wild = _wildcards(transform.concatenate[0], name)
        names = [] if wild is None else [_filled(part, wild) for part in transform.concatenate]
        parts = [leaves.get(part) for part in names]
        if wild is None or not all(isinstance(p, StoredTensor | EvidenceError) for p in parts):
            continue
        errors = [part for part in parts if isinstance(part, EvidenceError)]
        tensors = [part for part in parts if isinstance(part, StoredTensor)]
        whole = errors[0] if errors else _joined(transform, name, tensors)
        joined[name] = _filled(transform.match, wild), whole
        consumed.update(names)
    changed: Leaves = {}
    for name, leaf in leaves.items():
        if name in joined or name not in consumed:
            _add(changed, *joined.get(name, (name, leaf)), transform)
    return changed, len(consumed)


def _joined(transform: Transform, name: str, parts: list[StoredTensor]) -> StoredTensor:
    axis = _axis(transform, name, parts[0])
    forms = {(p.dtype, len(p.shape), views.with_axis(p.shape, axis, 0)) for p in parts}
    if len(forms) > 1:
        raise _unfit(transform, name, parts[0], "the other parts differ in dtype or shape")
    return views.concatenate(parts, axis)
