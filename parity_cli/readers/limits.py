"""Limits on evidence. Each is far above real use, and stops a damaged file quickly."""

from msgspec import Struct

from parity_cli.model.errors import EvidenceError

MIB = 1 << 20


class Limit(Struct, frozen=True):
    name: str
    most: int

    def exceeded(self, file: object, line: int | None = None) -> EvidenceError:
        return EvidenceError(
            file,
            f"over the limit on {self.name} ({self.most:,})",
            "check that the file is what its name says, or write it in smaller parts",
            code="over_limit",
            line=line,
        )

    def enforce(self, amount: int, file: object, line: int | None = None) -> None:
        if amount > self.most:
            raise self.exceeded(file, line)


HEADER_BYTES = Limit("header size in bytes", 100_000_000)
NESTING = Limit("nesting depth", 100)
LINE_BYTES = Limit("line length in bytes", 64 * MIB)
DOCUMENT_BYTES = Limit("document size in bytes", 1024 * MIB)
CONFIG_BYTES = Limit("config size in bytes", 16 * MIB)
DECOMPRESSED_TEXT_BYTES = Limit("decompressed size in bytes", 2048 * MIB)
COMPRESSION_RATIO = Limit("decompressed size, as a multiple of the stored size", 300)
LOG_RECORDS = Limit("records in a console log", 5_000_000)
LOG_SHAPES = Limit("kinds of line with figures in a console log", 5_000)
LOG_RECORD_CHARACTERS = Limit("characters in a record of a console log", 32_768)
YAML_VALUES = Limit("values after YAML alias expansion", 1_000_000)
SEQUENCE_TOKENS = Limit("positions in a row of log-probabilities", 1 << 24)
TENSOR_COUNT = Limit("tensor count", 2_000_000)
PICKLE_OPERATIONS = Limit("pickle work in operations", 20_000_000)
TENSOR_DIMENSIONS = Limit("dimensions of a tensor", 32)
EXPANDED_ELEMENTS = Limit("elements of a tensor that repeats its stored values", 1 << 32)
DECOMPRESSED_TENSOR_BYTES = Limit("size in bytes of highly compressed tensors", 4096 * MIB)
PICKLE_BYTES = Limit("pickle size in bytes", 1024 * MIB)
PICKLE_EXPANSION = Limit("values repeated by reference in a pickle", 1_000_000)
PICKLE_STACK = Limit("values pending in a pickle", 2_000_000)
GGUF_ARRAY = Limit("values in an array of a GGUF header", 10_000_000)
SPLIT_FILES = Limit("files of a split GGUF model", 10_000)
RANKS = Limit("ranks of a checkpoint", 1_000_000)
STACKED_TENSORS = Limit("layers or experts stacked in one tensor", 100_000)
ARRAY_CHUNKS = Limit("chunks of an array or a store", 5_000_000)
MSGPACK_VALUES = Limit("values in a msgpack file", 10_000_000)
UNRANGED_BYTES = Limit("bytes held from a server without range requests", 512 * MIB)
