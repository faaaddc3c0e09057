"""Numbers as stored records hold them, and their ratios."""

import math
from typing import Annotated

from msgspec import Meta

# The bounds refuse infinity and NaN.
Finite = Annotated[float, Meta(ge=-1.7e308, le=1.7e308)]
Magnitude = Annotated[float, Meta(ge=0, le=1.7e308)]


def relative_to(error: float, scale: float) -> float:
    """An error over a norm or a limit. Any error is infinitely far over a zero."""
    if not scale:
        return math.inf if error else 0.0
    return error / scale
