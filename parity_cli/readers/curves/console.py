"""Console logs: records among colours, rank prefixes, progress bars and other output."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise

from parity_cli.model.curves import Curve, CurveSet, Precision
from parity_cli.model.errors import UsageError
from parity_cli.model.source import Location
from parity_cli.model.wording import count
from parity_cli.readers.curves.assembly import RUN_SEPARATOR, Reading, as_trainer_loss
from parity_cli.readers.curves.dialects import MEGATRON, TRAINER, Dialect, Fields
from parity_cli.readers.curves.lines import CUT_SHORT, looks_cut, text_blocks
from parity_cli.readers.curves.table import Table
from parity_cli.readers.curves.tabular import Tabular

_RANK = re.compile(r"\[(?:rank|default) ?(\d+)\]|^ *(\d+): ", re.IGNORECASE)
_LINE_END = re.compile(r"[\r\n]")
_NOT_FINITE = re.compile(r"[-+]?\b(?:nan|inf(?:inity)?)\b", re.IGNORECASE)
_EXPONENT = re.compile(r"[eE][-+]?\d+")
_TRAINER_DIGITS = 4


@dataclass(slots=True)
class _Record:
    line: int
    fields: Fields
    unended: bool  # the file stops inside or right after it


def read(file: Location, run: str | None, dialect: Dialect) -> CurveSet:
    reading = Reading(file, dialect.name, known=dialect.units)
    table = _tabulate(file, reading, lambda first, text: _records(dialect, first, text))
    found = Tabular(table, reading, fixed_format=dialect is not TRAINER).curve_set(run)
    quoted = dialect is TRAINER and _quotes_numbers(file)
    curves = {key: _as_printed(curve, dialect, quoted) for key, curve in found.curves.items()}
    return replace(found, curves=curves)


def read_by_pattern(file: Location, run: str | None, pattern: re.Pattern[str]) -> CurveSet | None:
    """None if no line matches."""
    reading = Reading(file, "log read by --pattern")
    table = _tabulate(file, reading, lambda first, text: _matches(pattern, first, text))
    return Tabular(table, reading).curve_set(run) if table.row_count else None


def compile_pattern(pattern: str) -> re.Pattern[str]:
    example = r"step (?P<step>\d+) loss (?P<loss>\S+)"
    try:
        compiled = re.compile(re.sub(r"(?<!\\)\(\?<(?=\w)", "(?P<", pattern))
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(
            f"--pattern is not a valid regex: {error}. Example: '{example}'"
        ) from error
    if not compiled.groupindex.keys() - {"step", "rank"}:
        raise UsageError(f"--pattern needs a named group for a value. Example: '{example}'")
    return compiled


def _tabulate(
    file: Location, reading: Reading, records_in: Callable[[int, str], Iterator[_Record]]
) -> Table:
    table = Table()
    earlier: list[_Record] = []
    repeats = 0
    for first, text in text_blocks(file, reading.problems):
        kept: list[_Record] = []
        for record in records_in(first, text):
            previous = (kept or earlier or [None])[-1]
            if record.unended and _is_cut(record.fields, earlier + kept):
                reading.damage(CUT_SHORT, record.line)
            elif not record.fields.keys() - {"step", "rank"}:
                reading.damage("the line starts like a step's, but has no values", record.line)
            elif previous and previous.fields == record.fields and "epoch" in record.fields:
                repeats += 1  # with no step to collapse them by
            else:
                kept.append(record)
        table.add_records([record.fields for record in kept], [record.line for record in kept])
        earlier = kept or earlier
    if repeats:
        reading.notes.append(f"{count(repeats, 'line')} repeated the one before, and counted once")
    return table


def _is_cut(fields: Fields, earlier: list[_Record]) -> bool:
    """Whether a file's last record is the beginning of one like those before it."""
    keys = [key for key in fields if key != "rank"]
    alike = [record.fields for record in earlier[-100:] if list(record.fields)[: len(keys)] == keys]
    if not keys or (alike and all(len(other) > len(fields) for other in alike)):
        return True
    return looks_cut(fields[keys[-1]], [other[keys[-1]] for other in alike])


def _records(dialect: Dialect, line: int, text: str) -> Iterator[_Record]:
    counted = 0
    for start, following in pairwise(chain(dialect.start.finditer(text), [None])):
        assert start is not None
        limit = following.start() if following else len(text)
        line_end = _LINE_END.search(text, start.end(), limit)
        fields = dialect.fields(start, text[start.end() : line_end.start() if line_end else limit])
        before = text[counted : start.start()]
        line += before.count("\n")
        counted = start.start()
        if rank := _RANK.search(before.rpartition("\n")[2]):
            fields["rank"] = rank[1] or rank[2]
        yield _Record(line, fields, unended=not following and not line_end)


def _matches(pattern: re.Pattern[str], first: int, text: str) -> Iterator[_Record]:
    lines = text.split("\n")
    for number, whole in enumerate(lines, first):
        for line in whole.split("\r"):
            # A pattern written for digits must not hide the steps at which the run diverged.
            matches = list(pattern.finditer(line)) or pattern.finditer(
                _NOT_FINITE.sub(lambda word: "0.".ljust(len(word[0]), "0"), line)
            )
            for match in matches:
                fields = {key: _cell(line, *match.span(key)) for key in pattern.groupindex}
                fields = {key: cell for key, cell in fields.items() if cell}
                if "rank" not in fields and (rank := _RANK.search(line, 0, match.start())):
                    fields["rank"] = rank[1] or rank[2]
                if fields.keys() - {"step", "rank"}:
                    yield _Record(number, fields, unended=number == first + len(lines) - 1)


def _cell(line: str, start: int, end: int) -> str:
    """A group's text, with the exponent that the pattern may have stopped short of."""
    if start < 0:
        return ""
    exponent = _EXPONENT.match(line, end)
    cell = line[start : exponent.end() if exponent else end].rstrip(",;|")
    return cell.replace(",", "") if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", cell) else cell


def _quotes_numbers(file: Location) -> bool:
    """Since version 5 the Trainer prints every value as a string of four significant digits."""
    found = (re.search(r"'loss': (')?", text) for _, text in text_blocks(file, []))
    return next((bool(match[1]) for match in found if match), False)


def _as_printed(curve: Curve, dialect: Dialect, quoted: bool) -> Curve:
    key = curve.key.rpartition(RUN_SEPARATOR)[2]
    if quoted and all(float(f"{v:.{_TRAINER_DIGITS}g}") == v for v in curve.values if v == v):
        curve = replace(curve, precision=Precision("significant", _TRAINER_DIGITS))
    if dialect is TRAINER and key == "loss":
        return as_trainer_loss(curve)
    if dialect is MEGATRON and key.endswith(" loss"):
        return replace(curve, interval_mean=True)
    return curve
