"""Which counter of a series of lines is the step."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from parity_cli.model.steps import LARGEST_STEP
from parity_cli.readers.curves.logs import vocabulary
from parity_cli.readers.curves.logs.layout import total_of
from parity_cli.readers.curves.logs.scan import Row, rank_of
from parity_cli.readers.curves.logs.vocabulary import BAR, BARE, EPOCH, LEAD

_WITHIN_EPOCH = 1e-9  # orders the rows of an epoch whose length is not known
_CLOCK = 10**9  # a bare number this large is a time


@dataclass(frozen=True)
class Counting:
    counter: str | None = None  # None: nothing counts the rows
    restarts: bool = False  # in each epoch
    first_epoch: int | None = None
    length: int = 0  # of an epoch, where the counter restarts and the log tells it
    before_headings: int | None = None  # the epoch of rows that precede the first line with one

    @property
    def fineness(self) -> int:
        return 0 if self.counter is None else 1 if self.counter == EPOCH else 2

    def step(self, row: Row) -> int | None:
        count = whole(row.counter(self.counter)) if self.counter else None
        if count is None or not self.restarts:
            return count
        epoch = whole(row.counter(EPOCH))
        epoch = self.before_headings if epoch is None else epoch
        if epoch is None or not self.length:
            return None
        return (epoch - (self.first_epoch or 0)) * self.length + count

    def epoch(self, row: Row) -> float | None:
        cell = row.counter(EPOCH)
        epoch = self.before_headings if cell is None else float(cell)
        if epoch is None or not self.restarts or self.length:
            return epoch
        return epoch + (whole(row.counter(self.counter or "")) or 0) * _WITHIN_EPOCH

    def note(self) -> str | None:
        if self.counter == EPOCH:
            return "steps are epochs, since no step was logged"
        if self.restarts and not self.length:
            return f"its {self.counter} starts again in each epoch, whose length is not logged"
        if self.restarts:
            epoch = f"(epoch - {self.first_epoch})" if self.first_epoch else "epoch"
            step = f"{epoch} * {self.length} + {self.counter}"
            return f"its {self.counter} starts again in each epoch, so the step is {step}"
        if self.counter == BAR:
            return "the step is the progress bar's count when it first showed the value"
        if self.counter and not vocabulary.is_step(self.counter):
            return f"the step is its {self.counter}, since no step was logged"
        return None


def whole(cell: str | None) -> int | None:
    if cell is None:
        return None
    number = float(cell)
    return int(number) if number.is_integer() and number <= LARGEST_STEP else None


def counting_of(rows: Sequence[Row]) -> Counting:
    """A counter that rises through the run, else one that rises in each epoch, else the epoch."""
    ranks = defaultdict(list)
    for row in rows:
        ranks[rank_of(row)].append(row)
    own = max(ranks.values(), key=len)
    shape, heading = own[0].shape, own[0].heading
    counters = shape.steps or (heading.shape.steps if heading else [])
    # Where the first row's heading is unlike the next, the steps may follow their figures.
    if len({row.heading.shape.label for row in own[:2] if row.heading}) > 1:
        counters = []
    if shape.keras:  # its figures are means since the epoch began
        counters = []
    found = []
    for name in counters:
        if counting := _counted_by(name, own):
            if not counting.restarts and not vocabulary.is_unnamed(name):
                return counting
            found.append(counting)
    if found:
        return found[0]
    # Lines may have been sorted or joined. `steps` that go up and down are more likely a length.
    for name in filter(vocabulary.is_step, counters):
        if not name.endswith("s") and (shuffled := _counted_by(name, own, any_order=True)):
            return shuffled
    epochs = [whole(row.counter(EPOCH)) for row in own]
    if None not in epochs and not any(_ties(own, epochs)):
        return Counting(EPOCH)
    return Counting()


def _ties(rows: Sequence[Row], counts: Sequence[object]) -> Iterator[bool]:
    """For each row, whether it has other figures than the last at the same count."""
    for (row, count), (other, next_count) in pairwise(zip(rows, counts, strict=True)):
        yield count == next_count and row.cells != other.cells


def _counted_by(name: str, rows: Sequence[Row], *, any_order: bool = False) -> Counting | None:
    cells = [row.counter(name) for row in rows]
    counts = [count for count in map(whole, cells) if count is not None]
    if len(counts) < len(rows):
        return None
    epochs = [whole(row.counter(EPOCH)) for row in rows]
    known = [epoch for epoch in epochs if epoch is not None]
    before = known[0] - 1 if known and epochs[0] is None else None
    places = [(before or 0) if epoch is None else epoch for epoch in epochs]
    moves = list(pairwise(zip(places, counts, strict=True)))
    restarts = any(later[0] > one[0] and later[1] < one[1] for one, later in moves)
    # Unlabelled ranks may share a step. A heading, a bare number or a rounded `1K` may not.
    doubtful = vocabulary.is_unnamed(name) and not rows[0].counter(total_of(name)) and name != BAR
    inexact = (
        name == BAR or doubtful or not rows[0].own(name) or any("e" in (c or "") for c in cells)
    )
    if inexact and any(_ties(rows, list(zip(places, counts, strict=True)))):
        return None
    if name in (BAR, LEAD) and any(later < one for one, later in moves):
        return None
    if restarts:
        first = min(places[0], 1)
        length = _length(name, rows, counts, places)
        rises = _rises(list(zip(places, counts, strict=True)))
        return Counting(name, True, first, length, before) if rises else None
    if len(set(counts)) == 1:
        alone = len({row.cells for row in rows}) == 1 and vocabulary.is_step(name)
        return Counting(name) if alone else None
    if not (any_order or _rises([(0, count) for count in counts])) or (
        doubtful and not _is_regular(counts, name)
    ):
        return None
    return Counting(name, first_epoch=known[0] if len(set(known)) == 1 else None)


def _rises(counts: Sequence[tuple[int, int]]) -> bool:
    """Restarts and slow ranks repeat counts, but each new one is nearly always the highest."""
    fresh = list(dict.fromkeys(counts))
    return 8 * sum(later < one for one, later in pairwise(fresh)) < len(fresh)


def _is_regular(counts: Sequence[int], name: str) -> bool:
    distances = Counter(later - one for one, later in pairwise(dict.fromkeys(counts)))
    # A few numbers that take turns are ranks.
    in_turns = name == BARE and 2 * len(set(counts)) < len(counts) and min(counts) == 0
    return 2 * max(distances.values()) > distances.total() and counts[0] < _CLOCK and not in_turns


def _length(name: str, rows: Sequence[Row], counts: Sequence[int], epochs: Sequence[int]) -> int:
    """The total beside the counter; or where every step is logged, how far it gets."""
    distances = [later - one for one, later in pairwise(counts) if later > one]
    interval = max(distances, default=max(counts))
    totals = {whole(row.counter(total_of(name))) for row in rows}
    total = totals.pop() if len(totals) == 1 else None
    if total and total - interval - 1 <= max(counts) <= total:
        return total
    ends = dict(zip(epochs, counts, strict=True))
    finished = set(list(ends.values())[:-1])
    if interval == 1 and finished == {max(counts)} and min(counts) <= 1:
        return max(counts) - min(counts) + 1
    return 0
