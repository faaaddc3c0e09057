"""Describing stored tensors, with every shape, stride and offset checked against the file."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import ByteSource
from parity_cli.model.tensors import DTYPE_BITS, Piece, StoredTensor, row_major, span
from parity_cli.readers import limits
from parity_cli.readers.damage import empty_file

Shape = tuple[int, ...]
LFS_POINTER = b"version https://git-lfs"
_SEQUENCES = (tuple, list)
_MOST_ELEMENTS = 1 << 58  # so that any count of bytes fits in 63 bits


def damaged(file: object, problem: str) -> EvidenceError:
    return EvidenceError(file, problem, "copy the file again, or save it again")


def unsupported(file: object, problem: str) -> EvidenceError:
    return EvidenceError(
        file,
        problem,
        "save it as a plain tensor, or leave it out with --ignore",
        code="unsupported",
    )


@contextmanager
def needs_extra(file: object, kind: str, extra: str) -> Iterator[None]:
    """Around the import of a format's own package."""
    try:
        yield
    except ImportError as error:
        problem = f"is {kind}, which needs a package that is not installed ({error.name})"
        advice = f"pip install 'parity-cli[{extra}]'"
        raise EvidenceError(file, problem, advice, code="unsupported") from error


def unknown_format(file: object, head: bytes) -> EvidenceError:
    if head.startswith(LFS_POINTER):
        problem = "is a Git LFS pointer, not the file that it stands for"
        return EvidenceError(file, problem, "run `git lfs pull`", code="lfs_pointer")
    if not head:
        return empty_file(file)
    return EvidenceError(
        file,
        "is not a tensor file, or its first bytes are damaged",
        "give safetensors, torch.save, a distributed checkpoint, GGUF, ONNX, .npy or .npz",
        code="unknown_format",
    )


def as_shape(sizes: object, file: object) -> Shape:
    """Sizes, strides or a corner: whole numbers, none negative."""
    if not isinstance(sizes, _SEQUENCES):
        raise damaged(file, "a tensor's shape is not a list of sizes")
    limits.TENSOR_DIMENSIONS.enforce(len(sizes), file)
    for size in sizes:
        if type(size) is not int or not 0 <= size <= _MOST_ELEMENTS:
            raise damaged(file, "a tensor has an impossible size, stride or offset")
    return tuple(sizes)


def element_count(shape: Shape, file: object) -> int:
    if math.prod(filter(None, shape)) > _MOST_ELEMENTS:
        raise damaged(file, f"a tensor has the impossible shape {list(shape)}")
    return math.prod(shape)


def one_piece(
    source: ByteSource,
    offset: int,
    dtype: str,
    shape: Shape,
    strides: Shape | None = None,
    **flags: bool,
) -> StoredTensor:
    """A tensor that lies in one place. The caller checks that it ends inside its bounds."""
    reach = elements = element_count(shape, source)
    if strides is None or not elements:
        strides = row_major(shape)
    else:
        reach = span(shape, strides)
        if reach < elements:
            limits.EXPANDED_ELEMENTS.enforce(elements, source)
    piece = Piece(
        source=source,
        offset=offset,
        length=-(-reach * DTYPE_BITS[dtype] // 8),
        corner=(0,) * len(shape),
        shape=shape,
        strides=strides,
        **flags,
    )
    return StoredTensor(dtype=dtype, shape=shape, pieces=(piece,))
