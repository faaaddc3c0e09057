"""How the lines of another series stand among those of the main one."""

from collections import Counter
from itertools import pairwise

from parity_cli.readers.curves.logs.scan import Row, rank_of
from parity_cli.readers.curves.logs.series import Series


def takes_turns(one: Series, main: Series) -> bool:
    """Whether each main line has one of these, which has no loss and no step of its own."""
    if len(one.rows) != len(main.rows) or one.shape.counters or one.shape.losses:
        return False
    if one.evaluates or main.drawn or main.counting.counter is None:
        return False
    first, second = sorted((one.rows, main.rows), key=lambda rows: rows[0].number)
    lines = [row for both in zip(first, second, strict=True) for row in both]
    return all(a.number < b.number and rank_of(a) == rank_of(b) for a, b in pairwise(lines))


def has_twin_lines(one: Series, main: Series) -> bool:
    """Whether only a title, or an unended line such as `Evaluating...`, makes it an evaluation."""
    ours, theirs = main.shape, one.shape
    keys = tuple(key.removeprefix(f"{theirs.phase}/") for key in theirs.figures)
    if not (theirs.phase and ours.losses) or (keys, theirs.counters) != (
        ours.figures,
        ours.counters,
    ):
        return False
    unended = theirs.label.endswith((f"ing;{ours.label}", f"ing...{ours.label}"))
    return theirs.titled or unended


def gaps_filled(one: Series, main: Series) -> tuple[list[Row], bool]:
    """The rows at steps that the main series skips, and whether it has the step of each other."""
    step_of = main.counting.step
    steps = {step for step in map(step_of, main.rows) if step is not None}
    if len(steps) < 2:
        return [], False
    distances = Counter(later - step for step, later in pairwise(sorted(steps)))
    interval = distances.most_common(1)[0][0]
    filling, tied = [], True
    for row in one.rows:
        step = step_of(row)
        if step is not None and step not in steps and {step - interval, step + interval} <= steps:
            filling.append(row)
        elif step not in steps:
            tied = False
    return filling, tied
