"""Text files however people save them: gzipped, with a byte-order mark, in UTF-16."""

import codecs
import gzip
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from json import detect_encoding

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.readers import limits
from parity_cli.readers.limits import Limit

BLOCK_BYTES = 1 << 20
_GZIP_MAGIC = b"\x1f\x8b"
# As browsers read it: the five bytes that it leaves undefined keep their numbers.
_WINDOWS_1252 = "".join(bytes([n]).decode("cp1252", "ignore") or chr(n) for n in range(256))
_LOSSLESS = "parity.lossless"


def _keep_stray_bytes(error: UnicodeError) -> tuple[str | bytes, int]:
    """Python's own handlers merge different bytes, or read a spreadsheet's é as no letter."""
    assert isinstance(error, UnicodeDecodeError)
    with suppress(UnicodeDecodeError):
        return codecs.lookup_error("surrogatepass")(error)
    line_end = error.object.find(b"\n", error.end)
    end = len(error.object) if line_end < 0 else line_end
    return error.object[error.start : end].decode("latin-1").translate(_WINDOWS_1252), end


codecs.register_error(_LOSSLESS, _keep_stray_bytes)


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
                file.require_unchanged()
                return
            # read1 hands over what precedes a damaged tail, which read would discard.
            inflated = gzip.GzipFile(fileobj=stream)
            while block := inflated.read1(size):
                position += len(block)
                limits.DECOMPRESSED_TEXT_BYTES.enforce(position, file)
                if position > limits.LINE_BYTES.most:
                    limits.COMPRESSION_RATIO.enforce(position // stream.tell(), file)
                yield block
            file.require_unchanged()
        except (OSError, EOFError, zlib.error) as error:
            raise EvidenceError(
                file, f"cannot be read past byte {position:,}: {error}", "copy the file again"
            ) from error


def utf8_blocks(file: Location, size: int = BLOCK_BYTES) -> Iterator[bytes]:
    """The file's text as UTF-8 without a byte-order mark. 8-bit text passes unchanged."""
    blocks = raw_blocks(file, size)
    first = next(blocks, b"")
    encoding = detect_encoding(first)
    # The length that opens an event file would pass for UTF-32, and be slow to decode in vain.
    if encoding.startswith("utf-8") or first[3:8] == bytes(5):
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from blocks
        return
    texts = codecs.iterdecode(chain([first], blocks), encoding, _LOSSLESS)
    yield next(texts, "").encode(errors="surrogatepass")  # even where the mark is all there is
    yield from (text.encode(errors="surrogatepass") for text in texts)


def line_blocks(file: Location, size: int = BLOCK_BYTES) -> Iterator[bytes]:
    """Blocks of whole lines. Only the last block may lack a final line end."""
    return whole_lines(utf8_blocks(file, size), file)


def whole_lines(blocks: Iterable[bytes], file: Location) -> Iterator[bytes]:
    pending: list[bytes] = []
    for block in blocks:
        # A CR at the very end may be the first half of a CRLF.
        end = block.rfind(b"\n") + 1 or block.rfind(b"\r", 0, -1) + 1
        if end:
            yield b"".join([*pending, memoryview(block)[:end]])
            pending = []
        pending.append(block[end:])
        limits.LINE_BYTES.enforce(sum(map(len, pending)), file)
    if tail := b"".join(pending):
        yield tail


def decode(content: bytes) -> str:
    """UTF-8, in which stray bytes are Windows-1252. No two of them become the same character."""
    return content.decode(errors=_LOSSLESS)


def read_text(file: Location, limit: Limit = limits.DOCUMENT_BYTES) -> str:
    limit.enforce(file.size(), file)
    blocks, length = [], 0
    for block in utf8_blocks(file):
        blocks.append(block)
        limit.enforce(length := length + len(block), file)
    return decode(b"".join(blocks))
