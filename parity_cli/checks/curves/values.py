"""Values that cannot be held against any limit: missing ones, and non-finite ones."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from parity_cli.checks.curves.request import Pair, are_cases
from parity_cli.model.curves import Curve, CurveSet
from parity_cli.model.finding import Finding, blocked, fail
from parity_cli.model.place import Stage
from parity_cli.model.run_curves import (
    GRAD_NORM,
    LOSS,
    LR,
    POST_CLIP_NORM,
    STAGE_OF_ROLE,
    TRAINING_ROLES,
    CaseRows,
    RunCurves,
    Steps,
)
from parity_cli.model.sides import SIDES
from parity_cli.model.steps import StepRange
from parity_cli.model.wording import count
from parity_cli.terms.rules import matches
from parity_cli.terms.steps import among, spell

# Case evidence owes these in every row. Others may be null, but then on both sides.
_ALWAYS_OWED = (LOSS, GRAD_NORM, LR)


def non_finite(pair: Pair, span: StepRange) -> Iterator[Finding]:
    """Also at steps that only one side logged, and where both sides have the same NaN."""
    curves = {side: span.clip(curve) for side, curve in pair.sides.items()}
    bad = {side: curve.steps[~np.isfinite(curve.values)] for side, curve in curves.items()}
    if not any(map(len, bad.values())):
        return
    steps = np.union1d(*bad.values())
    step = int(steps[0])
    values = {side: _value_at(curve, step) for side, curve in curves.items()}
    shown = "  ".join(
        f"{side} {'not logged' if value is None else f'{value:.6g}'}"
        for side, value in values.items()
    )
    who = " and the ".join(side for side in SIDES if len(bad[side]))
    yield fail(
        "non_finite",
        f"{pair.name} is non-finite in the {who}, at {count(len(steps), 'step')}",
        step=step,
        stage=pair.stage,
        name=pair.name,
        details={
            "first": f"step {step}  {shown}",
            "next": f"look for an overflow at or before step {step}; no tolerance forgives it",
        },
        data={"steps": len(steps), **values},
    )


def _value_at(curve: Curve, step: int) -> float | None:
    values = StepRange(step, step).clip(curve).values
    return float(values[0]) if len(values) else None


def with_due_nulls(pair: Pair) -> Pair:
    """Before a scalar's first value, a null is lost only where the other side has a number."""

    def due(own: Curve, other: Curve) -> Curve:
        if not (own.null_steps and len(own.steps)):
            return own
        nulls = np.array(own.null_steps, np.int64)
        kept = (nulls >= own.steps[0]) | among(nulls, other.steps)
        return replace(own, null_steps=tuple(nulls[kept].tolist()))

    baseline, candidate = pair.baseline, pair.candidate
    return replace(pair, baseline=due(baseline, candidate), candidate=due(candidate, baseline))


def blank_scalars(sources: tuple[CurveSet, CurveSet], ruled: list[str]) -> Iterator[Finding]:
    """Scalars without one number. Only the loss is owed where neither side has any."""
    for side, own, other in zip(SIDES, sources, sources[::-1], strict=True):
        owed = {
            role: key for role, key in own.blank.items() if role == LOSS or other.keys_for(role)
        }
        for key in filter(other.curves.__contains__, own.empty):
            roles = [r for r in TRAINING_ROLES if key in (other.roles.get(r), own.blank.get(r))]
            if roles and not own.keys_for(roles[0]):
                owed.setdefault(roles[0], key)
            elif not roles and any(matches(key, glob) for glob in ruled):
                owed[key] = key
        for name, key in owed.items():
            yield blocked(
                "missing_value",
                f"{key} is null or empty in every row of the {side}",
                f"look for a NaN, which some writers store so, or add --ignore {name}",
                stage=STAGE_OF_ROLE.get(name),
                name=name,
                file=own.label,
            )


def missing_values(
    pair: Pair, runs: tuple[RunCurves, RunCurves], span: StepRange
) -> Iterator[Finding]:
    """Rows that should hold a number for this scalar, and do not."""
    strict = are_cases(runs)
    curves = (pair.baseline, pair.candidate)
    for side, run, own, other in zip(SIDES, runs, curves, curves[::-1], strict=True):
        if run.rows is not None and (strict or pair.name == LOSS):
            absent = _unfilled_rows(run.rows, pair, own, other)
            state, advice = "null, absent or not a number", "log it at every step"
        else:
            absent = np.array(own.null_steps, np.int64)
            if not pair.required:  # the other side may not log it there at all
                absent = absent[among(absent, other.steps) | np.isin(absent, other.null_steps)]
            state, advice = "null", "look for a NaN there, which some writers store as null"
        if len(absent := absent[span.of(absent)]):
            yield blocked(
                "missing_value",
                f"{own.key} is {state} in the {side} at {spell(absent)}",
                f"{advice}, or leave it out with --ignore {pair.name}",
                step=int(absent[0]),
                stage=pair.stage,
                name=pair.name,
                file=run.scalars.label,
            )


def _unfilled_rows(rows: CaseRows, pair: Pair, own: Curve, other: Curve) -> Steps:
    owed = rows.steps
    if pair.role in (GRAD_NORM, POST_CLIP_NORM):
        owed = owed[~among(owed, rows.skipped)]
    if pair.name not in _ALWAYS_OWED:
        owed = owed[among(owed, other.steps)]
    unfilled: Steps = owed[~among(owed, own.steps)]
    return unfilled


def skipped_by_one(baseline: CaseRows, candidate: CaseRows) -> Iterator[Finding]:
    """Steps whose gradients overflowed in one run and not in the other."""
    for side, own, other in zip(SIDES, (baseline, candidate), (candidate, baseline), strict=True):
        steps = own.skipped
        if len(steps := steps[among(steps, other.steps) & ~among(steps, other.skipped)]):
            yield fail(
                "step_skipped",
                f"only the {side} skipped {spell(steps)}, because its gradients overflowed",
                step=int(steps[0]),
                stage=Stage.REDUCTION,
                name=GRAD_NORM,
                details={"next": "compare the loss scales, and the gradients of the step before"},
            )
