"""Numbers, lists and long texts as they appear in messages."""

import math
import re
from collections.abc import Sequence


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def apart(first: float, second: float, digits: int = 6) -> tuple[str, str]:
    """Two numbers with enough digits that unequal ones never look equal."""
    while True:
        shown = f"{first:.{digits}g}", f"{second:.{digits}g}"
        if shown[0] != shown[1] or first == second or digits >= 17:
            return shown
        digits += 1


def round_up(bound: float) -> str:
    """A short bound that is not below `bound`, so that pasting it does pass."""
    if bound <= 0 or not math.isfinite(bound):
        return f"{bound:g}"
    mantissa, exponent = f"{bound:.1e}".split("e")
    if float(f"{mantissa}e{exponent}") <= bound:
        mantissa = f"{float(mantissa) + 0.1:.1f}"
    return f"{float(f'{mantissa}e{exponent}'):.2g}"


def some(items: Sequence[object], most: int = 5) -> str:
    shown = ", ".join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def clipped(text: str, most: int = 2_000) -> str:
    """`text`, cut where it is so long that it would crowd out the rest of a report."""
    return text if len(text) <= most else text[:most] + "…"


def without_addresses(text: str) -> str:
    """What Python printed, without the memory addresses that differ from run to run."""
    return re.sub(r" at 0x[0-9a-f]+", "", text)
