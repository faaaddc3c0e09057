"""Arrays in memory as stored tensors, so that they take the same path as files."""

from typing import Any

from parity_cli.model.errors import UsageError
from parity_cli.model.source import ByteSource
from parity_cli.model.tensors import DTYPE_BITS, StoredTensor, dtype_name
from parity_cli.readers.damage import ended_early
from parity_cli.readers.tensors.pieces import one_piece

_FLOAT4 = "float4_e2m1fn"


class ArrayBytes(ByteSource):
    """The bytes of a flat uint8 array, which is shared and not copied."""

    def __init__(self, content: Any, label: str) -> None:
        self._content = content
        self._label = label

    def __str__(self) -> str:
        return self._label

    def size(self) -> int:
        return len(self._content)

    def read(self, offset: int, length: int) -> memoryview:
        if offset < 0 or length < 0 or offset + length > len(self._content):
            raise ended_early(self, offset + length)
        return memoryview(self._content[offset : offset + length]).toreadonly()


def from_array(
    value: Any, label: str = "an array in memory", *, copy: bool = False
) -> StoredTensor:
    """Describe a NumPy array, a torch tensor, or anything that NumPy reads as numbers.

    Without `copy` the result may share the value's memory, and change when it does.
    A DTensor is gathered, so every rank must make the call.
    """
    is_torch = hasattr(value, "detach") and hasattr(value, "resolve_conj")
    dtype, shape, content = _torch_bytes(value, label) if is_torch else _numpy_bytes(value, label)
    return one_piece(ArrayBytes(content.copy() if copy else content, label), 0, dtype, shape)


def _not_numbers(label: str, dtype: object) -> UsageError:
    return UsageError(f"Cannot compare {label}: it holds {dtype}, not numbers that parity reads.")


def _numpy_bytes(value: Any, label: str) -> tuple[str, tuple[int, ...], Any]:
    import numpy

    try:
        array = numpy.asarray(value)
    except (ValueError, TypeError) as error:
        raise _not_numbers(label, type(value).__name__) from error
    dtype = array.dtype.name
    if dtype not in DTYPE_BITS:
        raise _not_numbers(label, dtype)
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("<"))
    content = numpy.ascontiguousarray(array).reshape(-1).view(numpy.uint8)
    if dtype == _FLOAT4:  # ml_dtypes spends a byte on each value
        nibbles = numpy.pad(content & 0xF, (0, len(content) % 2))
        content = nibbles[0::2] | nibbles[1::2] << 4
    return dtype, array.shape, content


def _torch_bytes(tensor: Any, label: str) -> tuple[str, tuple[int, ...], Any]:
    import sys

    torch = sys.modules["torch"]  # the caller imported it, or it would have no tensor
    tensor = tensor.detach()
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    if tensor.is_meta:
        raise _not_numbers(label, "no data")
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    dtype, shape = dtype_name(tensor.dtype), tuple(tensor.shape)
    if dtype == f"{_FLOAT4}_x2":
        dtype, shape = _FLOAT4, (*shape[:-1], 2 * (shape[-1] if shape else 1))
        tensor = tensor.view(torch.uint8)
    if dtype not in DTYPE_BITS:
        raise _not_numbers(label, dtype)
    flat = tensor.resolve_conj().resolve_neg().cpu().reshape(-1)
    if flat.stride() != (1,):  # even a single element can keep another stride
        flat = flat.clone(memory_format=torch.contiguous_format)
    return dtype, shape, flat.view(torch.uint8).numpy()
