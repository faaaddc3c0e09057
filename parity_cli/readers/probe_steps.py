"""Long probe files, read one step at a time so that memory does not grow with the steps."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from parity_cli.model.errors import EvidenceError
from parity_cli.model.probes import ProbeRows, ProbeSet, RowsByStep
from parity_cli.model.source import Location
from parity_cli.readers import limits
from parity_cli.readers.json_text import ROW_BLOCK_BYTES, count_lines, parse_rows
from parity_cli.readers.probes import ProbeRecord, gather, probe_files
from parity_cli.readers.recording import read_recording, recording_damage
from parity_cli.readers.stores.local import LocalLocation
from parity_cli.readers.text import BLOCK_BYTES, line_blocks, whole_lines

LONG_BYTES = 16 * limits.MIB
_STEP = re.compile(rb'"step": ?(-?\d{1,18})\b|\n')


class Irregular(EvidenceError):
    """Steps repeat, or rows are damaged. Only `read_probes` can tell what that means."""

    def __init__(self, place: Location) -> None:
        # Users see this only for a step that was sound when it was first read.
        super().__init__(place, "changed while it was being read", "compare again")


class _Span(NamedTuple):
    """The rows of one step in one file."""

    start: int
    size: int
    line: int
    rows: int


class StepParser:
    """Runs that agree write the same text, which a parser that serves both parses once."""

    def __init__(self) -> None:
        self._text: object = None
        self._parsed: tuple[ProbeRows, set[int], int] = {}, set(), 0  # and its first line

    def rows(self, step: int, held: list[tuple[Location, _Span]]) -> tuple[ProbeRows, set[int]]:
        """A step's rows, and their ranks."""
        if len(held) > 1:
            return _parse(step, held, (_chunks(*own) for own in held))
        ((file, span),) = held
        chunks = list(_chunks(file, span))
        if (text := (file.name, step, chunks)) != self._text:
            self._text, self._parsed = None, ({}, set(), 0)  # to free them first
            rows, ranks = _parse(step, held, [chunks])
            self._text, self._parsed = text, (rows, ranks, span.line)
            return rows, ranks
        rows, ranks, line = self._parsed
        label, moved = str(file), span.line - line
        return {
            key: tuple([replace(row, file=label, line=row.line + moved) for row in own])
            for key, own in rows.items()
        }, ranks


def _parse(
    step: int, held: list[tuple[Location, _Span]], texts: Iterable[Iterable[bytes]]
) -> tuple[ProbeRows, set[int]]:
    problems: list[EvidenceError] = []
    parsed = (
        (file, parse_rows(whole_lines(text, file), file, ProbeRecord, problems, line=span.line))
        for (file, span), text in zip(held, texts, strict=True)
    )
    rows, ranks, replaced = gather(parsed, problems)
    whole = sum(map(len, rows.values())) == sum(span.rows for _, span in held)
    if problems or replaced or not whole or {key[0] for key in rows} != {step}:
        raise Irregular(held[0][0])
    return rows, ranks


def read_by_step(side: Location, parser: StepParser) -> ProbeSet | None:
    """None for short, remote or plainly irregular files. Reading a step may raise Irregular."""
    files = probe_files(side)
    try:
        if not isinstance(side, LocalLocation) or sum(file.size() for file in files) < LONG_BYTES:
            return None
        recording = read_recording(side)
        spans = [(file, _spans(file)) for file in files]
    except EvidenceError:
        return None
    if recording and sum(span.rows for span in spans[0][1].values()) < recording.probe_rows:
        return None
    ranks: set[int] = set()

    def read(step: int) -> ProbeRows:
        rows, found = parser.rows(step, [(file, own[step]) for file, own in spans if step in own])
        ranks.update(() if ranks else found)
        if found - ranks:
            raise Irregular(side)
        return rows

    probes = RowsByStep(sorted({step for _, own in spans for step in own}), read)
    probes.at(probes.steps[0])
    return ProbeSet(
        label=str(side),
        probes=probes,
        ranks=frozenset(ranks),
        problems=recording_damage(side),
        recording=recording,
    )


def _spans(file: Location) -> dict[int, _Span]:
    """Found by bisection. Reading a step shows whether its rows were all its own."""
    if file.head(2) != b'{"':  # a place in the text would not be that place in the file
        raise Irregular(file)
    spans: dict[int, _Span] = {}
    offset, line, last = 0, 1, None
    for block in line_blocks(file, ROW_BLOCK_BYTES):
        for step, size, rows in _stretches(block, file):
            if last is not None and step < last:
                raise Irregular(file)
            known = spans.get(step, _Span(offset, 0, line, 0))
            spans[step] = known._replace(size=known.size + size, rows=known.rows + rows)
            offset, line, last = offset + size, line + rows, step
    return spans


def _stretches(block: bytes, file: Location) -> Iterator[tuple[int, int, int]]:
    """The steps of a block, each with its bytes and lines."""

    def step_at(position: int) -> int:
        found = _STEP.search(block, block.rfind(b"\n", 0, position) + 1)
        if found is None or found[1] is None:
            raise Irregular(file)
        return int(found[1])

    start, end, last = 0, 0, step_at(len(block) - 1)
    while (start := end) < len(block):
        step, end = step_at(start), len(block)
        if step != last:
            end = bisect_right(range(end), step, start + 1, key=step_at)
        yield step, end - start, count_lines(block[start:end])


def _chunks(file: Location, span: _Span) -> Iterator[bytes]:
    end = span.start + span.size
    try:
        for at in range(span.start, end, BLOCK_BYTES):
            yield bytes(file.read(at, min(BLOCK_BYTES, end - at)))
        file.require_unchanged()
    except EvidenceError as error:
        raise Irregular(file) from error
