"""What the harnesses of the tensor formats share."""

import io
import math
from contextlib import suppress

from parity_cli.model.errors import EvidenceError
from parity_cli.model.tensors import DTYPE_BITS
from parity_cli.readers.stores.local import MemoryLocation
from parity_cli.readers.tensors import read_tensors


def written(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def training_state():
    import argparse
    import collections

    import numpy as np
    import torch

    grid = torch.arange(6.0).reshape(2, 3)
    return {
        "model": collections.OrderedDict(w=torch.nn.Parameter(grid), t=grid.T[1:]),
        "narrow": grid.to(torch.float8_e5m2),
        "state": {0: [np.arange(3), np.float32(1), b"\xff", {1, 2}, -1 << 70, 0.5, None]},
        "args": argparse.Namespace(device=torch.device("cpu"), dtype=torch.half, text=np.str_("a")),
    }


def check(found):
    """What the engine relies on: pieces fill their tensor, and lie inside their sources."""
    for tensor in found.tensors.values():
        assert sum(math.prod(piece.shape) for piece in tensor.pieces) == tensor.elements
        for piece in tensor.pieces:
            assert len(piece.corner) == len(piece.shape) == len(piece.strides) == len(tensor.shape)
            assert 0 <= piece.offset <= piece.offset + piece.length <= piece.source.size()
            if math.prod(piece.shape):
                last = sum((n - 1) * s for n, s in zip(piece.shape, piece.strides, strict=True))
                assert (last + 1) * DTYPE_BITS[tensor.dtype] <= 8 * piece.length
            with suppress(EvidenceError):
                assert len(piece.source.read(piece.offset, piece.length)) == piece.length


def parse_file(data):
    check(read_tensors(MemoryLocation("input", data)))
