"""NumPy's .npy format: one file, a folder of them, or a member of an archive."""

import ast
import re
import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import ByteSource, Location
from parity_cli.model.tensors import DTYPE_BITS, StoredTensor, TensorSet, row_major
from parity_cli.readers import limits
from parity_cli.readers.damage import ended_early
from parity_cli.readers.tensors.archive import Extent
from parity_cli.readers.tensors.contents import LONE_NAME, Contents
from parity_cli.readers.tensors.pieces import (
    Shape,
    as_shape,
    damaged,
    element_count,
    one_piece,
    unknown_format,
    unsupported,
)
from parity_cli.readers.tensors.ranges import attempt_each

_USUAL_HEADER_BYTES = 128
_MOST_HEADER_BYTES = 1 << 16
_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}
# What ml_dtypes' types become in a header. V1 could be any of several.
_ALTERED = {"b1": "bool", "V2": "bfloat16", "f1": "float8_e5m2"}


class Array(NamedTuple):
    """An array as NumPy describes it, and where its elements are."""

    descr: str
    fortran_order: bool
    shape: Shape
    data: Extent

    @property
    def is_text(self) -> bool:
        return re.fullmatch(r"[<>|=]?[US][0-9]{1,9}", self.descr) is not None

    def tensor(self, declared: str | None = None) -> StoredTensor:
        """`declared` is the true dtype, where the writer recorded one that NumPy would lose."""
        source, offset, length = self.data
        strides = row_major(self.shape[::-1])[::-1] if self.fortran_order else None
        dtype = self._dtype(declared)
        big_endian = self.descr.startswith(">")
        tensor = one_piece(source, offset, dtype, self.shape, strides, big_endian=big_endian)
        needed = tensor.pieces[0].length
        if needed > length:
            raise ended_early(source, offset + needed)
        if needed < length:
            raise damaged(source, f"{length - needed:,} bytes follow the last element of an array")
        return tensor

    def text(self) -> str | bytes:
        """An array of strings as one value: the string itself, or a list in writing."""
        import numpy

        limits.HEADER_BYTES.enforce(self.data.length, self.data.source)
        limits.TENSOR_COUNT.enforce(element_count(self.shape, self.data.source), self.data.source)
        content = self.data.read(0, self.data.length)
        try:
            if "U" in self.descr:  # NumPy does not check code points
                content.decode("utf-32-be" if self.descr.startswith(">") else "utf-32-le")
            order: Any = "F" if self.fortran_order else "C"
            value = numpy.ndarray(self.shape, self.descr, content, order=order).tolist()
        except (TypeError, ValueError) as error:
            raise damaged(self.data.source, f"an array of text is damaged: {error}") from error
        return value if isinstance(value, str | bytes) else repr(value)

    def _dtype(self, declared: str | None) -> str:
        code = self.descr.lstrip("<>|=")
        sized = re.fullmatch(r"([A-Za-z])([0-9]{1,2})", code)
        bits = 8 * int(sized[2]) if sized else 0
        dtype = declared or _ALTERED.get(code) or f"{_KINDS.get(code[:1])}{bits}"
        if DTYPE_BITS.get(dtype) == bits:
            return dtype
        if code == "V1" and not declared:
            raise EvidenceError(
                self.data.source,
                "an array has the dtype V1, which could be any float8 or float4 type",
                "save it as safetensors, or with parity_cli.testing.save_goldens",
                code="ambiguous",
            )
        kind = "Python objects" if code.startswith("O") else f"the dtype {declared or code!r}"
        raise unsupported(self.data.source, f"an array holds {kind}, which parity does not read")


def read_array(extent: Extent) -> Array:
    source = extent.source
    start = extent.read(0, _USUAL_HEADER_BYTES)
    if not start.startswith(b"\x93NUMPY") or len(start) < 12:
        raise unknown_format(source, start)
    if start[6] not in (1, 2, 3):
        raise unsupported(source, f"version {start[6]} of the .npy format is unknown")
    text_start = 10 if start[6] == 1 else 12
    end = text_start + int.from_bytes(start[8:text_start], "little")
    limits.HEADER_BYTES.enforce(end, source)
    if end > extent.length:
        raise ended_early(source, extent.offset + end)
    start += extent.read(len(start), min(end, _MOST_HEADER_BYTES) - len(start))
    header = _parse_header(start[text_start:end])
    if header is None:
        raise damaged(source, "the header of an array is damaged")
    descr, fortran_order, shape = header
    data = Extent(source, extent.offset + end, extent.length - end)
    return Array(descr, fortran_order, as_shape(shape, source), data)


@lru_cache(maxsize=256)
def _parse_header(text: bytes) -> tuple[str, bool, object] | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            header = ast.literal_eval(text.decode(errors="replace"))
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError, OverflowError):
        return None
    match header:
        case {"descr": str() | list() as descr, "fortran_order": bool(fortran), "shape": shape}:
            return descr if isinstance(descr, str) else "structured", fortran, shape
    return None


def add_array(
    contents: Contents, name: str, array: Array | EvidenceError, declared: str | None = None
) -> None:
    if isinstance(array, EvidenceError):
        contents.add(name, array)
        return
    with contents.guarding(name):
        contents.add(name, array.text() if array.is_text else array.tensor(declared))
    if array.descr.endswith("V2") and not declared:
        contents.notes.append(f"{contents.location}: arrays of dtype V2 were read as bfloat16")


def _whole(file: ByteSource) -> Array:
    return read_array(Extent(file, 0, file.size()))


def read(file: Location) -> TensorSet:
    contents = Contents(file)
    add_array(contents, LONE_NAME, _whole(file))
    return contents.finish("npy")


def read_group(folder: Location, paths: Sequence[str], _: object) -> TensorSet:
    """Each file is a tensor, named by its path in the folder."""
    contents = Contents(folder)
    arrays = attempt_each(_whole, [folder / path for path in paths], folder)
    for path, array in zip(paths, arrays, strict=True):
        add_array(contents, path.removesuffix(".npy"), array)
    return contents.finish("npy folder")
