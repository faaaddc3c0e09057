"""What the findings of several checks say alike."""

from parity_cli.model.wording import round_up

MEASURE_NOISE = "if the runs may differ by noise, measure a fair limit with --control RUN"
NO_GATE = "measured, but no gate names it"
GET_OVERLAP = (
    "to get overlap, resume from an earlier checkpoint, or let the first run go on for some steps "
    "after it saves"
)
TOO_WIDE = "only with a tolerance so wide that it would hide real faults"
# Relative gaps that rounding reaches. Float32 gets room for its errors to add up.
_FLOAT32, _BFLOAT16 = 1e-5, 2e-2


def one_sided_code(lacking: str) -> str:
    """The code for a tensor that this side lacks, and the other has."""
    return "missing_tensor" if lacking == "candidate" else "extra_tensor"


def could_be_rounding(relative: float) -> bool:
    """Only then is a tolerance suggested: a wider one would pass real faults."""
    return relative <= _BFLOAT16


def gap_size(largest: float, first: float | None = None) -> str:
    """A relative gap in plain words, and what it grew from."""
    words = _size(largest)
    if first is not None and _size(first) != words:
        return f"at first {_size(first)}, later {words}"
    return words


def _size(relative: float) -> str:
    if relative <= _FLOAT32:
        return "the size of float32 rounding"
    if could_be_rounding(relative):
        return "the size of bfloat16 rounding"
    return "beyond both float32 and bfloat16 rounding"


def passing_bounds(*, rtol: float, atol: float, size: float, spelling: str = "--{} {}") -> str:
    """Each sane bound that admits these largest gaps, if any. `size` is as for `gap_size`."""
    # Beside a value near zero, even rounding is a huge relative gap.
    bounds = {"rtol": rtol, "atol": atol} if could_be_rounding(rtol) else {"atol": atol}
    offers = (spelling.format(name, round_up(gap)) for name, gap in bounds.items() if gap > 0)
    return " or ".join(offers) if could_be_rounding(size) else ""
