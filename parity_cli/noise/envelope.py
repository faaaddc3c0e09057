"""Runs of different seeds: is the candidate's loss within the spread of the baseline's seeds?"""

from collections.abc import Iterator, Mapping
from functools import reduce
from itertools import islice

import numpy as np

from parity_cli.model.curves import Curve
from parity_cli.model.finding import Finding, blocked, fail
from parity_cli.model.place import Stage
from parity_cli.model.report import CheckResult, conclude
from parity_cli.model.run_curves import LOSS, Steps, Values
from parity_cli.model.wording import apart, count

_LEAST_SEEDS = 3
_LEAST_STEPS = 1500
_PARTS = 10
_PART_WIDTHS = 3  # the median of a part varies more than that of the whole
_SCATTERS = 4
_STRAY = 20  # times as far from the other seeds as they are from one another
_MORE_SEEDS = "rerun the baseline with other seeds, and give each run with --control"


def compare_envelope(
    check: str, seeds: Mapping[str, Curve], candidates: Mapping[str, Curve]
) -> CheckResult:
    """With a and b the lowest and highest median loss of the seeds, and w = b - a, the median of
    the candidates' medians must lie in [a - w, b + w]. Both mappings are keyed by path.
    """
    steps = reduce(np.intersect1d, (curve.steps for curve in seeds.values()))
    if findings := list(_obstacles(seeds, candidates, steps)):
        return conclude(check, findings, compared=0, unit="steps")
    medians = [_median(curve, steps) for curve in seeds.values()]
    width = max(medians) - min(medians)
    if not width:
        message = "the seeds have no spread: their median losses are equal"
        return conclude(check, [blocked("no_noise", message, _MORE_SEEDS)], compared=0)
    *_, second, longest = sorted(np.diff(sorted(medians)))
    if longest > max(_STRAY * second, 0.1 * abs(float(np.median(medians)))):
        listed = ", ".join(f"{median:.6g}" for median in medians)
        message = f"the seeds' median losses ({listed}) form two groups: a bias, not a spread"
        next_step = "leave out the seeds that diverged or had other settings"
        return conclude(check, [blocked("no_noise", message, next_step)], compared=0)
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
    for path, curve in candidates.items():
        findings += islice(_departures(path, curve, list(seeds.values()), steps, width), 1)
    return conclude(
        check,
        findings,
        compared=len(steps),
        unit="steps",
        limits=[limit],
        notes=list(_caveats(len(seeds), steps)),
        data={"envelope": data},
    )


def _at(curve: Curve, steps: Steps) -> Values:
    return curve.values[np.isin(curve.steps, steps)]


def _median(curve: Curve, steps: Steps) -> float:
    return float(np.median(_at(curve, steps)))


def _scatter(losses: Values) -> float:
    """The range of most changes from one step to the next."""
    return float(np.ptp(np.percentile(np.diff(losses), [10, 90]))) if len(losses) > 1 else 0.0


def _departures(
    path: str, candidate: Curve, seeds: list[Curve], steps: Steps, width: float
) -> Iterator[Finding]:
    """A median is blind to almost half of a run, so each tenth is judged too, and its very end.

    A spike that passes is ordinary, and so is a fall that comes one tenth earlier or later.
    """
    parts = np.array_split(steps, min(_PARTS, len(steps)))
    medians = np.array([[_median(seed, part) for seed in seeds] for part in parts])
    usual = max(width, float(np.median(np.ptp(medians, axis=1))))
    for index, part in enumerate(parts):
        centres = np.median(medians[max(index - 1, 0) : index + 2], axis=1)
        # The blow-up of one seed makes no room for the candidate's.
        spread = float(np.clip(np.ptp(medians[index]), usual, _PART_WIDTHS * usual))
        scatter = np.median([_scatter(_at(seed, part)) for seed in seeds])
        stretches = [part]
        if part is parts[-1]:
            end = candidate.steps[candidate.steps >= part[0]]  # it may have run for longer
            stretches += [end[-(len(end) >> n) :] for n in range(len(end).bit_length())]
        for stretch in stretches:
            room = _PART_WIDTHS * spread + _SCATTERS * scatter / len(stretch) ** 0.5
            low, high = centres.min() - room, centres.max() + room
            value = _median(candidate, stretch)
            if value > high or (value < low and stretch is part):
                shown, bound = apart(value, float(high if value > high else low))
                yield fail(
                    "outside_envelope",
                    f"loss: its median over steps {stretch[0]} to {stretch[-1]} is {shown}, "
                    f"beyond the envelope's end there, {bound}",
                    step=int(stretch[0]),
                    name=LOSS,
                    file=path,
                    details={"next": "look at the candidate's loss around these steps"},
                )


def _obstacles(
    seeds: Mapping[str, Curve], candidates: Mapping[str, Curve], steps: Steps
) -> Iterator[Finding]:
    if len(seeds) < _LEAST_SEEDS:
        message = f"an envelope needs {_LEAST_SEEDS} seeds of the baseline, not {len(seeds)}"
        yield blocked("no_noise", message, _MORE_SEEDS)
    if not len(steps):
        yield blocked("no_shared_step", "the seeds share no step", "log the loss at the same steps")
    baseline = next(iter(seeds.values())).steps
    for path, curve in seeds.items() if len(steps) else ():
        if np.mean((baseline < curve.steps[0]) | (baseline > curve.steps[-1])) > 1 / _PARTS:
            yield blocked(
                "missing_steps",
                f"the seed {path} has steps {curve.steps[0]} to {curve.steps[-1]} only, "
                f"of the baseline's {baseline[0]} to {baseline[-1]}",
                "let it finish, or choose a range with --steps",
                name=LOSS,
            )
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
    yield "each tenth of the run, and its end, was held to a wider envelope"
    if seeds == _LEAST_SEEDS:
        yield "three seeds make a narrow envelope by chance: a sound run can fail it"
    if steps[-1] - steps[0] + 1 < _LEAST_STEPS:
        yield f"a fault may not move the median of fewer than {_LEAST_STEPS:,} steps"
