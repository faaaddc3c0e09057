"""The checks of a `compare_models` report: which modules are at fault, and what was judged."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from parity_cli.capture.replay import exhibits, state
from parity_cli.capture.replay.attention import attention_causes
from parity_cli.capture.replay.caller import seen_by_caller
from parity_cli.capture.replay.calls import Call, Gap, Port
from parity_cli.capture.replay.causes import causes_of
from parity_cli.capture.replay.judging import CHECK, DEFAULT, WIDENED_LIMIT, Judge, Judged
from parity_cli.capture.replay.judging import baseline_name as name_of
from parity_cli.capture.replay.passes import ModelFailed
from parity_cli.capture.replay.replaying import differing_arguments
from parity_cli.capture.replay.session import Session
from parity_cli.diagnose.guard import noting_faults
from parity_cli.model.finding import Finding, blocked, fail
from parity_cli.model.names import MODEL_OUTPUT
from parity_cli.model.place import Stage
from parity_cli.model.report import Cause, CheckResult, Divergence, NotChecked, conclude
from parity_cli.model.verdict import Verdict
from parity_cli.model.wording import clipped, some
from parity_cli.terms.terms import Terms

_MOST_EXPLAINED = 12
_ONLY_NOISE = 0.1  # the error of a gradient that is zero in exact arithmetic


def report_of(session: Session, terms: Terms) -> tuple[list[CheckResult], dict[str, Any]]:
    """The checks, and the report's other fields."""
    try:
        findings = list(_about_outputs(session, terms))
        if not session.outputs.matches:
            checks = [conclude(CHECK, findings, compared=0, notes=session.notes)]
            return checks, {"first_divergence": _first_divergence(checks)}
        return _replayed(session, terms, findings)
    except ModelFailed as failure:
        return [conclude(CHECK, [_could_not_run(failure)], compared=0, notes=session.notes)], {}


def _could_not_run(failure: ModelFailed) -> Finding:
    where = "its backward pass" if failure.backward else failure.path or "its forward pass"
    advice = "make it run on these inputs; a candidate may have inputs of its own"
    if failure.backward or "grad" in str(failure):
        advice = "if the model is for inference only, pass --forward-only"
    message = clipped(f"the {failure.side.role} raised in {where}: {failure}")
    return blocked("model_failed", message, advice, name=failure.path or None)


def _about_outputs(session: Session, terms: Terms) -> Iterator[Finding]:
    outputs = session.outputs
    for ours, theirs in outputs.misshapen:
        first, second = outputs.baseline[ours], outputs.candidate[theirs]
        kinds = " → ".join(f"{x.dtype} {list(x.shape)}" for x in (first, second))
        message = f"the output {ours} is {kinds}".replace("  ", " ").replace("torch.", "")
        if not terms.ignores(ours or MODEL_OUTPUT):
            yield fail("shape_mismatch", message, name=MODEL_OUTPUT, stage=Stage.LOSS)
    if holes := [path for path in outputs.holes if not terms.ignores(path)]:
        message = f"the candidate's output lacks {some(holes, 3)}"
        yield fail("output_missing", message, name=MODEL_OUTPUT, stage=Stage.LOSS)
    for role, paths in zip(("baseline", "candidate"), outputs.lone, strict=True):
        reason = f"only the {role} returns it"
        session.not_checked += [NotChecked(f"output {path}".strip(), reason) for path in paths]
    for path, other, _ in outputs.matches:
        value, shape = outputs.baseline[path], outputs.candidate[other].shape
        if path in outputs.plain and value.shape != shape:
            note = f"the output {path} is laid out otherwise: {list(value.shape)} → {list(shape)}"
            session.notes.append(note.replace("  ", " "))
        spoilt = not value.isfinite().any() or (value.isnan().any() and not terms.tensors.equal_nan)
        if path in outputs.plain and spoilt and not terms.ignores(path or MODEL_OUTPUT):
            message = f"the baseline's output {path} is not finite".replace("  ", " ")
            advice = "use other inputs, or --equal-nan where some NaN is meant"
            yield blocked("baseline_not_finite", message, advice)
    if not outputs.matches and not outputs.misshapen:
        message = "the two models return no tensor that can be compared"
        yield blocked("nothing_compared", message, "make each return a tensor")


