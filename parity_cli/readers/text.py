"""Text files however people save them: gzipped, with a byte-order mark, in UTF-16."""

import codecs
import gzip
import zlib
from collections.abc import Iterator

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.readers import limits
from parity_cli.readers.limits import Limit

BLOCK_BYTES = 1 << 20
_GZIP_MAGIC = b"\x1f\x8b"
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def raw_blocks(file: Location, size: int = BLOCK_BYTES) -> Iterator[bytes]:
    """The file's bytes, decompressed if it is gzipped."""
    with file.open() as stream:
        position = 0
        try:
            compressed = stream.read(2) == _GZIP_MAGIC
            stream.seek(0)
            if not compressed:
                while block := stream.read(size):
                    position += len(block)
                    yield block
                return
            # read1 hands over what precedes a damaged tail, which read would discard.
            inflated = gzip.GzipFile(fileobj=stream)
            while block := inflated.read1(size):
                position += len(block)
                limits.DECOMPRESSED_TEXT_BYTES.enforce(position, file)
                if position > limits.LINE_BYTES.most:
                    limits.COMPRESSION_RATIO.enforce(position // stream.tell(), file)
                yield block
        except (OSError, EOFError, zlib.error) as error:
            raise EvidenceError(
                file, f"cannot be read past byte {position:,}: {error}", "copy the file again"
            ) from error


def _wide_encoding(start: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    sample = start[:16]
    if len(sample) >= 4 and all(sample[0::2]) and not any(sample[1::2]):
        return "utf-16-le"
    if len(sample) >= 4 and all(sample[1::2]) and not any(sample[0::2]):
        return "utf-16-be"
    return None


def utf8_blocks(file: Location, size: int = BLOCK_BYTES) -> Iterator[bytes]:
    """The file's text as UTF-8 without a byte-order mark. 8-bit text passes unchanged."""
    blocks = raw_blocks(file, size)
    first = next(blocks, b"")
    encoding = _wide_encoding(first)
    if encoding is None:
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from blocks
        return
    decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
    yield decoder.decode(first).encode()
    for block in blocks:
        yield decoder.decode(block).encode()
    yield decoder.decode(b"", final=True).encode()


def line_blocks(file: Location, size: int = BLOCK_BYTES) -> Iterator[bytes]:
    """Blocks of whole lines. Only the last block may lack a final line end."""
    pending: list[bytes] = []
    for block in utf8_blocks(file, size):
        # A CR at the very end may be the first half of a CRLF.
        end = block.rfind(b"\n") + 1 or block.rfind(b"\r", 0, -1) + 1
        if end:
            yield b"".join([*pending, block[:end]])
            pending = []
        pending.append(block[end:])
        limits.LINE_BYTES.enforce(sum(map(len, pending)), file)
    if tail := b"".join(pending):
        yield tail


def decode(content: bytes) -> str:
    """UTF-8, or else Windows-1252. Distinct bytes never become the same character."""
    try:
        return content.decode()
    except UnicodeDecodeError:
        try:
            return content.decode("cp1252")
        except UnicodeDecodeError:
            return content.decode("latin-1")


def read_text(file: Location, limit: Limit = limits.DOCUMENT_BYTES) -> str:
    limit.enforce(file.size(), file)
    content = bytearray()
    for block in utf8_blocks(file):
        content += block
        limit.enforce(len(content), file)
    return decode(bytes(content))
