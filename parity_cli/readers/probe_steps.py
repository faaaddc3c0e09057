"""Long probe files, read one step at a time so that memory does not grow with the steps."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from parity_cli.model.errors import EvidenceError
from parity_cli.model.probes import ProbeRows, ProbeSet, RowsByStep
from parity_cli.model.source import Location
from parity_cli.readers import limits
from parity_cli.readers.json_text import ROW_BLOCK_BYTES, count_lines, parse_rows
from parity_cli.readers.probes import ProbeRecord, gather, probe_files
from parity_cli.readers.recording import read_recording, recording_damage
from parity_cli.readers.stores.local import LocalLocation
from parity_cli.readers.text import line_blocks, whole_lines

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


def read_by_step(side: Location) -> ProbeSet | None:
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
        problems: list[EvidenceError] = []
        held = [(file, own[step]) for file, own in spans if step in own]
        parsed = (
            (file, parse_rows(_blocks(file, span), file, ProbeRecord, problems, line=span.line))
            for file, span in held
        )
        rows, found, replaced = gather(parsed, problems)
        ranks.update(() if ranks else found)
        whole = sum(map(len, rows.values())) == sum(span.rows for _, span in held)
        if problems or replaced or not whole or found - ranks or {k[0] for k in rows} != {step}:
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


def _blocks(file: Location, span: _Span) -> Iterator[bytes]:
    end = span.start + span.size
    starts = range(span.start, end, ROW_BLOCK_BYTES)
    yield from whole_lines(
        (bytes(file.read(at, min(ROW_BLOCK_BYTES, end - at))) for at in starts), file
    )
    file.require_unchanged()
