"""Console logs: records among colours, rank prefixes, progress bars and other output."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from parity_cli.model.curves import Curve, CurveSet, Precision
from parity_cli.model.errors import UsageError
from parity_cli.model.lazy_regex import lazy_regex
from parity_cli.model.source import Location
from parity_cli.model.wording import count
from parity_cli.readers.curves import names
from parity_cli.readers.curves.dialects import MEGATRON, TRAINER, Dialect, Fields
from parity_cli.readers.curves.format import CurveFormat, Sample, Tabular
from parity_cli.readers.curves.lines import (
    CUT_SHORT,
    RECENT_LINES,
    example,
    is_cut_line,
    text_blocks,
)

_RANK = lazy_regex(r"\[(?:rank|default) ?(\d+)\]|^ *(\d+): ", re.IGNORECASE)
_NOT_FINITE = lazy_regex(r"[-+]?\b(?:nan|inf(?:inity)?)\b", re.IGNORECASE)
_EXPONENT = lazy_regex(r"[eE][-+]?\d+")
_NOT_VALUES = {"step", "rank"}
_TRAINER_DIGITS = 4
_EXAMPLE = r"Example: 'step (?P<step>\d+) loss (?P<loss>\S+)'"

Finder = Callable[[str], Iterator[Fields]]  # the records in one line


class _Record(Struct):
    number: int
    line: str
    fields: Fields


def _holds(sample: Sample) -> bool:
    from parity_cli.readers.curves.logs.finding import holds_records  # its patterns compile slowly

    return holds_records(sample)


def _read(reading: Tabular) -> CurveSet:
    from parity_cli.readers.curves.logs.finding import read_records

    found = read_records(reading)
    return _read_dialect(reading, found) if isinstance(found, Dialect) else found


def _read_dialect(reading: Tabular, dialect: Dialect) -> CurveSet:
    reading.format = dialect.name
    reading.fixed_format, reading.epochs_as_steps = dialect is not TRAINER, False
    shown = _tabulate(reading, partial(_in_dialect, dialect), dialect)
    if all(names.role_rank("grad_norm", key) is None for key in reading.table.columns):
        from parity_cli.readers.curves.logs.finding import add_gradient_norms

        add_gradient_norms(reading)
    found = reading.curve_set()
    quoted = dialect is TRAINER and _quotes_numbers(reading.source)
    curves = {key: _as_printed(curve, dialect, quoted) for key, curve in found.curves.items()}
    return replace(found, curves=curves, example=shown)


def read_by_pattern(reading: Tabular, pattern: re.Pattern[str]) -> CurveSet | None:
    """None if no line matches."""
    shown = _tabulate(reading, partial(_by_pattern, pattern))
    return replace(reading.curve_set(), example=shown) if reading.table.row_count else None


def compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        compiled = re.compile(re.sub(r"(?<!\\)\(\?<(?=\w)", "(?P<", pattern))
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(f"--pattern is not a valid regex: {error}. {_EXAMPLE}") from error
    if not compiled.groupindex.keys() - _NOT_VALUES:
        raise UsageError(f"--pattern needs a named group for a value. {_EXAMPLE}")
    return compiled


def _tabulate(reading: Tabular, find: Finder, dialect: Dialect | None = None) -> str | None:
    """Returns the first record, as an example."""
    file, table = reading.source, reading.table
    recent: deque[_Record] = deque(maxlen=RECENT_LINES)
    repeats, shown = 0, None
    for first, text in text_blocks(file, reading.problems):
        *lines, unended = text.split("\n")
        kept = []
        for number, line in enumerate([*lines, unended], first):
            records = _records(number, line, find)
            if number == first + len(lines) and is_cut_line(line, [r.line for r in recent]):
                reading.damage(CUT_SHORT, number)
                break
            for record in records:
                if not record.fields.keys() - _NOT_VALUES:
                    reading.damage("a step's record starts here, but is not whole", number)
                elif "epoch" in record.fields and recent and recent[-1].fields == record.fields:
                    repeats += 1  # the Trainer prints no step by which to collapse them
                else:
                    if dialect and dialect.implied:
                        earlier = (other.fields for other in reversed(recent))
                        record.fields |= dialect.implied(record.fields, earlier)
                    shown = shown or example(number, record.line, record.fields)
                    kept.append(record)
                    recent.append(record)
        table.add_records([record.fields for record in kept], [record.number for record in kept])
    if repeats:
        reading.notes.append(f"{count(repeats, 'line')} repeated the one before, and counted once")
    return shown


def _records(number: int, line: str, find: Finder) -> list[_Record]:
    records = []
    for drawn in line.split("\r"):  # a progress bar redraws its line
        for fields in find(drawn):
            if "rank" not in fields and (rank := _RANK.search(drawn)):
                fields["rank"] = rank[1] or rank[2]
            records.append(_Record(number, drawn, fields))
    return records


def _in_dialect(dialect: Dialect, line: str) -> Iterator[Fields]:
    """Ranks that share a pipe may put several records on one line."""
    start = dialect.start.search(line)
    while start:
        following = dialect.start.search(line, start.end())
        yield dialect.fields(start, line[start.end() : following.start() if following else None])
        start = following


def _by_pattern(pattern: re.Pattern[str], line: str) -> Iterator[Fields]:
    # A pattern written for digits must not hide the steps at which the run diverged.
    matches = list(pattern.finditer(line)) or pattern.finditer(
        _NOT_FINITE.sub(lambda word: "0.".ljust(len(word[0]), "0"), line)
    )
    for match in matches:
        cells = {key: _cell(line, *match.span(key)) for key in pattern.groupindex}
        if any(cell for key, cell in cells.items() if key not in _NOT_VALUES):
            yield {key: cell for key, cell in cells.items() if cell}


def _cell(line: str, start: int, end: int) -> str:
    """A group's text, with the exponent that the pattern may have stopped short of."""
    if start == end:
        return ""
    exponent = _EXPONENT.match(line, end)
    cell = line[start : exponent.end() if exponent else end].rstrip(",;|")
    return cell.replace(",", "") if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", cell) else cell


def _quotes_numbers(file: Location) -> bool:
    """Since version 5 the Trainer prints every value as a string of four significant digits."""
    found = (re.search(r"'loss': (')?", text) for _, text in text_blocks(file, []))
    return next((bool(match[1]) for match in found if match), False)


def _as_printed(curve: Curve, dialect: Dialect, quoted: bool) -> Curve:
    from parity_cli.readers.curves.assembly import as_trainer_loss
    from parity_cli.readers.curves.precision import has_significant

    key = curve.key.rpartition(names.RUN_SEPARATOR)[2]
    if quoted and has_significant(curve.values, _TRAINER_DIGITS):
        curve = replace(curve, precision=Precision("significant", _TRAINER_DIGITS))
    if dialect is TRAINER and key == "loss":
        return as_trainer_loss(curve)
    if dialect is MEGATRON and key.endswith(" loss"):
        return replace(curve, interval_mean=True, keeps_first=True)
    return curve


FORMAT = CurveFormat("console log", _holds, _read)
