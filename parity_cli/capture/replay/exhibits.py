"""What a report shows beside its findings: the error by module, and how much was judged."""

from collections.abc import Collection, Iterator

from torch import nn

from parity_cli.capture.replay.calls import Gap, Port
from parity_cli.capture.replay.judging import CHECK, WIDENED_LIMIT, Judge, Judged, baseline_name
from parity_cli.capture.replay.precision import NOTABLE_RATIO, Exactness
from parity_cli.capture.replay.session import Session
from parity_cli.model.exhibits import ErrorCell, TensorRow
from parity_cli.model.finding import Finding, blocked, fail
from parity_cli.model.names import ACT, ACT_GRAD, pattern_of
from parity_cli.model.place import Stage
from parity_cli.model.report import CheckResult, NotChecked, conclude
from parity_cli.model.tensors import dtype_name
from parity_cli.model.verdict import Verdict
from parity_cli.model.wording import count, some
from parity_cli.terms.terms import Terms

PRECISION = "precision"


def _row_name(gap: Gap, owner: str) -> str:
    if isinstance(gap.at, Port) and not gap.final:
        return (ACT_GRAD if gap.backward else ACT) + owner
    return gap.name


def _stage(gap: Gap) -> Stage:
    return Stage.BACKWARD if gap.backward else Stage.FORWARD


def models_check(session: Session, judged: list[Judged], findings: list[Finding]) -> CheckResult:
    rows: dict[str, Judged] = {}
    modules: dict[str, Judged] = {}
    for found in judged:
        owner = baseline_name(found.owner)
        for worst, key in ((rows, _row_name(found.gap, owner)), (modules, owner)):
            worst[key] = max(worst.get(key, found), found, key=lambda each: each.over_limit)
    coverage = _coverage(session, judged)
    return conclude(
        CHECK,
        findings,
        compared=len(modules),
        unit="modules",
        limits=list(dict.fromkeys(found.source for found in judged)),
        notes=[*_notes(session, judged, coverage), *session.notes],
        not_checked=[*session.not_checked, *_without_gradient(session)],
        tensors=[
            TensorRow(
                name=name,
                stage=_stage(found.gap),
                order=order,
                verdict=Verdict.PASS if found.passes else Verdict.FAIL,
                max_abs=found.gap.distance.max_abs if isinstance(found.gap.at, Port) else None,
                rel_l2=found.gap.error,
                pcc=None,
                over_limit=found.over_limit,
            )
            for order, (name, found) in enumerate(rows.items())
        ],
        error_map=[
            ErrorCell(name=name, step=None, over_limit=found.over_limit, rel_l2=found.gap.error)
            for name, found in modules.items()
        ],
        data=coverage,
    )


def _coverage(session: Session, judged: list[Judged]) -> dict[str, object]:
    calls, held = session.recording.calls, session.weights.held
    alone = {found.owner.partner for found in judged if found.owner.parent is not None}
    inside = [call for call in calls if any(around in alone for around in call.outward())]
    operators = sum(call.operators.total() for call in calls)
    pairs = {c.partner.name: c.name for c in session.replay.calls if c.partner and c.parent}
    weighted = {call.name for call in calls[1:] if held(call.module)}
    compared = {p for x in judged if not isinstance(x.gap.at, Port) for p in x.gap.at.baseline}
    parameters = sum(parameter.numel() for parameter in session.baseline.names)
    return {
        "pairs": pairs,
        "unpaired": sorted(weighted - set(pairs)),
        "modules_with_weights": len(weighted),
        "share_of_operators": sum(call.operators.total() for call in inside) / max(operators, 1),
        "share_of_gradients": sum(p.numel() for p in compared) / max(parameters, 1),
    }


