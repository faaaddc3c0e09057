"""The curves check: loss, gradient norms, learning rate, input identity and chosen scalars."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from parity_cli.checks.job import Job, Outcome, Side
from parity_cli.model.curves import Curve, CurveSet
from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.model.finding import Finding
from parity_cli.model.run_curves import LOSS, PERFORMANCE_ROLES, TRAINING_ROLES, RunCurves
from parity_cli.model.sides import SIDES
from parity_cli.readers.declared import read_declared
from parity_cli.readers.runs import case_metrics, has_curves, may_hold_input_hashes, read_run
from parity_cli.terms.coverage import Extent, lost_steps
from parity_cli.terms.naming import Naming
from parity_cli.terms.options import Options
from parity_cli.terms.terms import Terms
from parity_cli.terms.timeline import Timeline

if TYPE_CHECKING:
    from parity_cli.checks.curves.request import Request


def presence(job: Job) -> tuple[bool, bool]:
    return _present(job.baseline, job.options), _present(job.candidate, job.options)


def _present(side: Side, options: Options) -> bool:
    return bool(options.pattern) or side.load(has_curves)


def run(job: Job) -> Outcome:
    from parity_cli.checks.curves.compare import compare_curves

    request = _request(job)
    runs = [_readable(job, role, request.metrics) for role in SIDES]
    ours, theirs = (run.scalars for run in runs)
    if job.terms.naming.renames:
        theirs = _as_baseline(ours, theirs, job.terms.naming)
        runs = [
            replace(runs[0], scalars=_with_roles(ours, theirs)),
            replace(runs[1], scalars=theirs),
        ]
    result, evidence = compare_curves(runs[0], runs[1], job.terms, request)
    result = replace(result, findings=[_with_fields(f, job) for f in result.findings])
    return Outcome(result, evidence, evidence.inputs_part_at, _extents(runs))


def _as_baseline(ours: CurveSet, theirs: CurveSet, naming: Naming) -> CurveSet:
    if theirs.ranks and ours.ranks.keys() == theirs.ranks.keys():
        ranks = {r: _as_baseline(ours.ranks[r], own, naming) for r, own in theirs.ranks.items()}
        theirs = replace(theirs, ranks=ranks)
    spelling, notes = naming.as_baseline(*({*s.curves, *s.empty} for s in (ours, theirs)))
    return _renamed(theirs, spelling, ours.roles, notes) if spelling else theirs


def _with_roles(ours: CurveSet, theirs: CurveSet) -> CurveSet:
    """It may be the candidate's name that tells the role of a renamed key."""
    gained = {
        role: key
        for role, key in theirs.roles.items()
        if key in ours.curves and not ours.keys_for(role) and role not in ours.blank
    }
    ranks = {
        rank: _with_roles(own, theirs.ranks.get(rank, own)) for rank, own in ours.ranks.items()
    }
    return replace(ours, roles=ours.roles | gained, ranks=ranks)


def _with_fields(found: Finding, job: Job) -> Finding:
    if found.code != "inputs_differ" or found.step is None:
        return found
    from parity_cli.checks.curves.inputs import with_fields
    from parity_cli.readers.identities import read_identity

    steps = found.step, found.step - job.terms.timeline.offset
    rows = (side.load(read_identity, step) for side, step in zip(job.sides, steps, strict=True))
    ours, theirs = (row.input_identity.fields if row and row.input_identity else {} for row in rows)
    return with_fields(found, ours, theirs)


def _renamed(
    scalars: CurveSet, spelling: dict[str, str], roles: dict[str, str], notes: list[str]
) -> CurveSet:
    """A key that takes the baseline's spelling takes its role too."""
    curves = {spelling.get(key, key): curve for key, curve in scalars.curves.items()}
    own = {role: spelling.get(key, key) for role, key in scalars.roles.items()}
    own |= {role: key for role, key in roles.items() if key in spelling.values() and key in curves}
    return replace(
        scalars,
        curves={key: replace(curve, key=key) for key, curve in curves.items()},
        roles=own,
        blank={role: spelling.get(key, key) for role, key in scalars.blank.items()},
        empty=[spelling.get(key, key) for key in scalars.empty if key not in scalars.curves],
        ambiguous={
            role: [spelling.get(key, key) for key in keys]
            for role, keys in scalars.ambiguous.items()
            if role not in own
        },
        notes=[*scalars.notes, *notes],
    )


def extents(job: Job) -> tuple[Extent, Extent]:
    return _extents([_readable(job, role, ()) for role in SIDES])


def _extents(runs: list[RunCurves]) -> tuple[Extent, Extent]:
    ours, theirs = (Extent(steps=run.rows.steps if run.rows else None) for run in runs)
    return ours, theirs


def tell(job: Job) -> Terms:
    return job.terms.with_inputs_parting(inputs_part_at(job))


def inputs_part_at(job: Job) -> int | None:
    """The first step at which case evidence shows that the two runs saw different batches."""
    if job.options.trust_inputs or not all(s.load(may_hold_input_hashes) for s in job.sides):
        return None
    from parity_cli.checks.curves.inputs import first_differing_step
    from parity_cli.terms.steps import shifted

    request = _request(job)
    baseline = _readable(job, "baseline", request.metrics).rows
    candidate = shifted(
        _readable(job, "candidate", request.metrics), job.terms.timeline.offset
    ).rows
    return first_differing_step(baseline, candidate) if baseline and candidate else None


