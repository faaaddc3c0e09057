"""Finding the lines of a log that may be records, and the headings above them."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from parity_cli.model.source import Location
from parity_cli.readers import limits
from parity_cli.readers.curves.lines import RECENT_LINES, is_cut_line, line_counter
from parity_cli.readers.curves.logs import vocabulary
from parity_cli.readers.curves.logs.columns import ROW_START, Column, column_names, with_names
from parity_cli.readers.curves.logs.layout import Shape
from parity_cli.readers.curves.logs.parser import Parser
from parity_cli.readers.curves.logs.vocabulary import BAR, EPOCH, RANK

NORM_WORD = re.compile(r"norm(?!al)(?<!layernorm)")
# Only lines with one of these words are parsed. Each starts with a literal, which is sought fast.
FIGURE_WORDS = (
    re.compile(
        r"l(?:oss|r(?!e)|earning.rate|(?<=[arep]l)"
        r"(?:(?<=val)(?!u)(?<!erval)|(?<=trl|ppl)|(?<=\btel)))"
    ),
    NORM_WORD,
    re.compile(r"acc(?:\b|[_@\d]|ura)"),
    re.compile(r"reward"),
)
COUNTER_WORDS = tuple(
    map(re.compile, ("step", r"it(?:er|r|\b)", r"ep(?:och|isode|\.)", "batch", "train"))
)
_FIGURE = re.compile(r"loss|trl|^tel$|lr|learning|norm|val|acc|ppl|reward|test", re.IGNORECASE)
# Parsing is slow, so a line that does not speak of a loss must show a figure after such a word.
_PROMISING = re.compile(
    r"loss|(?:lr|rate|val|trl|tel|ppl|norm|acc|reward)[^\s:=]{0,60}(?: [^\s:=]{1,20}){0,3}"
    r"""[\s:=|"'(\[]{1,40}(?:tensor\()?[-+]?(?:\d*\.\d|\d+e-|nan|inf\b|\d+(?:%|/\d))"""
)
_BAR_END = re.compile(r"(\| *\d+/\d+ \[\d\d[^\]]*\])")
_FIELD_LINE = re.compile(
    r"(?:[ \t]+|(?:[^\n|]{0,60}[:)Z] ?)?\| +)[^\n:=|]{1,80}[:=|] *\S{1,40} *\|?(?:\n|\Z)"
)
_ENDS_A_TITLE = re.compile(r"(?:[:*=-]|\.\.\.|^\w+)\s*$")
_TITLE = re.compile(
    r"(?!.*(?:loss|done|finish|complete)).{0,80}\b(?:eval|valid|val\b|test).{0,60}\n"
)
_EPOCH = re.compile("poch")  # found in half the time that `in` takes
_INDENT = re.compile(r"[ \t]*")
_OVERLAP = 1 << 14  # characters of a block that the next one can look back at
_OPENING = 400
_HEADINGS_TRIED, _LINES_TO_PARENT = 20, 100


class Row(NamedTuple):
    number: int
    shape: Shape
    cells: tuple[str, ...]
    epoch: str | None = None  # from a line above, where this one has none
    heading: Row | None = None  # the line above that has a step, where this one has none

    titled: bool = False  # the line above announces an evaluation

    def own(self, key: str) -> str | None:
        place = self.shape.places.get(key)
        return None if place is None else self.cells[place]

    def counter(self, name: str) -> str | None:
        if (place := self.shape.places.get(name)) is not None:
            return self.cells[place]
        return self.epoch if name == EPOCH else self.heading and self.heading.own(name)


