"""Taking down how far one control is from the baseline, and merging several controls."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from parity_cli.model.calibration import CurveNoise, TensorKey, TensorNoise
from parity_cli.model.finding import Finding
from parity_cli.model.run_curves import Steps, Values
from parity_cli.model.tensors import dtype_name
from parity_cli.terms.noise import Band, Ruling, TensorGap
from parity_cli.terms.noise_bands import schedule_band

_AGREES = Ruling(over_limit=0.0)


@dataclass
class Control:
    """What the checks saw between the baseline and one control run."""

    path: str
    curves: list[CurveNoise] = field(default_factory=list)
    tensors: list[TensorNoise] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    fingerprints: dict[str, str] = field(default_factory=dict)  # of the baseline
    inputs_part_at: int | None = None


@dataclass(frozen=True)
class NoteTaker:
    """The `Noise` of a check that runs on a control: it allows any gap, and writes it down."""

    control: Control
    check: str

    def tensor(self, gap: TensorGap) -> Ruling:
        if gap.elements and math.isfinite(gap.norm) and math.isfinite(gap.error):
            self.control.tensors.append(_tensor_noise(self.check, gap))
        return _AGREES

    def curve(self, name: str, steps: Steps, baseline: Values, candidate: Values) -> Band:
        if schedule := schedule_band(name, baseline):
            return schedule
        gaps = np.abs(candidate - baseline)
        finite = np.isfinite(gaps)
        columns = (column[finite].tolist() for column in (steps, baseline, gaps))
        if points := [(s, value, _short(gap)) for s, value, gap in zip(*columns, strict=True)]:
            self.control.curves.append(CurveNoise(name=name, points=points))
        return Band(np.full(len(steps), np.inf))


def _short(error: float) -> float:
    """Further digits of a random error would only clutter the noise file."""
    return float(f"{error:.3g}")


def _known(figure: float | None) -> float | None:
    return _short(abs(figure)) if figure is not None and math.isfinite(figure) else None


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
        error=_short(gap.error),
        bias=None if gap.slope is None else _known(gap.slope - 1),
        max_abs=_known(gap.max_abs),
    )


def worst_curves(controls: Sequence[Control]) -> list[CurveNoise]:
    worst: dict[str, dict[int, tuple[int, float, float]]] = defaultdict(dict)
    for curve in (curve for control in controls for curve in control.curves):
        points = worst[curve.name]
        for point in curve.points:
            points[point[0]] = max(point, points.get(point[0], point), key=lambda p: p[2])
    return [CurveNoise(name=name, points=sorted(points.values())) for name, points in worst.items()]


def worst_tensors(controls: Sequence[Control]) -> list[TensorNoise]:
    seen: dict[tuple[str, TensorKey], list[TensorNoise]] = defaultdict(list)
    for noise in (noise for control in controls for noise in control.tensors):
        seen[noise.check, noise.key].append(noise)
    return [
        replace(
            draws[0],
            error=max(noise.error for noise in draws),
            bias=_largest(noise.bias for noise in draws),
            max_abs=_largest(noise.max_abs for noise in draws),
        )
        for draws in seen.values()
    ]


def _largest(figures: Iterable[float | None]) -> float | None:
    return max((figure for figure in figures if figure is not None), default=None)