def _replayed(
    session: Session, terms: Terms, findings: list[Finding]
) -> tuple[list[CheckResult], dict[str, Any]]:
    judge = Judge(session, terms, session.replay)
    judged = judge.all_gaps()
    faults = _faults(judged)
    weights = state.differing_weights(session, [found[0].owner for found in faults.values()])
    held = [*weights.findings, *state.differing_dropouts(session)]
    held += state.frozen_on_one_side(session, terms)
    findings += [found for found in held if not terms.ignores(found.name or "")]
    if not faults:
        looser = any(x.gap.error > DEFAULT and x.source != WIDENED_LIMIT for x in judged)
        judged += judge.final_outputs(looser or bool(judge.ignored))
        faults = _faults(judged)
    in_eager = set(faults)
    if not faults and (compiled := session.compiled()):
        judged += Judge(session, terms, compiled).all_gaps()
        faults = _faults(judged)
        session.notes.append("compiled modules were replayed eagerly, and then compiled as a whole")
    findings += seen_by_caller(session, terms)
    if not faults and not any(found.code == "dropout_differs" for found in held):
        error = max((x.gap.error for x in judged if x.gap.error < _ONLY_NOISE), default=0.0)
        findings += state.moved_dropouts(session, terms, error)
    own = {module: found for module, found in faults.items() if module not in weights.explained}
    findings += [_finding(session, found, module in in_eager) for module, found in own.items()]
    session.not_checked += [NotChecked(name, "ignored") for name in judge.ignored]
    causes: list[Cause] = []
    with noting_faults(session.notes):
        causes = _causes(session, [found[0] for module, found in own.items() if module in in_eager])
    precision = exhibits.precision_check(session, judge, terms, faults)
    checks = [exhibits.models_check(session, judged, findings), *precision]
    return checks, {"first_divergence": _first_divergence(checks), "causes": causes}


def _faults(judged: Collection[Judged]) -> dict[nn.Module, list[Judged]]:
    """The failures of each faulty module of the candidate, in order of time."""
    failed = [found for found in judged if not found.passes]
    faults = defaultdict(list)
    at_ports = {found.owner.module for found in failed if isinstance(found.gap.at, Port)}
    for found in failed:
        around = found.owner.parent
        if found.gap.backward and found.owner.overwrites and around and around.module in at_ports:
            continue  # it is the gradient of what the parent went on to use
        users = {user.module for user in found.gap.users}
        # A tied weight's gradient follows from a fault in any module that uses it.
        if found.owner.module in at_ports or not users & at_ports:
            faults[found.owner.module].append(found)
    return faults


def _what(gap: Gap, owner: Call) -> str:
    port = gap.at
    if not isinstance(port, Port):
        return f"the gradient of {gap.label}"
    which = "" if port.main and port.call.parent else f" {port.path}".rstrip()
    if gap.final:
        return f"its final output{which}, when nothing is put in on the way,"
    if port.value is port.call.buffers.get(port.path):
        return f"the update of its buffer {port.path}"
    if gap.call is owner:
        return f"the gradient of its input{which}" if gap.backward else f"its output{which}"
    if gap.backward:
        return f"the gradient of the {port.end}{which} of {port.call.name}"
    if port.end == "input":
        return f"the input{which} that it gives to {port.call.name}"
    return f"the output{which} of {port.call.name}"


def _finding(session: Session, failures: list[Judged], eager: bool) -> Finding:
    first = failures[0]
    gap, owner, name = first.gap, first.owner, name_of(first.owner)
    alias = "" if owner.name == name else f" (the candidate's {owner.name})"
    subject = f"{name}{alias}" if owner.parent else "the model's own code"
    size = f"by a relative L2 error of {gap.error:.2g}"
    if gap.distance.l2 != gap.distance.l2 or gap.distance.l2 == float("inf"):
        size = "in where it is NaN or infinite"
    elif not gap.distance.scale:
        size = "from the baseline's, which is zero"
    details = {"limit": first.source, "allowed": f"{first.allowed:.2g}"}
    if first.allowed == DEFAULT:
        del details["allowed"]
    if others := list(dict.fromkeys(_what(found.gap, owner) for found in failures))[1:]:
        details["also"] = some(others, 2)
    partner, attributes = owner.partner or owner, {}
    with noting_faults(session.notes):
        attributes = state.differing_attributes(session, partner.module, owner.module)
    if attributes:
        details["differs"] = "; ".join(f"{key} {text}" for key, text in attributes.items())
    if arguments := [path for path, _, _ in differing_arguments(partner, owner)]:
        details["is given"] = f"another {some(arguments)} than the baseline's"
    when = "" if eager else ", only when it is compiled"
    return fail(
        "module_differs",
        f"{subject}: {_what(gap, owner)} differs {size}{when}",
        name=name,
        stage=Stage.BACKWARD if gap.backward else Stage.FORWARD,
        order=session.replay.gaps.index(gap) if eager and not gap.final else None,
        details=details,
        data={"candidate": owner.name, "rel_l2": gap.error, "attributes": attributes},
    )


def _causes(session: Session, failures: list[Judged]) -> list[Cause]:
    explained = {}
    for found in failures[:_MOST_EXPLAINED]:
        owner = found.owner
        attributes = state.differing_attributes(
            session, (owner.partner or owner).module, owner.module
        )
        explained[owner] = causes_of(session.replay, owner, found.gap, attributes)
    forward = [found.owner for found in failures[:_MOST_EXPLAINED] if not found.gap.backward]
    unexplained = [owner for owner in forward if not explained[owner]]
    explained |= {owner: [cause] for owner, cause in attention_causes(session, unexplained).items()}
    return [cause for causes in explained.values() for cause in causes]


def _first_divergence(checks: list[CheckResult]) -> Divergence | None:
    for check in checks:
        failures = [found for found in check.findings if found.verdict is Verdict.FAIL]
        if failures and check.gated:
            first = failures[0]
            place: dict[str, Any] = {"name": first.name, "stage": first.stage, "order": first.order}
            return Divergence(check=check.name, message=first.message, **place)
    return None
