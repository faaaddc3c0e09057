"""Whether a file is a log, and reading it whole."""

from parity_cli.model.curves import CurveSet
from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.readers.curves.dialects import TRAINER, Dialect, dialect_of
from parity_cli.readers.curves.format import Sample, Tabular, plain_name
from parity_cli.readers.curves.lines import OPENING_CHARACTERS, text_blocks
from parity_cli.readers.curves.logs.reader import read_series
from parity_cli.readers.curves.logs.scan import COUNTER_WORDS, NORM_WORD, Scan, rank_of
from parity_cli.readers.curves.logs.series import Series, all_series, longest_counted, main_series
from parity_cli.readers.curves.names import role_rank

_NEVER_LOGS = (".yaml", ".yml", ".toml", ".gin", ".ini", ".cfg", ".json", ".py", ".ipynb")


def has_records(file: Location, text: str) -> bool:
    """Whether the start of a file is that of a log."""
    main = _opening_series(Scan(file), text)
    return bool(dialect_of(text) or (main and main.shape.losses and len(main.rows) > 2))


def _opening_series(scan: Scan, text: str) -> Series | None:
    scan.feed(1, text[: text.find("\n", OPENING_CHARACTERS) + 1 or None])
    return main_series(all_series(scan.rows))


def holds_records(sample: Sample) -> bool:
    """Any amount of other output may precede the first record."""
    if sample.binary:
        return False
    problems: list[EvidenceError] = []
    scan = None if plain_name(sample.file).endswith(_NEVER_LOGS) else Scan(sample.file)
    if scan and _opening_series(Scan(sample.file), sample.text):
        return True
    for blocks, (first, text) in enumerate(text_blocks(sample.file, problems), 1):
        if dialect_of(text) or TRAINER.start.search(text):
            return True
        if scan:
            scan.feed(first, text)
            if blocks.bit_count() == 1 and main_series(all_series(scan.rows)):
                return True
    if problems:
        raise problems[0]
    if scan is None:
        return False
    main = main_series(all_series(scan.rows))
    return bool(main or _opening_series(Scan(sample.file, COUNTER_WORDS), sample.text))


def read_records(reading: Tabular) -> CurveSet | Dialect:
    """The curves, or the dialect that must read them."""
    scan, problems, examples = Scan(reading.source), list[EvidenceError](), ""
    for first, text in text_blocks(reading.source, problems):
        scan.feed(first, text)
        examples = "\n".join(scan.examples.values())
        if dialect := dialect_of(examples):
            return dialect
    like_trainer = TRAINER.start.search(examples)
    every = all_series(scan.rows)
    main = main_series(every)
    if like_trainer and not (main and main.shape.losses and not main.shape.aside):
        return TRAINER
    if main is None:
        return read_any_figures(reading) or reading.finish([])
    reading.problems += problems
    return read_series(reading, scan, every, main)


def read_any_figures(reading: Tabular) -> CurveSet | None:
    """A log in which no name is known, for --metric to choose from. None if nothing counts."""
    if plain_name(reading.source).endswith(_NEVER_LOGS):
        return None
    scan = Scan(reading.source, COUNTER_WORDS)
    for first, text in text_blocks(reading.source, reading.problems):
        scan.feed(first, text)
    every = all_series(scan.rows)
    main = main_series(every) or longest_counted(every)
    return read_series(reading, scan, every, main) if main else None


def add_gradient_norms(reading: Tabular) -> None:
    """Where a dialect's lines have none, a callback may print it. Such lines pair by order."""
    scan = Scan(reading.source, (NORM_WORD,))
    for first, text in text_blocks(reading.source, []):
        scan.feed(first, text)
    norms = (one for one in all_series(scan.rows) if one.shape.has_gradient_norm and not one.drawn)
    longest = max(norms, key=lambda one: len(one.rows), default=None)
    if longest is None or len({row.cells for row in longest.rows}) < 3:  # a setting or a warning
        return
    key = next(key for key in longest.shape.figures if role_rank("grad_norm", key) == 0)
    records = [
        {key: row.own(key)} | ({"rank": rank} if (rank := rank_of(row)) else {})
        for row in longest.rows
    ]
    reading.table.add_records(records, [row.number for row in longest.rows])
