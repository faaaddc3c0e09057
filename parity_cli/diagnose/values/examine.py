"""Putting one pair of tensors to every test of its own values, and wording the answer."""

from collections.abc import Iterable, Iterator
from statistics import median_low
from typing import TypeVar

from parity_cli.diagnose.guard import optional
from parity_cli.diagnose.values.cast import cast
from parity_cli.diagnose.values.fit import FAINT
from parity_cli.diagnose.values.rearranged import rearranged
from parity_cli.diagnose.values.scaled_or_offset import affine
from parity_cli.diagnose.values.suspect import Explanation, Suspect
from parity_cli.diagnose.values.zeroed_or_localized import region
from parity_cli.model.place import Place
from parity_cli.model.report import Cause

_UNRELATED = 0.7
_JUMP, _SMALLEST_JUMP = 10, 1e-3

Item = TypeVar("Item")


def examine(suspect: Suspect) -> Explanation | None:
    """The most specific explanation that holds."""
    tests = [rearranged]
    if suspect.whole is not None:
        # The measurement says all there is to say of these, so nothing is read.
        plain = suspect.whole.unmatched or suspect.whole.differing == 1 < suspect.whole.elements
        tests = [region] if plain else [cast, rearranged, region, affine]
    for test in tests:
        with optional():
            if found := test(suspect):
                return found
    return None


def background_of(errors: list[float]) -> float:
    """The usual relative error of some tensors; zero unless most of them have one."""
    noisy = [error for error in errors if 0 < error < _UNRELATED]
    return median_low(noisy) if noisy and 2 * len(noisy) >= len(errors) else 0.0


def onsets(errors: Iterable[tuple[Item, float]]) -> Iterator[Item]:
    """The first of some differing tensors in order of time, and one more if that is faint.

    Without a tolerance the first difference is mere rounding. The fault is where the error jumps.
    """
    level = None
    for item, error in errors:
        if level is None or error > max(_JUMP * level, _SMALLEST_JUMP):
            yield item
        level = max(error, level or 0.0)
        if not level < FAINT:
            return


def as_cause(
    found: Explanation,
    place: Place,
    *,
    fitting: int = 1,
    among: int = 1,
    kind: str = "tensor",
    rule: str | None = None,
) -> Cause:
    """The explanation holds for `fitting` of the `among` tensors of that kind."""
    subject = place.name if kind == "tensor" else f"the {kind} of {place.name}"
    if fitting == among > 1:
        subject = f"every {kind}, from {place.name} on,"
    elif fitting > 1:
        subject = f"{subject}, like {fitting - 1:,} more of {among:,},"
    return Cause(
        code=found.code,
        name=place.name,
        step=place.step,
        message=f"{subject} {found.statement}",
        data={
            **_known(factor=found.factor),
            **found.data,
            **_known(share=found.share, tied_to=found.tied_to, tensors=fitting),
        },
        rule=rule,
    )


def _known(**figures: object) -> dict[str, object]:
    return {name: figure for name, figure in figures.items() if figure is not None}
