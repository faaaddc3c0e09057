"""What the findings of several checks say alike."""

import math

from parity_cli.model.wording import round_up

MEASURE_NOISE = "if the runs may differ by noise, measure a fair limit with --control RUN"
NO_GATE = "measured, but no gate names it"


def one_sided_code(lacking: str) -> str:
    """The code for a tensor that this side lacks, and the other has."""
    return "missing_tensor" if lacking == "candidate" else "extra_tensor"


def passing_bounds(*, rtol: float, atol: float, spelling: str = "--{} {}") -> str:
    """Either bound that admits these largest gaps; empty if neither could."""
    bounds = {"rtol": rtol, "atol": atol}
    return " or ".join(
        spelling.format(name, round_up(gap)) for name, gap in bounds.items() if 0 < gap < math.inf
    )
