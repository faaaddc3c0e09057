"""Finding, replacing and copying the tensors in what modules take, return and hold."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from parity_cli.capture.modules import joined
from parity_cli.model.trees import branches

NARROW = (torch.bfloat16, torch.float16)
_MOST_NESTING = 8


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and tensor.numel() > 0


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def leaves(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Looks into any object but a module or a function, so it finds the tensors of a cache."""
    items = None if isinstance(value, Tensor) or callable(value) else branches(value)
    if items is None and not isinstance(value, Tensor) and not callable(value):
        items = list(getattr(value, "__dict__", {}).items()) or None
    if items is None:
        yield path, value
    elif depth < _MOST_NESTING:
        for name, item in items:
            yield from leaves(item, joined(path, name), depth + 1)


def swapped(value: Any, new: Mapping[int, Tensor]) -> Any:
    """`value` with tensors replaced by their id. A container that can change is changed itself."""
    if isinstance(value, Tensor):
        return new.get(id(value), value)
    if isinstance(value, tuple):
        items = [swapped(item, new) for item in value]
        if all(item is old for item, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, list | MutableMapping):
        for key, old in list(enumerate(value) if isinstance(value, list) else value.items()):
            if (item := swapped(old, new)) is not old:
                value[key] = item
    elif not isinstance(value, Mapping):
        for name, old in branches(value) or ():
            if (item := swapped(old, new)) is not old:
                object.__setattr__(value, name, item)
    return value


def copied(value: Any, convert: Callable[[str, Tensor], Tensor], memo: dict[int, Any]) -> Any:
    """A deep copy with each tensor converted. Modules, parameters and functions are shared."""
    found = dict(leaves(value))
    for path, leaf in found.items():
        if id(leaf) not in memo:
            plain = isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter)
            memo[id(leaf)] = convert(path, leaf) if plain else leaf
    try:
        return copy.deepcopy(value, memo)
    except (TypeError, RuntimeError, copy.Error):  # it holds a lock, a process group or the like
        return value
