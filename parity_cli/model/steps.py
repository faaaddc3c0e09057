"""Ranges of steps."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Container
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from parity_cli.model.errors import UsageError
from parity_cli.model.lazy_regex import lazy_regex

if TYPE_CHECKING:  # only curves need their records, which are slow to build
    from parity_cli.model.curves import Curve
    from parity_cli.model.run_curves import CaseRows, Mask, Steps

LARGEST_STEP = 2**53  # beyond it, a float no longer tells neighbours apart
STEP_IN_NAME = lazy_regex(r"(?:step|iter|iteration|checkpoint|ckpt)[-_=]?(\d{1,15})(?!\d)", re.I)


def step_test(text: str) -> Callable[[int], bool]:
    """From steps and ranges, such as "1,2,10:12"."""
    parts = [re.fullmatch(r"\s*(\d+)(?::(\d+))?\s*", part) for part in str(text).split(",")]
    ranges = [range(int(part[1]), int(part[2] or part[1]) + 1) for part in parts if part]
    if len(ranges) < len(parts) or not all(ranges):
        raise UsageError(f"Steps are written like 1,2,10:12, not {text!r}.")
    return lambda step: any(step in steps for steps in ranges)


def with_step_moved(path: str, offset: int, known: Container[str] = ()) -> str:
    """The path, with each step that it tells moved, and padded as in `known` or as it was."""

    def moved(found: re.Match[str], *, padded: bool = False) -> str:
        width = len(found[1]) if padded or found[1].startswith("0") else 0
        return f"{found[0].removesuffix(found[1])}{int(found[1]) + offset:0{width}}"

    if not offset:
        return path
    padded = STEP_IN_NAME.sub(partial(moved, padded=True), path)
    bare = STEP_IN_NAME.sub(lambda at: f"{at[0].removesuffix(at[1])}{int(at[1]) + offset}", path)
    return next((own for own in (padded, bare) if own in known), STEP_IN_NAME.sub(moved, path))


class StepRange(Struct, frozen=True):
    """Both ends are included, and None leaves an end open."""

    first: int | None = None
    last: int | None = None

    def of(self, steps: Steps) -> slice:
        return slice(
            None if self.first is None else int(steps.searchsorted(self.first)),
            None if self.last is None else int(steps.searchsorted(self.last, side="right")),
        )

    def clip(self, curve: Curve) -> Curve:
        from parity_cli.model.curves import Pass

        kept = self.of(curve.steps)
        nulls = tuple(step for step in curve.null_steps if step in self)
        passes = tuple(Pass(at[self.of(at)], values[self.of(at)]) for at, values in curve.passes)
        steps, values = curve.steps[kept], curve.values[kept]
        reached = curve.reached if (curve.reached or 0) in self else None
        return replace(
            curve, steps=steps, values=values, null_steps=nulls, passes=passes, reached=reached
        )

    def clip_rows(self, rows: CaseRows) -> CaseRows:
        from parity_cli.model.run_curves import CaseRows

        kept = self.of(rows.steps)
        return CaseRows(rows.steps[kept], rows.hashes[kept], rows.skipped[self.of(rows.skipped)])

    def holds(self, steps: Steps) -> Mask:
        """For steps in any order."""
        first = -math.inf if self.first is None else self.first
        return (steps >= first) & (steps <= (math.inf if self.last is None else self.last))

    def __contains__(self, step: int) -> bool:
        return (self.first is None or step >= self.first) and (
            self.last is None or step <= self.last
        )

    def starting_at(self, step: int) -> StepRange:
        return StepRange(step if self.first is None else max(step, self.first), self.last)

    def ending_at(self, step: int) -> StepRange:
        return StepRange(self.first, step if self.last is None else min(step, self.last))

    def first_absent(self, steps: Steps) -> int | None:
        """The first step of this closed range that the sorted, distinct `steps` lack."""
        assert self.first is not None and self.last is not None
        held = steps[self.of(steps)]
        if len(held) > self.last - self.first:
            return None
        return next(
            (n for n, step in enumerate(held.tolist(), self.first) if n != step),
            self.first + len(held),
        )

    def __str__(self) -> str:
        return ":".join("" if end is None else str(end) for end in (self.first, self.last))
