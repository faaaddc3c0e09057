"""Steps that were logged more than once: side by side, or after the counter went back."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from parity_cli.model.curves import Curve, Pass
from parity_cli.model.run_curves import Steps, Values


def pass_rows(steps: Steps, restarts: Sequence[int] = ()) -> list[Steps]:
    """The rows that each return of the counter replaced, and last those that stand.

    `restarts` are rows at which another process is known to have taken over. Without one, a step
    that follows itself is a further value of that step, as of a rank or a micro-batch.
    """
    again = [row for row in restarts if 0 < row < len(steps) and steps[row] == steps[row - 1]]
    returns = sorted({*(np.flatnonzero(steps[1:] < steps[:-1]) + 1).tolist(), *again})
    if not returns or (not again and _is_only_unsorted(steps, len(returns))):
        return [np.argsort(steps, kind="stable")]
    passes: list[Steps] = []
    standing = [np.arange(returns[0])]
    for start, end in pairwise([*returns, len(steps)]):
        replaced = []
        while standing and steps[standing[-1][-1]] >= steps[start]:
            rows = standing.pop()
            cut = int(steps[rows[0] : rows[-1] + 1].searchsorted(steps[start]))
            replaced.append(rows[cut:])
            if cut:
                standing.append(rows[:cut])
        passes.append(np.concatenate(replaced[::-1]))
        standing.append(np.arange(start, end))
    return [*passes, np.concatenate(standing)]


def _is_only_unsorted(steps: Steps, returns: int) -> bool:
    """As shuffled rows are, and the lines of ranks that overtake each other."""
    in_a_row = np.diff(np.flatnonzero(np.diff(steps)), prepend=-1, append=len(steps) - 1)
    counts = np.unique(steps, return_counts=True)[1]
    if len(counts) == len(in_a_row) or counts.max() <= np.median(in_a_row):
        return True
    return returns > 2 and 3 * returns > len(in_a_row)


def as_pass(steps: Steps, values: Values) -> Pass:
    """Equal repeats count once."""
    order = np.lexsort((values, steps))
    steps, values = steps[order], values[order]
    fresh = np.ones(len(steps), bool)
    fresh[1:] = (steps[1:] != steps[:-1]) | ~((values[1:] == values[:-1]) | np.isnan(values[:-1]))
    return Pass(steps[fresh], values[fresh])


def has_several(curve: Curve) -> bool:
    """Whether a step has several values within one pass."""
    return any(not np.diff(one.steps).all() for one in curve.passes)


def worth_keeping(passes: Iterable[Pass]) -> tuple[Pass, ...]:
    """None, where one value for each step tells it all."""
    found = tuple(passes)
    return found if len(found) > 1 or not np.diff(found[0].steps).all() else ()
