"""Step time, throughput and memory side by side. A gate only where the policy sets a budget."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from msgspec import Struct

from parity_cli.model.exhibits import Figure
from parity_cli.model.finding import Finding, blocked, fail, unreadable
from parity_cli.model.report import CheckResult, conclude
from parity_cli.model.run_curves import (
    ALLOCATED,
    RESERVED,
    SAMPLE_RATE,
    STEP_TIME,
    TOKEN_RATE,
    Timings,
    Values,
)
from parity_cli.model.sides import SIDES
from parity_cli.model.steps import StepRange
from parity_cli.model.verdict import Verdict
from parity_cli.model.wording import apart, count
from parity_cli.terms.logging_intervals import are_few
from parity_cli.terms.performance import PerformancePolicy
from parity_cli.terms.terms import Terms

_NAME = "performance"
_LOST_SHARE = 0.1  # beyond it, the lost rows could hold the ninetieth percentile


def _median(values: Values) -> float:
    """`np.median` imports masked arrays, which takes longer than a small comparison."""
    return float(np.sort(values)[(len(values) - 1) // 2 : len(values) // 2 + 1].mean())


def _ninetieth(values: Values) -> float:
    return float(np.sort(values)[-(-9 * len(values) // 10) - 1])


class _Measure(Struct, frozen=True):
    key: str
    title: str
    unit: str
    role: str
    summarise: Callable[[Values], float | np.floating]
    budget: str  # the policy's key


_TIME, _P90 = "max_step_time_ratio", "max_step_time_p90_ratio"
_THROUGHPUT, _MEMORY = "min_throughput_ratio", "max_memory_ratio"
_MEASURES = (
    _Measure("step_time_p50_seconds", "step time, median", "s", STEP_TIME, _median, _TIME),
    _Measure("step_time_p90_seconds", "step time, p90", "s", STEP_TIME, _ninetieth, _P90),
    _Measure(f"{TOKEN_RATE}_p50", "tokens, median", "/s", TOKEN_RATE, _median, _THROUGHPUT),
    _Measure(f"{SAMPLE_RATE}_p50", "samples, median", "/s", SAMPLE_RATE, _median, _THROUGHPUT),
    _Measure(ALLOCATED, "peak memory allocated", "bytes", ALLOCATED, np.max, _MEMORY),
    _Measure(RESERVED, "peak memory reserved", "bytes", RESERVED, np.max, _MEMORY),
)


class _Summary(Struct, frozen=True):
    figures: dict[str, float | None]  # by a measure's key
    steady_steps: int
    left_out: int  # rows with no usable step time
    rows: dict[str, tuple[int, int]]  # role -> how many were usable, and how many there were
    steps: dict[str, list[int]]  # role -> the sorted steps of its rows, where it has a series

    @property
    def empty(self) -> bool:
        return all(figure is None for figure in self.figures.values())


def _summarise(timings: Timings, warmup: int, span: StepRange) -> _Summary:
    usable: dict[str, Values] = {}
    left_out, rows, timed = 0, {}, {}
    for role, (steps, values) in timings.series.items():
        if role not in timings.whole_run:
            timed[role] = sorted(set(steps.tolist()))
        steady = slice(None) if role in timings.whole_run else slice(warmup, None)
        wanted = span.holds(steps[steady])
        steps, values = steps[steady][wanted], values[steady][wanted]
        sound = np.isfinite(values) & (values > 0 if role == STEP_TIME else values >= 0)
        usable[role] = values[sound]
        if sound.any():
            # A peak needs no more than one row, but an infinite one is no peak to leave out.
            owed = ~np.isnan(values) if role in timings.whole_run else np.ones(len(values), bool)
            rows[role] = len(usable[role]), int(owed.sum())
        if role == STEP_TIME:
            left_out = len(values) - len(usable[role])
    figures = {
        measure.key: float(measure.summarise(usable[measure.role]))
        if len(usable.get(measure.role, ()))
        else None
        for measure in _MEASURES
    }
    counts = {role: len(values) for role, values in usable.items() if role not in timings.whole_run}
    return _Summary(
        figures, counts.get(STEP_TIME, max(counts.values(), default=0)), left_out, rows, timed
    )


def compare_performance(
    baseline: Timings, candidate: Timings, terms: Terms, span: StepRange, *, needed: bool
) -> CheckResult:
    """Where it is neither `needed` nor budgeted, faults in the evidence are only notes."""
    policy = terms.policy.performance
    runs = dict(zip(SIDES, (baseline, candidate), strict=True))
    with np.errstate(over="ignore"):
        summaries = {side: _summarise(run, policy.warmup_steps, span) for side, run in runs.items()}
    faults = [found for side in SIDES for found in _faults(side, runs[side], summaries[side])]
    figures, findings = _figures(summaries, terms)
    notes = list(_notes(runs, summaries, policy))
    data = {side: {"steady_steps": s.steady_steps, **s.figures} for side, s in summaries.items()}
    if policy.has_budget:
        judged = [figure for figure in figures if figure.verdict is not None]
        return conclude(
            _NAME,
            [
                *findings,
                *(faults or [*_unmeasured(summaries, terms), *_too_few(summaries, terms)]),
            ],
            compared=len(judged),
            unit="figures",
            limits=list(dict.fromkeys(f"{f.name}: {f.budget} ({terms.source})" for f in judged)),
            notes=notes,
            figures=figures,
            data=data,
        )
    if faults and needed:
        return conclude(
            _NAME, faults, compared=0, unit="figures", notes=notes, figures=figures, data=data
        )
    return CheckResult(
        name=_NAME,
        verdict=Verdict.PASS,
        compared=0,
        unit="figures",
        gated=False,
        notes=[*(found.message for found in faults), *notes],
        figures=figures,
        data=data,
    )


def _faults(side: str, timings: Timings, summary: _Summary) -> Iterator[Finding]:
    yield from map(unreadable, timings.problems)
    if timings.problems:
        return
    if not timings.series:
        yield blocked(
            "missing",
            f"the {side} has no step times, throughput or memory",
            "`parity inspect` shows what it logged; parity_cli.capture.Recorder records all three",
        )
    elif summary.empty or (not summary.steady_steps and timings.series.keys() - timings.whole_run):
        yield blocked(
            "no_steady_steps",
            f"the {side} has no usable row after the warm-up",
            "run more steps, or lower performance.warmup_steps",
        )


def _figures(summaries: dict[str, _Summary], terms: Terms) -> tuple[list[Figure], list[Finding]]:
    figures, findings = [], []
    for measure in _MEASURES:
        baseline, candidate = (summaries[side].figures[measure.key] for side in SIDES)
        bound = getattr(terms.policy.performance, measure.budget)
        verdict = None
        if bound is not None and baseline is not None and candidate is not None:
            found = _over_budget(measure, baseline, candidate, bound, terms.source)
            findings += [found] if found else []
            verdict = Verdict.FAIL if found else Verdict.PASS
        if baseline is not None or candidate is not None:
            figures.append(
                Figure(
                    name=measure.title,
                    unit=measure.unit,
                    baseline=baseline,
                    candidate=candidate,
                    budget=None if bound is None else f"{measure.budget}={bound:.15g}",
                    verdict=verdict,
                )
            )
    return figures, findings


def _over_budget(
    measure: _Measure, baseline: float, candidate: float, bound: float, source: str
) -> Finding | None:
    ratio = candidate / baseline if baseline else math.inf if candidate else 1.0
    if ratio >= bound if measure.budget == _THROUGHPUT else ratio <= bound:
        return None
    shown, allowed = apart(ratio, bound, 3)
    first, second = apart(baseline, candidate, 4)
    return fail(
        "over_budget",
        f"{measure.title}: the candidate is at {shown} times the baseline, allowed {allowed}",
        name=measure.key,
        details={
            "worst": f"baseline {first} {measure.unit}  candidate {second} {measure.unit}",
            "limit": f"{measure.budget}={bound:.15g} ({source})",
            "next": "profile the candidate, after checking that both ran on like, idle machines",
        },
        data={"baseline": baseline, "candidate": candidate, "ratio": ratio},
    )


def _unmeasured(summaries: dict[str, _Summary], terms: Terms) -> Iterator[Finding]:
    """A budget needs at least one of its figures on both sides."""
    for budget in dict.fromkeys(measure.budget for measure in _MEASURES):
        keys = [measure.key for measure in _MEASURES if measure.budget == budget]
        if getattr(terms.policy.performance, budget) is not None and not any(
            all(summary.figures[key] is not None for summary in summaries.values()) for key in keys
        ):
            yield blocked(
                "missing",
                f"{budget} cannot be checked: it needs {' or '.join(keys)} on both sides",
                f"log that figure in both runs, or remove the budget from {terms.source}",
            )


def _too_few(summaries: dict[str, _Summary], terms: Terms) -> Iterator[Finding]:
    """A budget is on the run, and a few of its steps do not vouch for it."""
    policy = terms.policy.performance
    budgeted = (m.role for m in _MEASURES if getattr(policy, m.budget) is not None)
    for role in dict.fromkeys(budgeted):
        if not all(role in summary.rows for summary in summaries.values()):
            continue
        timed = [summary.steps.get(role, []) for summary in summaries.values()]
        lacking = terms.timeline.lacking(*timed) if all(timed) else {}
        for side, summary in summaries.items():
            usable, rows = summary.rows[role]
            own = [step for step in summary.steps.get(role, ()) if step in terms.timeline.span]
            resumed = side == "candidate" and terms.resume
            if rows - usable > max(_LOST_SHARE * rows, usable > 1):
                problem = f"a usable {role} in only {usable:,} of {count(rows, 'row')}"
            elif _is_cut(own, lacking.get(side, []), resumed=resumed):
                problem = f"{role} for steps {own[0]} to {own[-1]} only"
            else:
                continue
            next_step = "log it throughout the run, or narrow the range with --steps"
            yield blocked("no_steady_steps", f"the {side} has {problem}", next_step, name=role)


def _is_cut(own: list[int], lacked: list[int], *, resumed: bool) -> bool:
    """Runs may be timed over more or fewer steps, but half of the other's is the least."""
    if not (own and lacked):
        return False
    if resumed and lacked[0] <= 2 * own[0] - own[:2][-1]:  # a whole interval after its checkpoint
        return True
    if are_few(len(own), len(own) + len(lacked)):
        return True
    interval = own[:2][-1] - own[0] or 1
    outside = max(lacked[-1] - own[-1], 0) + max(own[0] - interval - lacked[0], 0)
    return outside > own[-1] - own[0] + interval


def _notes(
    runs: dict[str, Timings], summaries: dict[str, _Summary], policy: PerformancePolicy
) -> Iterator[str]:
    steady = [summary.steady_steps for summary in summaries.values()]
    if any(steady):
        yield (
            f"over {steady[0]:,} and {count(steady[1], 'steady step')}, "
            f"after {count(policy.warmup_steps, 'warm-up row')}"
        )
    for side, summary in summaries.items():
        if summary.left_out:
            yield f"{side}: {count(summary.left_out, 'row')} with no usable step time left out"
    if all(run.series for run in runs.values()) and len({r.format for r in runs.values()}) > 1:
        yield "the sides are in different formats, whose tools may count throughput differently"
