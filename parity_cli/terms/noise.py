"""The policy's `[noise]` table, and what a check hands to measured noise and gets back.

A check calls `terms.noise` for every curve and tensor that neither a flag nor a rule bounds.
Calibration runs the same checks between the baseline and each control, with a `Noise` that only
takes notes, so a control is always paired and measured exactly as a candidate is.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Protocol

from msgspec import Meta, Struct

from parity_cli.model.place import Stage
from parity_cli.terms.section import Bound, Section

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class NoisePolicy(Section, frozen=True):
    """Either key replaces the value that would follow from the measured noise."""

    multiplier: Annotated[float, Meta(ge=1, le=1e6)] | None = None  # limit / noise
    floor: Bound | None = None  # a relative error that always passes


class TensorGap(Struct, frozen=True, kw_only=True):
    """The distance between two finite tensors of one shape.

    `group`, `name` and `step` identify the baseline's tensor within its check.
    """

    group: str = ""  # a tensor file, a probe's stage, an op trace's rank and phase
    name: str
    step: int | None = None
    stage: Stage | None = None
    dtype: str | None = None  # the baseline's
    elements: int
    norm: float  # of the baseline, L2
    error: float  # of candidate - baseline, L2
    slope: float | None = None  # <candidate, baseline> / <baseline, baseline>
    max_abs: float | None = None  # of candidate - baseline
    # How many independent numbers `error` was estimated from. None: all elements.
    samples: int | None = None
    change: float | None = None  # of baseline - base, L2, with --base
    drift: tuple[float, ...] | None = None  # figures of the check's own, which it bounds itself


class Ruling(Struct, frozen=True, kw_only=True):
    """How one gap stands against the noise."""

    over_limit: float | None  # error / limit, and up to 1 agrees. None: only noise, not judged
    measured: str = ""  # where it disagrees: "relative L2 0.031, allowed 0.0042"
    limit: str = ""  # where it disagrees: the limit, and where it came from


class Band(Struct, frozen=True):
    """The gap that noise allows a curve at each step."""

    allowed: NDArray[np.float64] | None  # None: only noise, not judged
    limit: str = ""  # the limit, and where it came from


class Noise(Protocol):
    """The noise of one check. None means that it sets no limit, and the next rule decides."""

    def tensor(self, gap: TensorGap) -> Ruling | None: ...

    def drift(self, gap: TensorGap) -> tuple[float, ...] | None:
        """The largest sizes that `gap.drift` had in any control."""

    def curve(
        self,
        name: str,
        steps: NDArray[np.int64],
        baseline: NDArray[np.float64],
        candidate: NDArray[np.float64],
    ) -> Band | None:
        """The three arrays are aligned, in the baseline's steps."""
