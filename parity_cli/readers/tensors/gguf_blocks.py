"""The quantised types of GGUF, decoded by the `gguf` package."""

from collections.abc import Sequence
from dataclasses import dataclass

import gguf
import numpy as np

from parity_cli.model.source import ByteSource
from parity_cli.numerics.dtypes import Array
from parity_cli.numerics.grids import Grid, gguf_grid
from parity_cli.numerics.storage import Quantised


def block_sizes(kind: str) -> tuple[int, int]:
    """The elements in a block, and its bytes."""
    elements, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    return elements, size


def dequantise(blocks: bytes | memoryview, kind: str) -> Array:
    """Raises NotImplementedError for a type that the package knows only by name."""
    stored = np.frombuffer(blocks, np.uint8).reshape(1, -1)
    return np.asarray(gguf.dequantize(stored, gguf.GGMLQuantizationType[kind]))


@dataclass(frozen=True)
class GgufBlocks(Quantised):
    file: ByteSource
    start: int
    type_name: str
    blocks: int
    weighted: bool  # by an importance matrix

    @property
    def kind(self) -> str:
        return self.type_name

    @property
    def grid(self) -> Grid | None:
        return gguf_grid(self.kind, self.extent[1], self.weighted)

    @property
    def inputs(self) -> Sequence[ByteSource]:
        return (self.file,)

    @property
    def extent(self) -> tuple[int, int]:
        return self.blocks, block_sizes(self.kind)[0]

    def rows(self, start: int, stop: int) -> Array:
        elements, size = block_sizes(self.kind)
        stored = self.file.read(self.start + start * size, (stop - start) * size)
        return dequantise(stored, self.kind).reshape(-1, elements)

    def magnitudes(self, start: int, stop: int) -> Array:
        values = self.rows(start, stop)
        return np.broadcast_to(abs(values).max(axis=1, keepdims=True), values.shape)
