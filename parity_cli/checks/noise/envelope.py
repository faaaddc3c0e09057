"""Runs of different seeds: is the candidate's loss within the spread of the baseline's seeds?"""

from collections.abc import Iterator, Mapping
from functools import reduce

import numpy as np

from parity_cli.model.curves import Curve
from parity_cli.model.finding import Finding, blocked, fail
from parity_cli.model.place import Stage
from parity_cli.model.report import CheckResult, conclude
from parity_cli.model.run_curves import LOSS, Steps
from parity_cli.model.wording import apart, count

_LEAST_SEEDS = 3
_LEAST_STEPS = 1500
_MORE_SEEDS = "rerun the baseline with other seeds, and give each run with --control"


def compare_envelope(seeds: Mapping[str, Curve], candidates: Mapping[str, Curve]) -> CheckResult:
    """With a and b the lowest and highest median loss of the seeds, and w = b - a, the median of
    the candidates' medians must lie in [a - w, b + w]. Both mappings are keyed by path.
    """
    steps = reduce(np.intersect1d, (curve.steps for curve in seeds.values()))
    if findings := list(_obstacles(seeds, candidates, steps)):
        return conclude("curves", findings, compared=0, unit="steps")
    medians = [_median(curve, steps) for curve in seeds.values()]
    width = max(medians) - min(medians)
    if not width:
        message = "the seeds have no spread: their median losses are equal"
        return conclude("curves", [blocked("no_noise", message, _MORE_SEEDS)], compared=0)
    low, high = min(medians) - width, max(medians) + width
    value = float(np.median([_median(curve, steps) for curve in candidates.values()]))
    limit = f"median loss from {low:.6g} to {high:.6g} (the envelope of {len(seeds)} seeds)"
    data = {"seed_medians": medians, "candidate_median": value, "low": low, "high": high}
    if not low <= value <= high:
        shown, bound = apart(value, low if value < low else high)
        side = "below" if value < low else "above"
        message = f"loss: the candidate's median {shown} is {side} the envelope's end {bound}"
        next_step = "add seeds to rule out chance, or compare two runs of one seed"
        details = {"limit": limit, "next": next_step}
        findings = [fail("outside_envelope", message, name=LOSS, details=details, data=data)]
    return conclude(
        "curves",
        findings,
        compared=len(steps),
        unit="steps",
        limits=[limit],
        notes=list(_caveats(len(seeds), steps)),
        data={"envelope": data},
    )


def _median(curve: Curve, steps: Steps) -> float:
    return float(np.median(curve.values[np.isin(curve.steps, steps)]))


def _obstacles(
    seeds: Mapping[str, Curve], candidates: Mapping[str, Curve], steps: Steps
) -> Iterator[Finding]:
    if len(seeds) < _LEAST_SEEDS:
        message = f"an envelope needs {_LEAST_SEEDS} seeds of the baseline, not {len(seeds)}"
        yield blocked("no_noise", message, _MORE_SEEDS)
    if not len(steps):
        yield blocked("no_shared_step", "the seeds share no step", "log the loss at the same steps")
    for path, curve in {**seeds, **candidates}.items():
        if len(bad := curve.steps[~np.isfinite(curve.values)]):
            message = f"the loss of {path} is not finite, from step {bad[0]}"
            yield fail("non_finite", message, step=int(bad[0]), stage=Stage.LOSS, name=LOSS)
        if len(absent := np.setdiff1d(steps, curve.steps)):
            yield blocked(
                "missing_steps",
                f"{path} lacks {count(len(absent), 'step')} of the seeds, from step {absent[0]}",
                "let it finish, or choose a range with --steps",
                step=int(absent[0]),
                name=LOSS,
            )


def _caveats(seeds: int, steps: Steps) -> Iterator[str]:
    yield f"only the median loss of steps {steps[0]} to {steps[-1]} was judged; inputs not verified"
    if seeds == _LEAST_SEEDS:
        yield "three seeds make a narrow envelope by chance: a sound run can fail it"
    if steps[-1] - steps[0] + 1 < _LEAST_STEPS:
        yield f"a fault may not move the median of fewer than {_LEAST_STEPS:,} steps"
