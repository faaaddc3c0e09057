"""How finely a whole column was stored.

Too coarse an answer would let a real difference pass, so every doubt ends in "exact".
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cache

import numpy as np
from numpy.typing import NDArray

from parity_cli.model.curves import EXACT, Precision
from parity_cli.model.run_curves import Values

_WITNESSES = 3  # distinct values that must use the last digit
_WITNESSES_OF_FEW_DIGITS = 10
_TELLING_DIGITS = 3  # fewer significant digits look chosen, not rounded
_SAMPLE = 256
_FLOAT64_DIGITS = 15
_FLOAT32_DIGITS = 7
_PRINTED = re.compile(r"\s*[-+]?(\d+)\.(\d+)([eE][-+]?\d+)?\s*")
_NOT_FINITE = re.compile(r"\s*[-+]?(nan|inf|infinity)\s*", re.IGNORECASE)


@dataclass
class Printing:
    """Watches a column's text for one format, such as `%.4f` or `%.6E`, in every cell."""

    shapes: set[Precision] = field(default_factory=set)
    cells: int = 0
    padded: bool = False  # a final zero that only a fixed format would print
    longest: int = 0  # in significant digits

    def watch(self, cells: Iterable[object]) -> None:
        for cell in cells:
            if len(self.shapes) > 1 or EXACT in self.shapes:
                return
            if not isinstance(cell, str):  # its text is lost
                self.shapes.add(EXACT)
            elif match := _PRINTED.fullmatch(cell):
                whole, fraction, exponent = match.groups()
                self.shapes.add(_shape(len(whole), len(fraction), bool(exponent)))
                self.padded |= len(fraction) > 1 and fraction.endswith("0")
                self.longest = max(self.longest, len((whole + fraction).lstrip("0")))
                self.cells += 1
            elif not _NOT_FINITE.fullmatch(cell):
                self.shapes.add(EXACT)

    def precision(self, fixed_format: bool) -> Precision | None:
        """`fixed_format` says that the writer is known to print a fixed number of digits."""
        if len(self.shapes) != 1:
            return None
        (shape,) = self.shapes
        # A lone `0.0001` may be `%g`, even from a writer that prints its loss with `%f`.
        declared = fixed_format and (self.padded or self.longest >= _TELLING_DIGITS)
        shown = self.padded and self.cells >= _WITNESSES
        return shape if shape.digits > 1 and (declared or shown) else None


@cache
def _shape(whole: int, fraction: int, exponent: bool) -> Precision:
    return (
        Precision("significant", whole + fraction) if exponent else Precision("decimals", fraction)
    )


def rounded_or_inferred(values: Values, decimals: int) -> Precision:
    """For a format that rounds to `decimals` in some versions, and not in others."""
    if has_decimals(values, decimals):
        return Precision("decimals", decimals)
    return infer_precision(values)


def has_decimals(values: Values, decimals: int) -> bool:
    fractional = _fractional(values)
    return bool(np.all(np.round(fractional, decimals) == fractional))


def has_significant(values: Values, digits: int) -> bool:
    finite = values[np.isfinite(values)].tolist()
    return all(float(f"{value:.{digits}g}") == value for value in finite)


def infer_precision(values: Values) -> Precision:
    """The rounding that all the values show, if they are too many to show it by chance."""
    distinct = np.unique(values[np.isfinite(values) & (values != 0)])
    if len(_fractional(distinct)) < _WITNESSES:
        return EXACT
    with np.errstate(over="ignore"):
        narrow = distinct.astype(np.float32)
    if np.array_equal(narrow, distinct):
        # Halves and quarters are float32 values too, but leave its last bits unused.
        witnesses = np.count_nonzero(narrow.view(np.uint32) & 0xFF)
        return Precision("float32", inferred=True) if witnesses >= _WITNESSES else EXACT
    sample = distinct[:: -(-len(distinct) // _SAMPLE)].tolist()
    numbers = [Decimal(repr(value)).normalize().as_tuple() for value in sample]
    significant = [len(number.digits) for number in numbers]
    if max(significant) > _FLOAT64_DIGITS or _is_evenly_spaced(distinct):
        return EXACT
    long = sum(digits > _FLOAT32_DIGITS for digits in significant)
    if long >= _WITNESSES and np.array_equal(shortest_decimals(narrow), distinct):
        return Precision("float32", inferred=True)
    return _digits_shown(distinct, [-int(number.exponent) for number in numbers], significant)


def shortest_decimals(values: NDArray[np.float32]) -> Values:
    """The numbers that float32 values print as."""
    return values.astype(str).astype(np.float64)


def _digits_shown(distinct: Values, decimals: list[int], significant: list[int]) -> Precision:
    most_decimals, most_significant = max(decimals), max(significant)
    by_decimals, by_significant = decimals.count(most_decimals), significant.count(most_significant)
    few_digits = most_decimals < _TELLING_DIGITS or most_significant == _TELLING_DIGITS
    needed = max(_WITNESSES_OF_FEW_DIGITS if few_digits else _WITNESSES, len(decimals) / 2)
    too_short = most_decimals < 2 or most_significant < _TELLING_DIGITS
    if too_short or max(by_decimals, by_significant) < needed:
        return EXACT
    if by_decimals >= by_significant:
        fits = most_decimals <= _FLOAT64_DIGITS and has_decimals(distinct, most_decimals)
        return Precision("decimals", most_decimals, inferred=True) if fits else EXACT
    fits = has_significant(distinct, most_significant)
    return Precision("significant", most_significant, inferred=True) if fits else EXACT


def _fractional(values: Values) -> Values:
    finite = values[np.isfinite(values)]
    return finite[np.flatnonzero(finite != np.floor(finite))]


def _is_evenly_spaced(distinct: Values) -> bool:
    """Such values were chosen, as a schedule's are, and so were never rounded."""
    with np.errstate(all="ignore"):
        gaps = np.diff(distinct)
        return bool(np.allclose(gaps, gaps[0], rtol=1e-6, atol=0))
