"""The lines of a log as series, and which of them is the training loss."""

import re
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from math import gcd

from parity_cli.readers.curves.logs import vocabulary
from parity_cli.readers.curves.logs.counting import Counting, counting_of
from parity_cli.readers.curves.logs.layout import Shape, total_of
from parity_cli.readers.curves.logs.scan import Row, rank_of
from parity_cli.readers.curves.logs.vocabulary import BAR, EPOCH, RANK

_STRAY = 20  # a series this many times shorter than another is not the log's subject
_ENOUGH_WITHOUT_STEPS = 3
_NOT_FINITE = re.compile(r"[-+]?(nan|inf)", re.IGNORECASE)
_RESULT = re.compile(r"loss(?!.?scal)|acc|ppl|bpb|reward|^tel$", re.IGNORECASE)


@dataclass(eq=False)
class Series:
    """Lines of one meaning, in order."""

    shape: Shape  # the most common
    rows: list[Row]
    announced: bool = False  # only a title sets them apart from the lines of training

    @cached_property
    def counting(self) -> Counting:
        return counting_of(self.rows)

    @property
    def drawn(self) -> bool:
        return BAR in self.shape.counters

    @property
    def of_micro_batches(self) -> bool:
        return "micro" in (self.counting.counter or "")

    @property
    def evaluates(self) -> bool:
        return self.announced or any(map(vocabulary.evaluates, self.shape.figures))

    def losses(self) -> list[tuple[str | None, ...]]:
        return list(map(_losses, self.rows))


def all_series(rows: Mapping[Shape, list[Row]]) -> list[Series]:
    """One print statement may vary, as with a field that only some lines have."""
    kinds: dict[tuple[object, ...], list[Shape]] = defaultdict(list)
    for shape in sorted(rows, key=lambda shape: -len(rows[shape])):
        counters = tuple(name for name in shape.counters if name != RANK)
        kind = counters, shape.losses or shape.figures, shape.keras
        plain = kinds.get((*kind, False)) if shape.aside else None
        aside = shape.aside and not (plain and _fills_gaps(rows[plain[0]], rows[shape]))
        kinds[(*kind, aside)].append(shape)
    found = []
    for main, *others in kinds.values():
        joined = list(rows[main])
        for shape in others:
            if not main.losses or BAR in main.counters or _continues(rows[main], rows[shape]):
                joined += rows[shape]
            else:
                found.append(Series(shape, _counted_once(rows[shape])))
        joined.sort(key=lambda row: row.number if others else 0)
        if BAR in main.counters:
            joined = _in_order_drawn(joined, main)
        elif any(row.titled for row in joined):
            kept = _without_evaluations(joined)
            lines = {row.number for row in kept}
            found.append(Series(main, [r for r in joined if r.number not in lines], announced=True))
            joined = kept
        found.append(Series(main, _counted_once(joined)))
    return sorted((one for one in found if one.rows), key=lambda one: one.rows[0].number)


def main_series(every: list[Series]) -> Series | None:
    """That of the training loss; or in a log with none, of another result."""
    losses = [one for one in every if one.shape.losses and not one.announced and _is_a_curve(one)]
    most = max((len(one.rows) for one in losses if not one.drawn), default=0)

    def merit(one: Series) -> tuple[int, ...]:
        fineness = one.counting.fineness
        return (
            len(one.rows) > 1 and _STRAY * len(one.rows) >= most,
            not one.shape.aside,
            fineness > 0 and not one.drawn,  # what a bar shows depends on the clock
            fineness,
            not one.evaluates,
            not one.of_micro_batches,
            -(one.shape.loss_rank or 0),
            len(one.rows),
        )

    results = (one for one in every if any(map(_is_a_result, one.shape.figures)))
    return max(losses, key=merit, default=None) or longest_counted(list(results), least=2)


def longest_counted(every: list[Series], least: int = _ENOUGH_WITHOUT_STEPS) -> Series | None:
    long = (one for one in every if len(one.rows) >= least and one.shape.figures)
    counted = (one for one in long if one.counting.fineness)
    return max(counted, key=lambda one: len(one.rows), default=None)


def is_lesser(one: Series, main: Series) -> bool:
    """Whether a second series with a loss only sums up the main one, or remarks on it."""
    if one.shape.aside > main.shape.aside or one.evaluates > main.evaluates:
        return True
    if one.of_micro_batches > main.of_micro_batches:
        return True
    among = (
        one.rows[0].number <= main.rows[-1].number and one.rows[-1].number >= main.rows[0].number
    )
    # Many lines that all come before or after it are another stage of the run.
    beside = among or len(one.rows) < _ENOUGH_WITHOUT_STEPS or not _is_a_curve(one)
    if one.drawn != main.drawn or (beside and one.counting.fineness != main.counting.fineness):
        return True
    sparse = 2 * len(one.rows) <= len(main.rows) and among
    return sparse or len(one.rows) == 1 < len(main.rows) or one.losses() == main.losses()


