"""Names that differ only in their layer or expert numbers, and the rule that pairs two families."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

from parity_cli.model.names import in_natural_order
from parity_cli.terms.maps.templates import placeholder

Family = tuple[str, ...]  # the text around the numbers
Numbers = tuple[int, ...]
Row = tuple[Numbers, ...]  # of each name of a binding

# A name's first number counts something, and so does one that stands alone. A later one that ends
# a word, as in `w1` or `fc2`, names a role, unless the word tells otherwise.
_NUMBER = re.compile(r"(?<!\d)(\d{1,9})(?![A-Za-z\d])")
_ROLE = re.compile(r"[A-Za-z](?<![Ll]ayer)(?<![Bb]lock)(?<![Ee]xpert)(?<!weight)\Z")
_SYNONYMS = {"scale": "weight", "gamma": "weight", "kernel": "weight", "beta": "bias"}
_LATER_IN_A_LAYER = re.compile(r"post|after|mid|ff|mlp|feed|out")
_VARIABLES = "nmklijabcdfgh"


@lru_cache(maxsize=4096)
def _shared(family: Family) -> Family:
    """One copy serves all of its members."""
    return family


def parsed(name: str) -> tuple[Family, Numbers]:
    pieces = _NUMBER.split(name)
    family = pieces[:1]
    numbers: list[int] = []
    for digits, after in zip(pieces[1::2], pieces[2::2], strict=True):
        if numbers and family[-1][-1:].isalpha() and _ROLE.search(family[-1]):
            family[-1] += digits + after
        else:
            family.append(after)
            numbers.append(int(digits))
    return _shared(tuple(family)), tuple(numbers)


def by_role(name: str) -> tuple[object, ...]:
    """A sort key under which the equal tensors of two differently named modules line up."""
    module, _, last = name.rpartition(".")
    later = _LATER_IN_A_LAYER.search(module) is not None
    return _SYNONYMS.get(last, last), parsed(name)[1][:1], later, in_natural_order(module)


def are_shuffled(partners: Sequence[tuple[Family, Numbers]]) -> bool:
    """Whether tensors, as serial numbers list them, keep together neither by layer nor by role."""
    if len({family for family, numbers in partners if numbers}) < 3:
        return False
    together = sum(a[0] == b[0] or a[1][:1] == b[1][:1] for a, b in pairwise(partners))
    # In order, half or more keep together. A short list can come near that by chance.
    return together < min(0.7 * len(partners) - 3, 0.45 * len(partners) + 1.5)


def templates_for(
    families: Sequence[Family], rows: Sequence[Row], share: float
) -> list[str] | None:
    """One template for each family, such that at least `share` of the rows follow them."""
    for lead in dict.fromkeys((0, len(families) - 1)):
        if len(rows[0][lead]) <= len(_VARIABLES) and (slots := _slots(rows, lead, share)):
            return [
                "".join(text + slot for text, slot in zip(family, (*own, ""), strict=True))
                for family, own in zip(families, slots, strict=True)
            ]
    return None


def _slots(rows: Sequence[Row], lead: int, share: float) -> list[list[str]] | None:
    """Every name's numbers, as constants or as rising functions of the lead name's."""
    columns = [list(zip(*(row[at] for row in rows), strict=True)) for at in range(len(rows[0]))]
    needed = share * len(rows)
    commonest = [[Counter(column).most_common(1)[0] for column in name] for name in columns]
    slots = [[str(value) for value, _ in name] for name in commonest]
    used: list[set[int]] = [set() for _ in columns]
    others = [at for at in range(len(columns)) if at != lead]
    for position, counter in enumerate(columns[lead]):
        lines = {}
        for at in others:
            free = [place for place in range(len(columns[at])) if place not in used[at]]
            fits = {
                place: _line(counter, columns[at][place], first=position == place == 0)
                for place in free
            }
            best = max(fits, key=lambda place: fits[place][0], default=None)
            if best is not None and fits[best][0] >= max(needed, commonest[at][best][1]):
                lines[at] = best, fits[best][1:]
        if len(lines) == len(others):
            for at, (place, line) in {**lines, lead: (position, (1, 0))}.items():
                slots[at][place] = placeholder(_VARIABLES[position], *line)
                used[at].add(place)
    constants = (
        times
        for name, taken in zip(commonest, used, strict=True)
        for place, (_, times) in enumerate(name)
        if place not in taken
    )
    return slots if all(times >= needed for times in constants) else None


def _line(xs: Numbers, ys: Numbers, *, first: bool) -> tuple[int, int, int]:
    """How many points lie on the commonest rising line, its slope and its offset.

    A single point suggests a line only between equal numbers, or the first ones of both names.
    """
    points = sorted(set(zip(xs, ys, strict=True)))
    if points[0][0] == points[-1][0]:
        x, y = points[0]
        return (len(xs) if len(points) == 1 and (first or x == y) else 0), 1, y - x
    steps = [(after[1] - before[1], after[0] - before[0]) for before, after in pairwise(points)]
    slopes = Counter(up // on for up, on in steps if on and up > 0 and not up % on)
    best = (0, 1, 0)
    for slope in dict.fromkeys([1, *(slope for slope, _ in slopes.most_common(1))]):
        offset, times = Counter(y - slope * x for x, y in zip(xs, ys, strict=True)).most_common(1)[
            0
        ]
        best = max(best, (times, slope, offset), key=lambda line: line[0])
    return best
