"""Recorded input streams: a header, a line for each batch, and a footer that counts them."""

import re
from typing import cast

from parity_cli.model.batches import (
    BATCHES_FILE,
    BATCHES_FORMAT,
    BATCHES_VERSION,
    Batch,
    BatchStream,
    Field,
    Footer,
    Header,
)
from parity_cli.model.errors import EvidenceError, refuse_newer
from parity_cli.model.source import Location
from parity_cli.readers.json_text import read_rows
from parity_cli.readers.text import utf8_blocks

_FILE_NAME = re.compile(r"batches.*\.jsonl(\.gz)?")
_MARK = re.compile(rb'\s*\{[^\n{}]*"format"\s*:\s*"%b"' % BATCHES_FORMAT.encode())
_RECORD = "record the stream with parity_cli.testing.record_batches"


def _start(file: Location) -> bytes:
    """Empty where it cannot be read, which the reader will report."""
    try:
        return next(utf8_blocks(file, 4096), b"")
    except EvidenceError:
        return b""


def is_batch_stream(file: Location) -> bool:
    """By content; or by name where there is none, so that a lost stream is reported."""
    if not file.is_file():
        return False
    start = _start(file)
    return bool(_MARK.match(start) if start.strip() else _FILE_NAME.fullmatch(file.name))


def find_batch_streams(location: Location) -> dict[str, Location]:
    """A side's streams by name: the file itself, or each `batches*.jsonl` in the directory."""
    if not location.is_dir():
        return {BATCHES_FILE: location} if is_batch_stream(location) else {}
    files = [file for file in location.children() if _FILE_NAME.fullmatch(file.name)]
    return {file.name.removesuffix(".gz"): file for file in files[::-1] if is_batch_stream(file)}


def read_batch_stream(file: Location) -> BatchStream:
    problems: list[EvidenceError] = []
    blocks = read_rows(file, cast(type[object], Header | Batch | Footer), problems)
    lines = [line for numbers, rows in blocks for line in zip(numbers, rows, strict=True)]
    _require_header(lines[0][1] if lines else None, file, problems)
    footer = lines.pop()[1] if isinstance(lines[-1][1], Footer) else None
    batches: dict[int, dict[str, Field]] = {}
    for number, row in lines[1:]:
        if not isinstance(row, Batch) or row.step <= next(reversed(batches), -1):
            problem = "the stream starts again, so the rest was not read"
            problems.append(EvidenceError(file, problem, "keep one stream in a file", line=number))
            break
        batches[row.step] = row.fields
    if not problems and not (isinstance(footer, Footer) and footer.batches == len(batches)):
        problem = "the stream is incomplete: its last line does not count the batches before it"
        problems.append(EvidenceError(file, problem, "record it again", code="truncated"))
    return BatchStream(label=str(file), batches=batches, problems=problems)


def _require_header(first: object, file: Location, problems: list[EvidenceError]) -> None:
    if not isinstance(first, Header) or first.format != BATCHES_FORMAT:
        if problems and _MARK.match(_start(file)):
            raise problems[0]
        raise EvidenceError(file, "is not a recorded batch stream", _RECORD, code="unknown_format")
    refuse_newer(file, "a batch stream", first.version, BATCHES_VERSION)
