"""Small tensors in local files, which the kernel reads and measures many at a time.

One at a time, Python's work for each would take ten times as long as measuring it.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from parity_cli.model.tensors import DTYPE_BITS, StoredTensor
from parity_cli.numerics import kernel, tiling
from parity_cli.numerics.dtypes import Array
from parity_cli.numerics.request import Request
from parity_cli.numerics.views import is_plain

Run = list[int]  # the numbers of requests that differ only in their offsets

_SMALL_BYTES = 256 << 10  # of a pair
_FEWEST, _MOST = 8, 2048  # pairs in a run


def runs_among(requests: Sequence[Request]) -> Iterator[Run]:
    alike: dict[object, Run] = defaultdict(list)
    last: object = None
    for number, request in enumerate(requests if len(requests) >= _FEWEST else ()):
        ours, theirs = request.baseline, request.candidate
        if request.ratios or request.mask or request.rounding or request.base:
            continue
        if len(ours.pieces) != 1 or len(theirs.pieces) != 1:
            continue
        b, c = ours.pieces[0], theirs.pieces[0]
        if b.big_endian or b.conjugate or b.negate or c.big_endian or c.conjugate or c.negate:
            continue
        kind = (
            id(b.source),  # since hashing a path is slow
            id(c.source),
            b.strides,
            c.strides,
            ours.shape,
            ours.dtype,
            theirs.dtype,
            request.closeness,
        )
        if kind != last:  # neighbours are mostly alike, and comparing is quicker than hashing
            run, last = alike[kind], kind
        run.append(number)
    for numbers in alike.values():
        if len(numbers) >= _FEWEST and _suits(requests[numbers[0]]):
            yield from (numbers[at : at + _MOST] for at in range(0, len(numbers), _MOST))


def _suits(request: Request) -> bool:
    return (
        0 < tiling.request_bytes(request) <= min(_SMALL_BYTES, tiling.TILE_BYTES)
        and kernel.reads_in_place((request.baseline.dtype, request.candidate.dtype))
        and all(map(_lies_plainly, (request.baseline, request.candidate)))
    )


def _lies_plainly(tensor: StoredTensor) -> bool:
    [piece] = tensor.pieces
    return DTYPE_BITS[tensor.dtype] >= 8 and is_plain(piece) and piece.source.local_path is not None


def measure_run(run: Sequence[Request]) -> Array | None:
    """Rows for `Scans`. None if a file cannot be read: each tensor alone then tells the loss."""
    ours, theirs = run[0].baseline, run[0].candidate
    dtypes = ours.dtype, theirs.dtype
    offsets = np.empty((len(run), 2), np.int64)
    offsets[:, 0] = [request.baseline.pieces[0].offset for request in run]
    offsets[:, 1] = [request.candidate.pieces[0].offset for request in run]
    files = []
    try:
        for side in (ours, theirs):
            files.append(os.open(side.pieces[0].source.local_path or "", os.O_RDONLY))
        return kernel.measure_in_files(
            (files[0], files[1]), offsets, ours.elements, dtypes, run[0].closeness
        )
    except OSError:
        return None
    finally:
        for file in files:
            os.close(file)