def load_run(
    side: Side,
    options: Options,
    role: str,
    metrics: tuple[str, ...] | None = (),
    *,
    renamed: bool = False,
) -> RunCurves:
    """One side's curves, as the baseline or the candidate. None for `metrics` reads them all."""
    wanted = None
    if metrics is not None and side.load(case_metrics) is None:
        # Any key may be renamed into a wanted one.
        metrics = None if renamed else tuple(dict.fromkeys((*options.metric, *metrics)))
    if metrics is not None:
        wanted = tuple(name for metric in metrics for name in (metric, *metric.split("=", 1)))
    choice = _run_name(options, role), options.pattern
    if side.load(case_metrics) is None:
        earlier = side.load(_asked_of, *choice)
        covering = (w for w in earlier if w is None or (wanted is not None and {*wanted} <= {*w}))
        wanted = next(covering, wanted)
        earlier.append(wanted)
    return side.load(read_run, *choice, wanted)


def _asked_of(*source: object) -> list[tuple[str, ...] | None]:
    """What was wanted of a source so far, so that a reading which covers a later wish serves it."""
    return []


def whole_run(
    side: Side, options: Options, role: str, metrics: tuple[str, ...] | None
) -> RunCurves:
    """For commands that take a run by itself: it raises where the run lacks anything."""
    from parity_cli.checks.curves.selection import unmet_runs

    run = load_run(side, options, role, metrics)
    declared = side.load(read_declared)
    for problem in (*run.scalars.problems, *declared.damage, *unmet_runs(run.scalars, run.scalars)):
        raise problem
    timeline = Timeline(span=options.step_range, offset=options.step_offset)
    for lost in lost_steps(role, declared, _extents([run, run])[0], timeline):
        raise EvidenceError(side.location, lost.message, lost.details["next"], code="missing_steps")
    return run


def loss_curve(side: Side, options: Options, role: str = "baseline") -> Curve:
    """The loss, or the first chosen metric, of one undamaged side."""
    from parity_cli.checks.curves.selection import require_key, split_metric
    from parity_cli.terms.steps import shifted

    whole = whole_run(side, options, role, tuple(options.metric))
    scalars = shifted(whole, options.step_offset if role == "candidate" else 0).scalars
    names = split_metric(options.metric[0] if options.metric else LOSS, scalars)
    key = require_key(scalars, names[role == "candidate"])
    return options.step_range.clip(scalars.curves[key])


def describe(side: Side, options: Options) -> dict[str, Any]:
    if not _present(side, options):
        return {}
    from parity_cli.checks.curves.selection import several_runs, with_chosen_roles

    scalars = with_chosen_roles(load_run(side, options, "baseline", None).scalars, options.metric)
    roles = {key: role for role, key in scalars.roles.items() if role in TRAINING_ROLES}
    # A key that merely spells a role must not hide the scalar that has the role.
    names = {key: f"{key} (other)" for key in scalars.curves if key in roles.values()} | roles
    choices = [
        f"several keys could be the {role}: {', '.join(keys)}; choose with --metric"
        for role, keys in scalars.ambiguous.items()
        if role not in PERFORMANCE_ROLES
    ]
    if scalars.runs and choices:
        unchosen = several_runs(scalars)
        choices = [f"{unchosen}; {unchosen.next_step}"]
    keys = dict.fromkeys((*roles, *scalars.curves))
    return {
        "curves": {names.get(key, key): _facts(scalars.curves[key]) for key in keys},
        "curves_source": {"file": scalars.label, "format": scalars.format},
        "notes": [*filter(None, [scalars.example]), *choices, *scalars.notes],
        "problems": scalars.problems,
    }


def _facts(curve: Curve) -> dict[str, Any]:
    import numpy as np

    from parity_cli.checks.curves.resolution import spell_precision

    steps = curve.steps[:: max(len(curve.steps) - 1, 1)].tolist() if curve.has_steps else []
    values = curve.values[:: max(len(curve.values) - 1, 1)].tolist()
    return {
        "source_key": curve.key if curve.named else None,
        "count": len(curve.values),
        "first_step": steps[0] if steps else None,
        "last_step": steps[-1] if steps else None,
        "first": values[0] if values else None,
        "last": values[-1] if values else None,
        "non_finite": int(np.count_nonzero(~np.isfinite(curve.values))),
        "repeated": curve.repeated,
        "precision": spell_precision(curve.precision),
        "interval_mean": curve.interval_mean,
    }


def _readable(job: Job, role: str, metrics: tuple[str, ...]) -> RunCurves:
    """A side that cannot be read has no curves, so that the other side's faults show too."""
    from parity_cli.checks.curves.selection import ruled_names

    side = job.baseline if role == "baseline" else job.candidate
    try:
        ruled = ruled_names(job.terms)
        wanted = None if any(set(glob) & set("*?[") for glob in ruled) else (*metrics, *ruled)
        return load_run(side, job.options, role, wanted, renamed=bool(job.terms.naming.renames))
    except EvidenceError as error:
        return RunCurves(CurveSet(str(side.location), "unreadable", {}, problems=[error]))


def _request(job: Job) -> Request:
    from parity_cli.checks.curves.request import Request

    options = job.options
    metrics = (*options.metric, *job.terms.policy.curves.metrics)
    if any(not all(metric.split("=", 1)) for metric in metrics):
        raise UsageError("--metric takes a key, or BASE=CAND with a key on both sides of the =.")
    return Request(
        metrics=metrics,
        require_inputs=options.require_inputs,
        assume_same_inputs=options.assume_same_inputs,
        trust_inputs=options.trust_inputs,
    )


def _run_name(options: Options, role: str) -> str | None:
    """From --run NAME, --run BASE=CAND or the flag given twice. An empty name chooses nothing."""
    names = list(options.run)
    if len(names) > 2:
        raise UsageError("--run takes one name for both sides, or BASE=CAND.")
    if len(names) == 1:
        names = names[0].split("=", 1)
    return (names[-1 if role == "candidate" else 0] or None) if names else None
