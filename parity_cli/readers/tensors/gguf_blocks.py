"""The quantised types of GGUF, decoded by the `gguf` package."""

from collections.abc import Sequence
from dataclasses import dataclass

import gguf
import numpy as np

from parity_cli.model.source import ByteSource
from parity_cli.numerics.decoding import DecodedSource
from parity_cli.numerics.dtypes import Array


def block_sizes(kind: str) -> tuple[int, int]:
    """The elements in a block, and its bytes."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]


def dequantise(blocks: bytes | memoryview, kind: str) -> Array:
    """Raises NotImplementedError for a type that the package knows only by name."""
    stored = np.frombuffer(blocks, np.uint8).reshape(1, -1)
    return gguf.dequantize(stored, gguf.GGMLQuantizationType[kind])


@dataclass(frozen=True)
class GgufBlocks(DecodedSource):
    file: ByteSource
    start: int
    kind: str
    blocks: int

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
