"""Long probe files, read one step at a time so that memory does not grow with the steps."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from itertools import pairwise, starmap
from operator import eq, itemgetter

from msgspec.structs import replace

from parity_cli.model.errors import EvidenceError
from parity_cli.model.probes import ProbeRows, ProbeSet, RowsByStep
from parity_cli.model.source import Location
from parity_cli.readers import limits
from parity_cli.readers.json_text import ROW_BLOCK_BYTES, count_lines, in_pieces, parse_rows
from parity_cli.readers.probes import Blocks, ProbeRecord, gather, probe_files
from parity_cli.readers.recording import read_recording, recording_damage
from parity_cli.readers.stores.local import LocalLocation

LONG_BYTES = 16 * limits.MIB
_STEP = re.compile(rb'"step": ?(-?\d{1,18})\b|\n')


class Irregular(EvidenceError):
    """Steps repeat, or rows are damaged. Only `read_probes` can tell what that means."""

    def __init__(self, place: Location) -> None:
        # Users see this only for a step that was sound when it was first read.
        super().__init__(place, "changed while it was being read", "compare again")


class _StepFile:
    """Where each step lies is found by sampling. Reading it shows whether all rows are its own."""

    def __init__(self, file: Location, least_rows: int) -> None:
        self.file, self._least_rows = file, least_rows
        self.cuts: dict[int, list[int]] = {}  # the offsets between each step's blocks of lines
        for step, start, end in _stretches(file):
            if step < next(reversed(self.cuts), step):
                raise Irregular(file)
            cuts = self.cuts.setdefault(step, [start])
            if len(cuts) > 1 and end - cuts[-2] <= ROW_BLOCK_BYTES:
                cuts.pop()
            cuts.append(end)
        self._steps = list(self.cuts)
        self._first_lines = [1]  # of the steps, as far as they were counted

    def sizes(self, step: int) -> list[int]:
        return [end - start for start, end in pairwise(self.cuts[step])]

    def text(self, step: int) -> Iterator[bytes]:
        try:
            for start, end in pairwise(self.cuts[step]):
                yield bytes(self.file.read(start, end - start))
            self.file.require_unchanged()
        except EvidenceError as error:
            raise Irregular(self.file) from error

    def first_line(self, step: int) -> int:
        position = bisect_right(self._steps, step) - 1
        for skipped in self._steps[len(self._first_lines) - 1 : position]:
            self.counted(skipped, sum(map(count_lines, self.text(skipped))))
        return self._first_lines[position]

    def counted(self, step: int, rows: int) -> None:
        end, following = self.first_line(step) + rows, bisect_right(self._steps, step)
        if following == len(self._first_lines):
            self._first_lines.append(end)
        too_few = following == len(self._steps) and end <= self._least_rows
        if too_few or end != self._first_lines[following]:
            raise Irregular(self.file)

    def blocks(self, step: int, problems: list[EvidenceError]) -> Blocks:
        first, rows = self.first_line(step), 0
        text = in_pieces(self.text(step))
        for lines, records in parse_rows(text, self.file, ProbeRecord, problems, line=first):
            rows += len(records)
            if problems or not lines or lines[-1] != first + rows - 1:  # a line is blank
                raise Irregular(self.file)
            yield lines, records
        self.counted(step, rows)


class StepParser:
    """Runs that agree write the same text, which a parser that serves both parses once."""

    def __init__(self) -> None:
        self._latest: tuple[_StepFile, int, ProbeRows, set[int]] | None = None

    def rows(self, step: int, holders: list[_StepFile]) -> tuple[ProbeRows, set[int]]:
        """A step's rows, and their ranks."""
        if len(holders) > 1:
            return _parse(step, holders)
        (own,) = holders
        if self._latest is not None:
            other, parsed_step, rows, ranks = self._latest
            if parsed_step == step and _same_text(own, other, step):
                own.counted(step, sum(map(len, rows.values())))
                label, moved = str(own.file), own.first_line(step) - other.first_line(step)
                return {
                    key: tuple([replace(row, file=label, line=row.line + moved) for row in held])
                    for key, held in rows.items()
                }, ranks
        self._latest = own, step, *_parse(step, holders)
        return self._latest[2:]


def _same_text(ours: _StepFile, theirs: _StepFile, step: int) -> bool:
    """The name counts too, as it gives the rank of rows that have none."""
    alike = ours.sizes(step) == theirs.sizes(step) and ours.file.name == theirs.file.name
    return alike and all(starmap(eq, zip(ours.text(step), theirs.text(step), strict=True)))


def _parse(step: int, holders: list[_StepFile]) -> tuple[ProbeRows, set[int]]:
    problems: list[EvidenceError] = []
    parsed = ((own.file, own.blocks(step, problems)) for own in holders)
    rows, ranks, replaced = gather(parsed, problems)
    if problems or replaced or set(map(itemgetter(0), rows)) != {step}:
        raise Irregular(holders[0].file)
    return rows, ranks


def read_by_step(side: Location, parser: StepParser) -> ProbeSet | None:
    """None for short, remote or plainly irregular files.

    Reading a step may raise Irregular, so nothing holds until every step has been read.
    """
    files = probe_files(side)
    try:
        if not isinstance(side, LocalLocation) or sum(file.size() for file in files) < LONG_BYTES:
            return None
        recording = read_recording(side)
        recorded = recording.probe_rows if recording else 0
        indexed = [_StepFile(file, recorded if file is files[0] else 0) for file in files]
    except (EvidenceError, OSError):
        return None
    ranks: set[int] = set()

    def read(step: int) -> ProbeRows:
        rows, found = parser.rows(step, [own for own in indexed if step in own.cuts])
        ranks.update(() if ranks else found)
        if found - ranks:
            raise Irregular(side)
        return rows

    probes = RowsByStep(sorted({step for own in indexed for step in own.cuts}), read)
    probes.at(probes.steps[0])
    return ProbeSet(
        label=str(side),
        probes=probes,
        ranks=frozenset(ranks),
        problems=recording_damage(side),
        recording=recording,
    )


def _stretches(file: Location) -> Iterator[tuple[int, int, int]]:
    """The step, start and end of each block of lines. One inside a step is passed over unread."""
    if file.head(2) != b'{"':  # a place in the text would not be that place in the file
        raise Irregular(file)
    longest, offset, long_step = limits.LINE_BYTES.most, 0, None
    with file.open() as stream:
        while True:
            if long_step is not None:
                stream.seek(offset + ROW_BLOCK_BYTES)
                rest, line = stream.readline(longest), stream.readline(longest)
                if rest[-1:] == line[-1:] == b"\n" and _step_at(file, line, 0) == long_step:
                    yield long_step, offset, (offset := stream.tell())
                    continue
                stream.seek(offset)
            if not (block := stream.read(ROW_BLOCK_BYTES) + stream.readline(longest)):
                return
            for step, start, end in _bisected(block, file):
                yield step, offset + start, offset + end
                long_step = None if start else step
            offset += len(block)


def _bisected(block: bytes, file: Location) -> Iterator[tuple[int, int, int]]:
    if not block.endswith(b"\n"):
        raise Irregular(file)
    step_at = partial(_step_at, file, block)
    start, end, last = 0, 0, step_at(len(block) - 1)
    while (start := end) < len(block):
        step, end = step_at(start), len(block)
        if step != last:
            end = bisect_right(range(end), step, start + 1, key=step_at)
        yield step, start, end


def _step_at(file: Location, block: bytes, position: int) -> int:
    found = _STEP.search(block, block.rfind(b"\n", 0, position) + 1)
    if found is None or found[1] is None:
        raise Irregular(file)
    return int(found[1])
