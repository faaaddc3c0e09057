"""A curve thinned for drawing."""

import numpy as np

from parity_cli.checks.curves.judging import Judged
from parity_cli.model.exhibits import CurvePlot
from parity_cli.model.finding import Finding
from parity_cli.model.run_curves import AlignedCurve, Steps, Values
from parity_cli.model.verdict import Verdict, combine

_MOST_PLOTS = 24
MOST_POINTS = 1000
_BUCKETS = 160


def plots(
    aligned: dict[str, AlignedCurve], judged: dict[str, Judged], findings: list[Finding]
) -> list[CurvePlot]:
    """Where there are too many, as with a rate for each layer, those with findings come first."""
    troubled = {found.name for found in findings}
    drawn = sorted(aligned, key=lambda name: name not in troubled)[:_MOST_PLOTS]
    return [_plot(aligned[name], judged.get(name), findings) for name in aligned if name in drawn]


def _plot(whole: AlignedCurve, judged: Judged | None, findings: list[Finding]) -> CurvePlot:
    """Windows are drawn as they were judged. Otherwise every point is, NaN where no limit held."""
    in_windows = judged is not None and len(judged.curve.steps) < len(judged.compared)
    curve = judged.curve if judged is not None and in_windows else whole
    allowed = np.full(len(curve.steps), np.nan)
    if judged is not None and judged.limit is not None:
        if curve is judged.curve:
            allowed = judged.limit.allowed
        else:
            allowed[np.searchsorted(curve.steps, judged.curve.steps)] = judged.limit.allowed
    own = [found for found in findings if found.name == curve.name]
    failures = [f.step for f in own if f.verdict is Verdict.FAIL and f.step is not None]
    named = [step for f in own for step in (f.step, f.data.get("worst_step")) if step is not None]
    gap = np.abs(curve.candidate - curve.baseline)
    kept = _kept(curve, gap, np.searchsorted(curve.steps, named))
    return CurvePlot(
        name=curve.name,
        verdict=combine([Verdict.PASS, *(found.verdict for found in own)]),
        points=len(curve.steps),
        first_failure=min(failures, default=None),
        steps=curve.steps[kept].tolist(),
        baseline=curve.baseline[kept].tolist(),
        candidate=curve.candidate[kept].tolist(),
        gap=gap[kept].tolist(),
        allowed=allowed[kept].tolist(),
    )


def _kept(curve: AlignedCurve, gap: Values, named: Steps) -> list[int]:
    """Both ends, each named point and the one before it, and the extremes of every bucket."""
    points = len(gap)
    if points <= MOST_POINTS:
        return list(range(points))
    kept = {0, points - 1, *np.concatenate([named, named - 1]).clip(0, points - 1).tolist()}
    size = -(-points // _BUCKETS)
    for start in range(0, points, size):
        kept.add(start + int(gap[start : start + size].argmax()))
        for values in (curve.baseline, curve.candidate):
            bucket = values[start : start + size]
            kept |= {start + int(bucket.argmin()), start + int(bucket.argmax())}
    return sorted(kept)