@dataclass
class Scan:
    file: Location
    words: tuple[re.Pattern[str], ...] = FIGURE_WORDS
    rows: dict[Shape, list[Row]] = field(default_factory=dict)
    examples: dict[Shape, str] = field(default_factory=dict)  # the first line of each shape
    overlong: list[tuple[int, str]] = field(default_factory=list)  # each line's number and stem
    cut: int | None = None  # the number of a last line that is not whole

    def __post_init__(self) -> None:
        self._records = Parser().records
        self._parent = (-1, 0, "")  # after an indented line: where it ends, its depth, its phase
        self._recent: deque[str] = deque(maxlen=RECENT_LINES)
        self._text = self._lowered = ""
        self._columns: list[Column] | None = None  # empty until the header that is ahead
        self._count = self._done = 0
        self._has_epochs = False
        self._above: dict[bool, Row | None] = {}  # the last heading: of an epoch, or of a step
        self._searched = {True: 0, False: 0}

    def feed(self, first: int, block: str) -> None:
        """`block` holds whole lines from line `first`; only the file's last may lack its end."""
        self._advance(block)
        text = self._text
        position, number = len(text) - len(block), first
        last = text.rfind("\n") + 1
        if last < len(text) and is_cut_line(text[last:], self._recent_at(last, position)):
            self.cut = first + block.count("\n")
            text = self._text = text[: max(last, text.rfind("\r") + 1)]
        lines_between = line_counter(text)
        for start in self._starts(position):
            for line_start in self._with_its_block(start) if start >= self._done else ():
                if line_start < position:
                    number -= lines_between(line_start, position)
                elif line_start == self._done + 1 and position < self._done:  # the very next
                    number += 1
                else:
                    number += lines_between(position, line_start)
                position, end = line_start, self._end(line_start)
                self._take(number, line_start, text[line_start:end], line_start != start)
                self._done = end

    def _recent_at(self, end: int, start: int) -> list[str]:
        """Lines with figures, to tell a cut one by."""
        starts = [at for at in self._starts(start) if at < end][-RECENT_LINES:]
        lines = (self._text[at : self._end(at)].rpartition("\r")[2] for at in starts)
        return [*self._recent, *(line for line in lines if self._is_record(line))]

    def _is_record(self, line: str) -> bool:
        if ROW_START.match(f"\n{line}") and not re.search("[A-Za-z]{2}", line):
            return True
        shapes = (shape for shape, _ in self._records(line))
        return any(shape.figures and BAR not in shape.counters for shape in shapes)

    def _advance(self, block: str) -> None:
        text = self._text
        for of_epoch in (True, False):
            self._heading(of_epoch, len(text))
        kept = text.find("\n", len(text) - _OVERLAP) + 1 if len(text) > _OVERLAP else 0
        kept = kept if len(text) - kept <= _OVERLAP else len(text)
        self._text = text[kept:] + block.replace("İ", "I")  # its lower case is longer
        self._lowered = self._text.lower()
        self._has_epochs = bool(_EPOCH.search(self._lowered))
        self._parent = (self._parent[0] - kept, *self._parent[1:])
        self._done = max(self._done - kept, 0)
        self._searched = dict.fromkeys(self._searched, len(text) - kept)

    def _end(self, position: int) -> int:
        end = self._text.find("\n", position)
        return len(self._text) if end < 0 else end

    def _starts(self, position: int) -> list[int]:
        text, lowered = self._text, self._lowered
        ends: dict[int, int] = {}  # of the lines, by their starts
        for word in self.words:
            end = position
            while found := word.search(lowered, end, len(text)):
                at = found.start()
                start, end = lowered.rfind("\n", position, at) + 1 or position, self._end(at)
                plain = start in ends or found[0] == "loss" or self.words is COUNTER_WORDS
                if plain or _PROMISING.search(lowered, start, end):
                    ends[start] = end
        starts, lines = set(ends), (text[start:end] for start, end in ends.items())
        if self._columns or any(map(column_names, lines)):
            self._columns = self._columns or []
            starts |= {
                row.start() + 1 for row in ROW_START.finditer(self._text, max(position - 1, 0))
            }
        return sorted(starts)

    def _with_its_block(self, start: int) -> Iterator[int]:
        """A line of one indented field brings along those above and below it."""
        text = self._text
        if not _FIELD_LINE.match(text, start):
            yield start
            return
        while start and (above := text.rfind("\n", 0, start - 1) + 1) >= self._done:
            if not _FIELD_LINE.match(text, above):
                break
            start = above
        while line := _FIELD_LINE.match(text, start):
            yield start
            start = line.end()

    def _take(self, number: int, start: int, line: str, in_block: bool) -> None:
        if self._columns is not None:
            self._columns = column_names(line) or self._columns
        for printed in _drawings(line):
            drawn = with_names(printed, self._columns) if self._columns else printed
            if len(drawn) > limits.LOG_RECORD_CHARACTERS.most:
                opening = self._records(drawn[:_OPENING])
                self.overlong += [(number, shape.stem) for shape, _ in opening]
            records = self._records(drawn)
            alone = records[0][0] if records and not records[0][0].counters else None
            if alone and alone.figures and not alone.has_gradient_norm:
                records = self._records(drawn, self._phase_above(start))
            for shape, cells in records:
                if not (shape.stem or self._is_wanted(shape, in_block)):
                    continue
                if (rows := self.rows.get(shape)) is None:
                    # Chatter must not use up the limit.
                    if not shape.losses and 2 * len(self.rows) >= limits.LOG_SHAPES.most:
                        continue
                    limits.LOG_SHAPES.enforce(len(self.rows) + 1, self.file, number)
                    rows = self.rows[shape] = []
                    self.examples[shape] = printed
                rows.append(self._row(number, start, shape, cells))
                self._count += 1
                if self._count > limits.LOG_RECORDS.most:
                    raise limits.LOG_RECORDS.exceeded(self.file, number)
                if shape.figures and BAR not in shape.counters:
                    self._recent.append(printed)

    def _is_wanted(self, shape: Shape, in_block: bool) -> bool:
        if self.words is COUNTER_WORDS:
            return bool(shape.figures and shape.counters)
        return bool(shape.figures) and (in_block or _has_known_figure(shape.figures))

    def _row(self, number: int, start: int, shape: Shape, cells: tuple[str, ...]) -> Row:
        epoch = heading = None
        seen = self._has_epochs or self._above.get(True)
        if seen and EPOCH not in shape.counters and (above := self._heading(True, start)):
            epoch = above.own(EPOCH)
        if not shape.steps and EPOCH not in shape.counters:
            heading = self._heading(False, start)
            # A loss below another record's line is of another kind, and of no known step.
            apart = shape.losses or any(map(vocabulary.evaluates, shape.figures))
            if heading and heading.shape.losses and apart:
                heading = None
        titled = bool(shape.losses and shape.steps) and self._follows_a_title(start)
        return Row(number, shape, cells, epoch, heading, titled)

    def _follows_a_title(self, start: int) -> bool:
        title = self._lowered[self._text.rfind("\n", 0, max(start - 1, 0)) + 1 : start]
        return ("val" in title or "test" in title) and bool(_TITLE.fullmatch(title))

    def _heading(self, of_epoch: bool, end: int) -> Row | None:
        """The last line before `end` that gives an epoch, or a step."""
        lowered, start = self._lowered, self._searched[of_epoch]
        self._searched[of_epoch] = max(start, end)
        words = ("epoch",) if of_epoch else ("step", "iter", "batch")
        if of_epoch and not self._has_epochs:
            return self._above.get(of_epoch)
        for _ in range(_HEADINGS_TRIED):
            found = -1
            for word in words:  # each need only be sought after the last
                found = max(found, lowered.rfind(word, max(found, start), end))
            if found < 0:
                break
            end = lowered.rfind("\n", 0, found) + 1
            for drawn in reversed(_drawings(self._text[end : self._end(found)])[-_HEADINGS_TRIED:]):
                for shape, cells in self._records(drawn):
                    named = [name for name in shape.steps if not vocabulary.is_unnamed(name)]
                    if EPOCH in shape.counters if of_epoch else named:
                        self._above[of_epoch] = Row(0, shape, cells)
                        return self._above[of_epoch]
        return self._above.get(of_epoch)

    def _phase_above(self, start: int) -> str:
        """That of the line which this one is indented under, or of a title just above it."""
        depth = _depth(self._text, start)
        sibling = depth and self._parent[:2] == (start - 1, depth)
        phase = self._parent[2] if sibling else self._phase_of_title(start, depth)
        self._parent = self._end(start), depth, phase
        return phase

    def _phase_of_title(self, start: int, depth: int) -> str:
        text = self._text
        for _ in range(_LINES_TO_PARENT if depth else 1):
            if not start:
                break
            end, start = start - 1, text.rfind("\n", 0, start - 1) + 1
            if _depth(text, start) < depth or not depth:
                title = text[start:end].rpartition("\r")[2]
                records = self._records(title)
                # A finished bar or a line of figures says nothing of what follows it.
                closed = any(s.figures or BAR in s.counters for s, _ in records)
                if not depth and (closed or not _ENDS_A_TITLE.search(title)):
                    break
                return vocabulary.phase_in(title, "")
        return ""


def rank_of(row: Row) -> str | None:
    return row.counter(RANK)


def _depth(text: str, start: int) -> int:
    indent = _INDENT.match(text, start)
    return len(indent[0]) if indent else 0


def _drawings(line: str) -> list[str]:
    """A progress bar redraws its line, and a print may follow it with no line end between."""
    if "%|" in line:
        line = _BAR_END.sub("\\1\r", line)
    return re.split("[\r\b]+", line) if "\r" in line or "\b" in line else [line]


@lru_cache(maxsize=1024)
def _has_known_figure(keys: tuple[str, ...]) -> bool:
    return any(map(_FIGURE.search, keys))