def _notes(session: Session, judged: list[Judged], coverage: dict[str, object]) -> Iterator[str]:
    replay = session.replay
    if not coverage["pairs"]:
        yield "no module pairs, so the models were judged only as a whole, by their final outputs"
    else:
        yield (
            f"{coverage['share_of_operators']:.0%} of the baseline's operators ran in a module "
            "that was judged on its own, and the rest as the model's own code; gradients were "
            f"compared for {coverage['share_of_gradients']:.0%} of its parameters"
        )
    if coarse := [found for found in judged if found.coarse]:
        names = list(dict.fromkeys(baseline_name(found.owner) for found in coarse))
        least = max(
            found.allowed for found in coarse if not found.gap.backward or found is coarse[0]
        )
        yield (
            f"{some(names, 3)} cannot run in float32, and was judged in 16 bits: a fault that "
            f"changes the output by less than {least:.2%} may go unseen"
        )
    if widened := [found for found in judged if found.passes and found.source == WIDENED_LIMIT]:
        worst = max(widened, key=lambda found: found.allowed)
        yield (
            f"the limit was widened for {count(len(widened), 'tensor')}, up to "
            f"{worst.allowed:.2g} for {worst.gap.name}"
        )
    released = [g.at.call for g in replay.gaps if not g.forced and isinstance(g.at, Port)]
    for calls, why in ((released, "divide the work"), (replay.rearranged, "order the values")):
        if roles := sorted({pattern_of(call.name) for call in calls}):
            yield f"the models {why} differently at {some(roles, 3)}; the parent was judged"
    if ties := replay.choices.followed:
        yield f"{count(ties, 'tie')} among scores, as in routing, went the baseline's way"
    for side in (session.baseline, session.candidate):
        if side.rounded:
            yield f"the {side.role}'s weights were rounded to {session.weights.grain}"
    for group in session.groups:
        if group.in_order and len(group.baseline) != len(group.candidate):
            role = "baseline" if len(group.baseline) == 1 else "candidate"
            yield f"{session.baseline.names[group.baseline[0]]} is tied in the {role} only"


def _without_gradient(session: Session) -> Iterator[NotChecked]:
    reached = session.recording.gradients.reached
    for parameter, name in session.baseline.names.items() if session.gradients else ():
        if not reached(parameter):
            yield NotChecked(f"grad/{name}", "these inputs give it no gradient")


def precision_check(
    session: Session, judge: Judge, terms: Terms, faulty: Collection[nn.Module]
) -> list[CheckResult]:
    """A note, unless the policy bounds the ratio."""
    bound, dtype = terms.policy.module_replay.max_precision_ratio, session.candidate.narrow
    if dtype is None:
        return []
    worst: dict[str, Exactness] = {}
    biased: dict[str, Exactness] = {}
    for found in judge.exactness.values():
        name = baseline_name(found.gap.owner)
        if found.gap.owner.module not in faulty and not terms.ignores(name):
            worst[name] = max(worst.get(name, found), found, key=lambda each: each.ratio)
            if found.biased:
                biased.setdefault(name, found)
    if not worst:
        message = f"no module could be replayed in {dtype_name(dtype)}"
        finding = blocked("nothing_compared", message, "see what the models check did not check")
        return [] if bound is None else [conclude(PRECISION, [finding], compared=0)]
    limit = NOTABLE_RATIO if bound is None else bound
    ranked = sorted(worst, key=lambda name: -worst[name].ratio)
    over = [name for name in ranked if worst[name].ratio > limit]

    def less_exact(name: str) -> str:
        found = worst[name]
        return (
            f"in {dtype_name(dtype)}, {name} has {found.ratio:.2g} times the baseline's error: "
            f"{found.candidate:.2g} against {found.baseline:.2g}, in {found.gap.name}"
        )

    notes = [less_exact(ranked[0]) + "; no module has a higher ratio"]
    if over[1:]:
        notes.append(f"also above {limit:g} times: {some(over[1:])}")
    if biased:
        slopes = [f"{name} ({found.slope:+.2%})" for name, found in biased.items()]
        notes.append(f"errors lean one way, as after truncation, in {some(slopes)}")
    findings = [
        fail("less_exact", less_exact(name), name=name, stage=_stage(worst[name].gap))
        for name in over
        if bound is not None
    ]
    source = f"max_precision_ratio={limit:g} ({terms.source})"
    shares = {name: found.ratio / (limit or 1e-30) for name, found in worst.items()}
    result = conclude(
        PRECISION,
        findings,
        compared=len(worst),
        unit="modules",
        gated=bound is not None,
        limits=[] if bound is None else [source],
        notes=notes,
        error_map=[
            ErrorCell(name=name, step=None, over_limit=shares[name], rel_l2=found.candidate)
            for name, found in worst.items()
        ],
        data={"ratios": {name: found.ratio for name, found in worst.items()}, "biased": [*biased]},
    )
    return [result]