def _is_a_result(key: str) -> bool:
    return bool(_RESULT.search(key)) or vocabulary.may_be_loss(key)


def _is_a_curve(one: Series) -> bool:
    """As opposed to settings, or source code."""
    if one.counting.counter and len(one.rows) > 1:
        return True
    measured = {cell for cells in one.losses() for cell in cells if not (cell or "0").isdecimal()}
    counter = one.counting.counter
    if counter:
        return bool(measured and one.rows[0].own(counter)) and not counter.endswith("s")
    return len(one.rows) >= _ENOUGH_WITHOUT_STEPS and len(measured) > 1


def _losses(row: Row) -> tuple[str | None, ...]:
    return tuple(map(row.own, row.shape.losses))


def has_diverged(row: Row) -> bool:
    return any(_NOT_FINITE.match(cell or "") for cell in _losses(row))


def _place(row: Row) -> list[float]:
    counters = row.shape.steps or (row.heading.shape.steps if row.heading else [])
    return [float(row.counter(name) or 0) for name in (EPOCH, *counters[:1])]


def _fills_gaps(main: list[Row], rows: list[Row]) -> bool:
    """Whether these are the only lines of their steps, with a remark such as `New best!` first."""
    ours, theirs = main[0].shape, rows[0].shape
    if not (ours.counters and ours.figures == theirs.figures and theirs.label.endswith(ours.label)):
        return False
    return {tuple(_place(row)) for row in rows}.isdisjoint(tuple(_place(row)) for row in main)


def _continues(main: list[Row], rows: list[Row]) -> bool:
    """Whether lines of another shape are steps of the main series: each lies between its own."""
    ours, theirs = main[0].shape, rows[0].shape
    if ours.label != theirs.label and ours.figures != theirs.figures:
        return False
    if not ours.steps and any(_place(a) == _place(b) for a, b in pairwise(main[:10])):
        twice = list(map(_losses, main[: len(rows) + 1])) == list(map(_losses, rows))
        return ours.label == theirs.label and not twice  # nothing counts them
    for row in rows:
        at = bisect(main, row.number, key=lambda other: other.number)
        before, after = main[max(at - 1, 0) : at], main[at : at + 1]
        if tied := [other for other in before + after if _place(other) == _place(row)]:
            if not any(_losses(o) == _losses(row) or rank_of(o) != rank_of(row) for o in tied):
                return False
            continue
        places = list(map(_place, [*before, row, *after]))
        restarted = len(places) == 3 and places[0] >= places[2]
        if places != sorted(places) and not restarted:
            return False
    return True


def _without_evaluations(rows: list[Row]) -> list[Row]:
    """One statement may print both. Then a title announces the evaluation, the counter goes back
    within the epoch, and later it takes up where it was."""
    kept: list[Row] = []
    aside: list[Row] = []
    returned = False
    for row in rows:
        here, last = _place(row), _place(kept[-1]) if kept else None
        if last and aside and here >= last:
            replayed = here == last  # as after a restart
            kept += aside if replayed else []
            aside, returned = [], returned or not replayed
        if aside or (last and row.titled and here[0] == last[0] and here < last):
            aside.append(row)
        else:
            kept.append(row)
    return kept if returned else rows


def _counted_once(rows: list[Row]) -> list[Row]:
    """Where every line was printed twice. Some equal lines may well be steps with equal values."""
    runs = [len(list(run)) for _, run in groupby(rows, lambda row: (row.cells, row.epoch))]
    if gcd(*runs) == 1:
        return rows
    headed = len({id(row.heading and row.heading.cells) for row in rows}) > len(runs)
    return rows[:: gcd(*runs)] if rows and not headed else rows


def _in_order_drawn(rows: list[Row], shape: Shape) -> list[Row]:
    return list(_last_of_epochs(rows) if shape.keras else _first_showings(rows))


def _first_showings(rows: list[Row]) -> Iterator[Row]:
    """A bar is redrawn with its old values until new ones are set."""
    shown: dict[str | None, object] = {}
    for row in rows:
        keys = row.shape.losses or row.shape.figures
        values = [row.own(key) for key in (*keys, *filter(vocabulary.is_step, row.shape.steps))]
        if shown.get(rank_of(row)) != values:
            shown[rank_of(row)] = values
            yield row


def _last_of_epochs(rows: list[Row]) -> Iterator[Row]:
    """Keras shows means since the epoch began, and `evaluate` draws the same bar."""
    total = total_of(BAR)
    ends = [row for row in rows if row.own(BAR) == row.own(total) or has_diverged(row)]
    usual = [length for length, _ in Counter(row.own(total) for row in ends).most_common(1)]
    for _, epoch in groupby((r for r in ends if r.own(total) in usual), lambda row: row.epoch):
        yield max(epoch, key=lambda row: len(row.cells))
