"""Op traces: `ops/rank<R>.jsonl`, as `record_ops` writes them."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any, cast

import msgspec

from parity_cli.model.errors import EvidenceError, refuse_newer
from parity_cli.model.ops import (
    TRACE_FOLDER,
    TRACE_FORMAT,
    TRACE_VERSION,
    Entry,
    Footer,
    Header,
    TraceLine,
)
from parity_cli.model.source import Location
from parity_cli.readers.json_text import ROW_BLOCK_BYTES, in_pieces, parse_json, parse_rows
from parity_cli.readers.tensors import is_tensor_file
from parity_cli.readers.text import decode, line_blocks, utf8_blocks

_FILE_NAME = re.compile(r"rank\d+\.jsonl(\.gz)?")
_FORMAT_FIELD = re.compile(rb'"format"\s*:\s*"%s"' % TRACE_FORMAT.encode())
_RECORD_AGAIN = "record it again with parity_cli.capture.record_ops"


def is_trace(file: Location) -> bool:
    """Whether the file starts as an op trace does."""
    try:
        start = b"" if is_tensor_file(file) else next(utf8_blocks(file), b"")
    except EvidenceError:
        return False
    return bool(_FORMAT_FIELD.search(start.lstrip()[:4096].partition(b"\n")[0]))


def find_traces(side: Location) -> list[Location]:
    """The traces of a run, of its `ops` folder, or the one that was named."""
    if not side.is_dir():
        return [side] if is_trace(side) else []
    if in_folder := _rank_files(side / TRACE_FOLDER):
        return in_folder
    # Other evidence is kept by rank too, so outside `ops` only the content tells.
    return [file for file in _rank_files(side) if side.name == TRACE_FOLDER or is_trace(file)]


def _rank_files(folder: Location) -> list[Location]:
    return [file for file in folder.children() if _FILE_NAME.fullmatch(file.name)]


class TraceFile(msgspec.Struct, frozen=True):
    file: Location
    header: Header

    @property
    def label(self) -> str:
        return str(self.file)

    def lines(self, problems: list[EvidenceError]) -> Iterator[Entry | Footer]:
        try:
            yield from self._checked_lines()
        except EvidenceError as error:
            problems.append(error)

    def _checked_lines(self) -> Iterator[Entry | Footer]:
        rows = _rows(self.file)
        next(rows, None)
        entries = step = 0
        footer = None
        for number, row in rows:
            if footer is not None or isinstance(row, Header):
                raise self._damage("a second trace seems to be joined to the first", number)
            if isinstance(row, Footer):
                if row.entries != entries:
                    problem = f"the footer counts {row.entries:,} entries, not {entries:,}"
                    raise self._damage(problem, number)
                footer = row
            elif row.index != entries or row.step < step:
                raise self._damage(f"entry {entries:,} is missing or out of order", number)
            else:
                entries, step = entries + 1, row.step
            yield row
        if footer is None or not footer.complete:
            why = "it has no footer" if footer is None else "an exception ended the recording"
            raise EvidenceError(
                self.file,
                f"the trace stops after {entries:,} entries: {why}",
                "let the `record_ops` block finish, or copy the file again",
                code="truncated",
            )

    def _damage(self, problem: str, line: int) -> EvidenceError:
        return EvidenceError(self.file, problem, _RECORD_AGAIN, line=line)


def _rows(file: Location) -> Iterator[tuple[int, TraceLine]]:
    """Stops at the first bad line: past a hole, a lost call would look like a difference."""
    problems: list[EvidenceError] = []
    text = in_pieces(line_blocks(file, ROW_BLOCK_BYTES))
    for numbers, rows in parse_rows(text, file, cast(Any, TraceLine), problems):
        sound = bisect_right(numbers, problems[0].line or 0) if problems else len(rows)
        yield from zip(numbers[:sound], rows, strict=False)
        if problems:
            break
    if problems:
        raise problems[0]


def open_trace(file: Location) -> TraceFile:
    start = next(filter(bytes.strip, line_blocks(file)), b"").strip().splitlines()
    first = parse_json(decode(start[0]) if start else "", file)
    if not isinstance(first, dict) or first.get("format") != TRACE_FORMAT:
        raise EvidenceError(file, "not an op trace: it has no header", _RECORD_AGAIN, line=1)
    refuse_newer(file, "an op trace", first.get("version"), TRACE_VERSION)
    try:
        return TraceFile(file, msgspec.convert(first, Header))
    except (msgspec.ValidationError, UnicodeError) as error:
        raise EvidenceError(file, f"not a valid header: {error}", _RECORD_AGAIN, line=1) from error


def open_traces(side: Location) -> tuple[dict[int, TraceFile], list[EvidenceError]]:
    """A side's traces by rank, and what is wrong with the others."""
    files = find_traces(side) if side.is_dir() else [side]
    traces: dict[int, TraceFile] = {}
    problems = []
    for file in files:
        try:
            trace = open_trace(file)
        except EvidenceError as error:
            problems.append(error)
            continue
        if (twin := traces.setdefault(trace.header.rank, trace)) is not trace:
            problem = f"holds rank {trace.header.rank}, as {twin.file.name} does"
            problems.append(EvidenceError(file, problem, "remove one of the two", code="ambiguous"))
    if not files:
        problem = f"holds no op trace ({TRACE_FOLDER}/rank<R>.jsonl)"
        next_step = "record one with parity_cli.capture.record_ops"
        problems.append(EvidenceError(side, problem, next_step, code="missing"))
    return traces, problems
