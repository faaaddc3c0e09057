"""Reading a bounded part of a tensor of any size, as float64."""

import itertools
import math

import numpy as np

from parity_cli.model.run_curves import Values
from parity_cli.model.tensors import StoredTensor
from parity_cli.numerics.dtypes import decode
from parity_cli.numerics.loading import load
from parity_cli.numerics.measurement import Index
from parity_cli.numerics.views import cut, with_axis

THOROUGH, QUICK = 1 << 17, 1 << 12  # elements in a sample
LONGEST_BAND = 1 << 20
_SPREAD_BOXES = 4


def _box_shape(shape: Index, most: int) -> Index:
    """Nearly a cube, which is as cheap to read from a transposed view as from a plain one."""
    while math.prod(shape) > most:
        axis = shape.index(max(shape))
        shape = with_axis(shape, axis, (shape[axis] + 1) // 2)
    return shape


def _corner(shape: Index, box: Index, centre: Index) -> Index:
    axes = zip(shape, box, centre, strict=True)
    return tuple(min(max(at - size // 2, 0), whole - size) for whole, size, at in axes)


def _read(tensor: StoredTensor, corner: Index, box: Index) -> Values:
    """What is not finite counts as zero, as in a mask that both sides hold."""
    values = decode(load(cut(tensor, corner, box)), tensor.dtype).real.astype(np.float64)
    return np.where(np.isfinite(values), values, 0.0)


def window(tensor: StoredTensor, centre: Index, most: int = THOROUGH) -> tuple[Index, Values]:
    """The box around `centre`, and its corner."""
    box = _box_shape(tensor.shape, most)
    corner = _corner(tensor.shape, box, centre)
    return corner, _read(tensor, corner, box)


def sample(tensor: StoredTensor, through: Index | None, most: int = THOROUGH) -> Values:
    """Boxes along the diagonal and around `through`, stacked. All of a tensor that is small."""
    shape = tensor.shape
    if tensor.elements <= most:
        return _read(tensor, (0,) * len(shape), shape)[None]
    shares = [index / (_SPREAD_BOXES - 1) for index in range(_SPREAD_BOXES)]
    centres = [tuple(int(share * size) for size in shape) for share in shares]
    centres += [through] if through else []
    return np.stack([window(tensor, centre, most // len(centres))[1] for centre in centres])


def inner_product(first: StoredTensor, second: StoredTensor) -> float:
    """Of all the elements of two tensors of one shape, a box at a time."""
    shape, total = first.shape, 0.0
    box = _box_shape(shape, THOROUGH)
    starts = (range(0, whole, size) for whole, size in zip(shape, box, strict=True))
    for corner in itertools.product(*starts):
        axes = zip(shape, box, corner, strict=True)
        part = tuple(min(size, whole - at) for whole, size, at in axes)
        total += float(np.vdot(_read(first, corner, part), _read(second, corner, part)))
    return total


def thinned(values: Values) -> Values:
    return values.ravel()[:: values.size // QUICK | 1]


def band(tensor: StoredTensor, axis: int, through: Index, most: int) -> Values:
    """One row for each slice along `axis`, with its elements that are nearest to `through`."""
    length = tensor.shape[axis]
    across = _box_shape(with_axis(tensor.shape, axis, 1), max(most // length, 1))
    box = with_axis(across, axis, length)
    values = _read(tensor, _corner(tensor.shape, box, through), box)
    return np.moveaxis(values, axis, 0).reshape(length, -1)


def band_axes(tensor: StoredTensor) -> list[int]:
    return [axis for axis, size in enumerate(tensor.shape) if 1 < size <= LONGEST_BAND]
