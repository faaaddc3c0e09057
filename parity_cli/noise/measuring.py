"""Taking down how far one control is from the baseline."""

import math
from dataclasses import dataclass, field

import numpy as np

from parity_cli.model.finding import Finding
from parity_cli.model.run_curves import Steps, Values
from parity_cli.model.tensors import dtype_name
from parity_cli.noise.bands import schedule_band
from parity_cli.noise.record import TensorNoise
from parity_cli.terms.noise import Band, Ruling, TensorGap

_AGREES = Ruling(over_limit=0.0)


@dataclass(frozen=True)
class CurveGaps:
    steps: list[int]
    baseline: list[float]
    gaps: list[float]  # control - baseline


@dataclass
class Control:
    """What the checks saw between the baseline and one control run."""

    path: str
    curves: dict[str, CurveGaps] = field(default_factory=dict)
    tensors: list[TensorNoise] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    lacks: list[Finding] = field(default_factory=list)  # against what the runs declare
    fingerprints: dict[str, str] = field(default_factory=dict)  # of the baseline
    inputs_part_at: int | None = None
    uncounted: list[str] = field(default_factory=list)  # where its gap is a bias or a blip

    def repeats(self, other: "Control") -> bool:
        return (self.curves, self.tensors) == (other.curves, other.tensors)


@dataclass(frozen=True)
class NoteTaker:
    """The `Noise` of a check that runs on a control: it allows any gap, and writes it down."""

    control: Control
    check: str

    def tensor(self, gap: TensorGap) -> Ruling:
        if gap.elements and math.isfinite(gap.norm) and math.isfinite(gap.error):
            self.control.tensors.append(_tensor_noise(self.check, gap))
        return _AGREES

    def drift(self, gap: TensorGap) -> None:
        return None

    def curve(self, name: str, steps: Steps, baseline: Values, candidate: Values) -> Band:
        if schedule := schedule_band(name, baseline):
            return schedule
        gaps = candidate - baseline
        if (finite := np.isfinite(gaps)).any():
            known = self.control.curves.setdefault(name, CurveGaps([], [], []))
            known.steps.extend(steps[finite].tolist())
            known.baseline.extend(baseline[finite].tolist())
            known.gaps.extend(gaps[finite].tolist())
        return Band(np.full(len(steps), np.inf))


def short(error: float) -> float:
    """Further digits of a random error would only clutter the noise file."""
    return float(f"{error:.3g}")


def _known(figure: float | None) -> float | None:
    return short(abs(figure)) if figure is not None and math.isfinite(figure) else None


def _tensor_noise(check: str, gap: TensorGap) -> TensorNoise:
    return TensorNoise(
        check=check,
        group=gap.group,
        step=gap.step,
        stage=gap.stage,
        name=gap.name,
        elements=gap.elements,
        samples=gap.samples,
        dtype=gap.dtype and dtype_name(gap.dtype),
        norm=float(gap.norm),
        error=short(gap.error),
        bias=None if gap.slope is None else _known(gap.slope - 1),
        max_abs=_known(gap.max_abs),
        drift=gap.drift and tuple(_known(figure) or 0.0 for figure in gap.drift),
    )
