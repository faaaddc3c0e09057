"""The verdict on the numbers of one aligned curve."""

import msgspec
import numpy as np

from parity_cli.checks.curves.inputs import InputDoubt
from parity_cli.checks.curves.limits import Limit, gap_sizes, largest_gaps, limit_on
from parity_cli.checks.curves.long_runs import trends, windowed
from parity_cli.checks.curves.request import Pair, Remarks
from parity_cli.checks.wording import MEASURE_NOISE, gap_size
from parity_cli.model.finding import Finding, fail
from parity_cli.model.run_curves import LOSS, LR, AlignedCurve, Mask, Steps
from parity_cli.model.verdict import Verdict
from parity_cli.model.wording import apart, count
from parity_cli.terms.terms import Terms


class Judged(msgspec.Struct, frozen=True):
    pair: Pair
    compared: Steps
    curve: AlignedCurve  # as judged: finite, past the warm-up, in windows
    limit: Limit | None  # None: only its trends were judged
    limits: list[str]


def judge(
    whole: AlignedCurve,
    pair: Pair,
    terms: Terms,
    doubt: InputDoubt,
    remarks: Remarks,
    *,
    strict: bool,
) -> Judged | None:
    """None where no point was held against a limit."""
    policy = terms.policy.curves
    points = whole.where(np.isfinite(whole.baseline) & np.isfinite(whole.candidate))
    window, in_doubt = 1, np.zeros(len(points.steps), bool)
    if pair.role != LR:  # a schedule is not noisy, and data cannot explain it
        if policy.warmup_steps is not None:
            points = points.where(points.steps > policy.warmup_steps)
        window, in_doubt = policy.window, doubt.at(points.steps)
    if not len(points.steps):
        return None
    curve, window_in_doubt = windowed(points, in_doubt, window)
    limit = limit_on(curve, pair, terms, strict=strict)
    has_trends = pair.role == LOSS or (pair.required and pair.role != LR)
    own_trends = list(trends(terms, len(points.steps))) if has_trends else []
    if own_trends and limit is not None and not limit.declared:
        limit = None
        remarks.skip(f"single steps of {pair.name}", "only its means have a limit")
    elif limit is None:
        remarks.skip(pair.name, "it is only noise in the control runs")
        if not own_trends:
            return None
    for trend in own_trends:
        if found := trend.broken(points, pair):
            remarks.findings.append(_in_doubt(found) if in_doubt[trend.points].any() else found)
    texts = [str(trend) for trend in own_trends]
    if limit is not None:
        texts.insert(0, limit.text + (f", on means of {window:,} points" if window > 1 else ""))
        _hold_against(
            limit, curve, pair, window_in_doubt, "window" if window > 1 else "step", remarks
        )
    return Judged(pair, points.steps, curve, limit, texts)


def _hold_against(
    limit: Limit, curve: AlignedCurve, pair: Pair, in_doubt: Mask, unit: str, remarks: Remarks
) -> None:
    if (shown := ~limit.within & ~in_doubt).any():
        remarks.findings.append(_drift(curve, pair, limit, shown, unit))
    if (excused := ~limit.within & in_doubt).any():
        remarks.findings.append(_in_doubt(_drift(curve, pair, limit, excused, unit)))
    if limit.allowed.min() > np.abs(curve.baseline).max() > 0:
        remarks.notes.append(f"the limit on {pair.name} exceeds its every value, so proves little")


def _in_doubt(found: Finding) -> Finding:
    details = {label: text for label, text in found.details.items() if label != "passes"}
    return msgspec.structs.replace(
        found,
        verdict=Verdict.BLOCKED,
        code="drift_after_inputs",
        message=f"{found.message}, where the inputs are not known to be the same",
        details=details | {"next": "settle the inputs first, since other data explains any gap"},
    )


def _drift(curve: AlignedCurve, pair: Pair, limit: Limit, outside: Mask, unit: str) -> Finding:
    gap = np.abs(curve.candidate - curve.baseline)
    positions = np.flatnonzero(outside)
    allowed = limit.allowed[positions]
    excess = gap[positions] / allowed if allowed.all() else gap[positions]
    first, worst = int(positions[0]), int(positions[np.argmax(excess)])
    largest, relative = largest_gaps(curve)
    details = {"first": _point(curve, limit, first)}
    if worst != first:
        details["worst"] = _point(curve, limit, worst)
    sizes = gap_sizes(curve)[positions]
    details["size"] = gap_size(sizes.max(), sizes[0])
    details["limit"] = limit.text
    details["next"] = _next_step(pair, limit, int(curve.steps[first]))
    verb = "is" if len(positions) == 1 else "are"
    return fail(
        "out_of_tolerance",
        f"{pair.name}: {len(positions):,} of {count(len(gap), unit)} {verb} outside tolerance",
        step=int(curve.steps[first]),
        stage=pair.stage,
        name=pair.name,
        details=details,
        data={
            "outside": len(positions),
            "baseline": float(curve.baseline[first]),
            "candidate": float(curve.candidate[first]),
            "allowed": float(limit.allowed[first]),
            "worst_step": int(curve.steps[worst]),
            "max_abs": largest,
            "max_rel": relative,
        },
    )


def _point(curve: AlignedCurve, limit: Limit, index: int) -> str:
    baseline, candidate = float(curve.baseline[index]), float(curve.candidate[index])
    first, second = apart(baseline, candidate)
    gap, allowed = apart(abs(candidate - baseline), float(limit.allowed[index]), 3)
    return (
        f"step {curve.steps[index]}  baseline {first}  candidate {second}  "
        f"gap {gap}, allowed {allowed}"
    )


def _next_step(pair: Pair, limit: Limit, step: int) -> str:
    if pair.role == LR:
        return 'compare the two schedules; a rule with match = "lr" can allow a gap'
    if not limit.declared:
        return MEASURE_NOISE
    return f"record probes up to step {step} in both runs, to find the first tensor that differs"
