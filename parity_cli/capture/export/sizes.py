"""The dynamic dimensions of the inputs, and inputs of other sizes along each."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from parity_cli.capture.export import private
from parity_cli.capture.export.subject import Case
from parity_cli.model.errors import UsageError

_LARGEST_GROWTH = 8  # a declared maximum is tried unless it is more times the example than this
_FAR_SIZE = 1024
_FAR_BUDGET = 1 << 24  # the elements of the weights and inputs, times the growth


@dataclass
class Dimension:
    name: str
    size: int  # in the example
    least: int
    most: int | None
    # Dim.AUTO and Dim.DYNAMIC leave the range to torch, so a size may rightly be refused.
    declared: bool
    # By the leaf's position and the axis: that axis's size for a size of this dimension.
    axes: dict[tuple[int, int], Callable[[int], int]] = field(default_factory=dict)

    def other_sizes(self) -> list[int]:
        """Neighbours, an odd size well above, and the ends of the range."""
        sizes = [self.size + 1, self.size - 1, 2 * self.size + 1, max(self.least, 1)]
        if self.most is not None and self.most <= _LARGEST_GROWTH * max(self.size, 8):
            sizes.append(self.most)
        most = max(sizes) if self.most is None else self.most
        allowed = (n for n in sizes if max(self.least, 1) <= n <= most and n != self.size)
        return list(dict.fromkeys(allowed))

    def far_size(self, elements: int) -> int | None:
        """A size far above the others, where a model of so many elements can afford one."""
        affordable = self.size * (_FAR_BUDGET // max(elements, 1))
        size = min(self.most or _FAR_SIZE, _FAR_SIZE, affordable)
        return size if size > max(self.size, *self.other_sizes(), 0) else None

    def resized(self, example: Case, size: int) -> Case:
        """Repeats or drops the example's values, so that indices and masks stay valid."""

        def resize(position: int, tensor: torch.Tensor) -> torch.Tensor:
            for (leaf, axis), length in self.axes.items():
                if leaf == position:
                    index = torch.arange(length(size), device=tensor.device) % tensor.shape[axis]
                    tensor = tensor.index_select(axis, index)
            return tensor

        return replace(example.with_leaves(resize), label=f"{self.name}={size}")


def plain_shapes(model: torch.nn.Module, example: Case, shapes: Any) -> Any:
    """The dicts and tuples for a ShapesCollection, AdditionalInputs, or a lone input's axes."""
    if isinstance(shapes, Mapping) and shapes and all(isinstance(axis, int) for axis in shapes):
        return (shapes,) if len(example.args) == 1 and not example.kwargs else shapes
    if hasattr(shapes, "dynamic_shapes"):
        return shapes.dynamic_shapes(model, example.args, example.kwargs)
    return shapes


def dimensions(model: torch.nn.Module, example: Case, shapes: Any) -> list[Dimension]:
    if not shapes:
        return []
    leaves, _ = private.flatten((example.args, example.kwargs))
    given = dict(inspect.signature(model.forward).bind(*example.args, **example.kwargs).arguments)
    found: dict[str, Dimension] = {}
    for tensor, axis, dim in _marked_axes(given, shapes, "dynamic_shapes"):
        dimension, length = _dimension(dim, tensor.shape[axis])
        dimension = found.setdefault(dimension.name, dimension)
        for position, leaf in enumerate(leaves):
            if leaf is tensor:
                dimension.axes[position, axis % tensor.dim()] = length
    return list(found.values())


def _marked_axes(value: Any, spec: Any, path: str) -> Iterator[tuple[torch.Tensor, int, Any]]:
    if spec is None:
        return
    if isinstance(value, torch.Tensor) and isinstance(spec, Mapping | tuple | list):
        for axis, dim in spec.items() if isinstance(spec, Mapping) else enumerate(spec):
            if not isinstance(axis, int) or not -value.dim() <= axis < value.dim():
                raise UsageError(f"{path} names axis {axis!r} of a {value.dim()}-d tensor.")
            if _is_dynamic(dim) and value.shape[axis]:
                yield value, axis, dim
    elif isinstance(value, Mapping) and isinstance(spec, Mapping):
        for key, item in spec.items():
            if key not in value:
                raise UsageError(f"{path} names {key!r}, but the inputs are {list(value)}.")
            yield from _marked_axes(value[key], item, f"{path}[{key!r}]")
    elif isinstance(spec, tuple | list) and not isinstance(value, str):
        # torch also takes a list for named arguments, and for the fields of a dataclass.
        items = value if isinstance(value, tuple | list) else _members(value)
        if len(items) != len(spec):
            raise UsageError(f"{path} has {len(spec)} entries for {len(items)} inputs.")
        for index, (item, part) in enumerate(zip(items, spec, strict=True)):
            yield from _marked_axes(item, part, f"{path}[{index}]")
    elif not isinstance(value, int):  # torch also lets an integer input be dynamic
        raise UsageError(f"{path} does not have the structure of the inputs.")


def _members(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    return [member for member in getattr(value, "__dict__", {}).values() if member is not None]


def _is_dynamic(dim: Any) -> bool:
    return not (dim is None or isinstance(dim, int) or "STATIC" in str(getattr(dim, "type", "")))


def _dimension(dim: Any, size: int) -> tuple[Dimension, Callable[[int], int]]:
    root = getattr(dim, "root", dim)
    length: Callable[[int], int] = (lambda n: int(dim.fn(n))) if root is not dim else int
    size = (size - length(0)) // (length(1) - length(0))  # derived dimensions are linear
    name = getattr(root, "__name__", None)
    least, most = getattr(root, "min", None), getattr(root, "max", None)
    bounded = most is not None and most < 2**62
    dimension = Dimension(
        # Unnamed axes of one size are taken to be one dimension.
        name=name or f"dim{size}",
        size=size,
        least=int(least or 0),
        most=int(most) if most is not None and bounded else None,
        declared=name is not None,
    )
    return dimension, length
