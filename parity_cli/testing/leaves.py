"""Nested values as flat names, and tensors of any library as NumPy arrays on the host."""

import os
import sys
from collections.abc import Iterator
from enum import Enum
from typing import Any

import numpy as np

from parity_cli.model.errors import UsageError
from parity_cli.model.tensors import StoredTensor
from parity_cli.model.trees import branches
from parity_cli.numerics.dtypes import Array
from parity_cli.numerics.loading import load
from parity_cli.readers import limits
from parity_cli.readers.tensors import from_array
from parity_cli.readers.tensors.contents import LONE_NAME

_NUMBER_KINDS = {bool: "b", int: "i", float: "f"}


def is_plain(leaf: object) -> bool:
    return isinstance(leaf, str | int | float) and not isinstance(leaf, np.generic)


def flatten(value: object, name: str = "", *, keep_types: bool = False) -> dict[str, Any]:
    """Each array, number and text under its dotted path. A lone one is named "tensor".

    A rectangular list of numbers is one array; with `keep_types`, only if all are of one type.
    """
    leaves: dict[str, Any] = {}
    for path, leaf in _walk(value, name, 0, keep_types):
        if path in leaves:
            raise UsageError(f"Two values are named {path!r}. Give each a name of its own.")
        leaves[path] = leaf
    return leaves


def _walk(value: Any, path: str, depth: int, keep_types: bool) -> Iterator[tuple[str, Any]]:
    if depth > limits.NESTING.most:
        raise UsageError(f"{path[:80]!r} is nested too deeply. Does it contain itself?")
    value = _simplified(value)
    if isinstance(value, list):
        value = _as_numbers(value, keep_types)
    items = branches(value)
    for key, item in items or ():
        yield from _walk(item, f"{path}.{key}" if depth or path else key, depth + 1, keep_types)
    if items is None and value is not None:
        yield path if depth else path or LONE_NAME, value
    elif not items and (depth or path):  # its presence can differ, though it holds nothing
        empty = "[]" if isinstance(value, list | tuple) else "{}"
        yield path, "<None>" if value is None else empty


def _simplified(value: Any) -> Any:
    torch = sys.modules.get("torch")
    if isinstance(value, Enum | os.PathLike) or (
        torch and isinstance(value, torch.dtype | torch.device)
    ):
        return str(value)
    if isinstance(value, bytes):
        return np.frombuffer(value, np.uint8)
    if (masked := sys.modules.get("numpy.ma")) and isinstance(value, masked.MaskedArray):
        return {"data": value.filled(0), "mask": masked.getmaskarray(value)}
    if isinstance(value, np.ndarray | np.str_) and value.dtype.kind in "US":
        return value.tolist()
    if torch and isinstance(value, torch.Tensor) and value.is_nested:
        return value.unbind()
    if callable(getattr(value, "state_dict", None)):  # a module, an optimizer or a scheduler
        return value.state_dict()
    return value


def _as_numbers(items: list[Any], keep_types: bool) -> list[Any] | Array:
    level = items
    for _ in range(limits.TENSOR_DIMENSIONS.most):
        if not all(type(row) is list and len(row) == len(level[0]) for row in level):
            break
        level = [item for row in level for item in row]
    kinds = {_NUMBER_KINDS.get(type(item)) for item in level}
    if not kinds or None in kinds or (keep_types and len(kinds) > 1):
        return items
    array = np.asarray(items)
    rounded = len(kinds) > 1 and any(type(n) is int and abs(n) > 2**53 for n in level)
    return array if array.dtype.kind in kinds and not rounded else items


def as_array(tensor: StoredTensor) -> Array:
    """A read-only array of the tensor's own dtype, which ml_dtypes supplies where NumPy cannot."""
    array = load(tensor)
    if array.dtype.name != tensor.dtype:
        import ml_dtypes

        array = array.view(getattr(ml_dtypes, tensor.dtype, tensor.dtype))
    array.flags.writeable = False
    return array


def host_copy(leaf: object, name: str) -> Array | str:
    """What a leaf holds now, safe from later changes in place."""
    return leaf if isinstance(leaf, str) else as_array(from_array(leaf, repr(name), copy=True))
