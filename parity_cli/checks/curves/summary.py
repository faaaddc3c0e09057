"""What a verdict on curves says about itself: how much, under which limits, and how read."""

from collections.abc import Iterator

import numpy as np

from parity_cli.checks.curves.judging import Judged
from parity_cli.checks.curves.request import Pair
from parity_cli.checks.curves.resolution import spell_precision
from parity_cli.model.curves import Precision
from parity_cli.model.finding import Finding, first_failure
from parity_cli.model.place import Place
from parity_cli.model.run_curves import RunCurves
from parity_cli.model.sides import SIDES
from parity_cli.model.wording import count, some
from parity_cli.terms.steps import among
from parity_cli.terms.terms import Terms


def compared_steps(judged: list[Judged]) -> int:
    steps = np.empty(0, np.int64)
    for one in judged:
        if len(fresh := one.compared[~among(one.compared, steps)]):
            steps = np.sort(np.concatenate([steps, fresh]), kind="stable")
    return len(steps)


def limit_lines(judged: list[Judged]) -> list[str]:
    names: dict[str, list[str]] = {}
    for one in judged:
        for text in one.limits:
            names.setdefault(text, []).append(one.pair.name)
    return [f"{some(sharing)}: {text}" for text, sharing in names.items()]


def last_agreed(judged: list[Judged], findings: list[Finding]) -> Place | None:
    if (first := first_failure(findings)) is None:
        return None
    places = []
    for one in judged:
        if one.limit is not None:
            agreed = one.curve.steps[one.limit.within & (one.curve.steps <= first[0])]
            stage, name = one.pair.stage, one.pair.name
            places += [Place(step=int(step), stage=stage, name=name) for step in agreed[-2:]]
    earlier = [place for place in places if place.moment < first]
    return max(earlier, key=lambda place: place.moment, default=None)


def scope_notes(terms: Terms) -> Iterator[str]:
    yield from terms.timeline.notes()
    if terms.resume:
        yield "the baseline's steps before the resume were not compared (--resume)"
    if (warmup := terms.policy.curves.warmup_steps) is not None:
        yield f"gaps up to step {warmup} were not judged ({terms.source}, curves.warmup_steps)"


def examples(runs: tuple[RunCurves, RunCurves]) -> Iterator[str]:
    """What was inferred from a log comes first, so that a misreading shows at once."""
    for side, run in zip(SIDES, runs, strict=True):
        if run.scalars.example:
            yield f"{side}: {run.scalars.example}"


def reading_notes(runs: tuple[RunCurves, RunCurves], pairs: list[Pair]) -> Iterator[str]:
    """For each side: which keys were taken, at what resolution, and what was replaced."""
    for side, run in zip(SIDES, runs, strict=True):
        curves = {pair.name: pair.sides[side] for pair in pairs}
        if run.rows is None and curves:
            taken = [_taken(name, curve.key, curve.precision) for name, curve in curves.items()]
            yield f"{side} ({run.scalars.format}): {some(taken)}"
        if repeated := max((curve.repeated for curve in curves.values()), default=0):
            replaced = count(repeated, "earlier row")
            yield f"{side}: the last value of a repeated step counts ({replaced} replaced)"
        yield from (f"{side}: {note}" for note in run.scalars.notes)


def _taken(name: str, key: str, precision: Precision) -> str:
    source = name if key == name else f"{name} from {key!r}"
    return source if precision.kind == "exact" else f"{source} to {spell_precision(precision)}"
