"""Differences in what the two models hold: weights, rates of dropout and attributes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from parity_cli.capture.modules import joined
from parity_cli.capture.replay.calls import Call, Dropout
from parity_cli.capture.replay.dropouts import moved
from parity_cli.capture.replay.judging import baseline_name
from parity_cli.capture.replay.layouts import as_real, distance
from parity_cli.capture.replay.passes import is_dropout
from parity_cli.capture.replay.session import Session
from parity_cli.capture.replay.weights import Group
from parity_cli.model.finding import Finding, fail
from parity_cli.model.names import GRAD, MODEL_OUTPUT
from parity_cli.model.place import Stage
from parity_cli.model.report import NotChecked
from parity_cli.model.wording import apart, clipped, some
from parity_cli.terms.terms import Terms

_PLAIN = (bool, int, float, str, type(None), torch.dtype)
_OTHER_FORM = 1e-2  # weights further apart than this may be another form of the same function
_COPY = "load the same weights into both, or pass --copy-weights"


@dataclass
class WeightDifferences:
    findings: list[Finding] = field(default_factory=list)
    explained: set[nn.Module] = field(default_factory=set)  # the candidate's, whose gaps follow


def differing_weights(session: Session, faulty: Collection[Call]) -> WeightDifferences:
    """Weights without an equal FAIL, unless they are at work and give the same results."""
    found, other_form = WeightDifferences(), []
    replay, wrong = session.replay, {call.module for call in faulty}
    paths = session.baseline.paths
    for group in session.differing:
        owners = {
            call.nearest(lambda around: around.anchored).module
            for call in replay.calls
            if any(call.module is holder for _, holder in group.holders)
        }
        ours = [session.baseline.names[parameter] for parameter in group.baseline]
        theirs = [session.candidate.names[parameter] for parameter in group.candidate]
        twins = _of_one_shape(session, group)
        if twins and all(_same(session, *twin) for twin in twins) and _all_of(twins, group):
            continue  # they differ only in the sign of a zero
        idle = _idle(session, group)
        slipped = any(_is_slip(session, *twin) for twin in twins) or _nearly_fused(session, group)
        slipped &= not session.weights.reparametrised(group)
        if owners & wrong or slipped or (twins and idle):
            found.explained |= owners
            module = paths[group.holders[0][0]] or MODEL_OUTPUT
            found.findings.append(_weights_finding(session, module, twins, ours, theirs))
        elif idle:
            reason = "it has no partner, and these inputs do not reach it"
            session.not_checked += [NotChecked(name, reason) for name in idle]
        else:
            other_form += ours or theirs
    if other_form:
        reason = "it has no equal in the other model, so only its effect on these inputs was judged"
        session.not_checked += [NotChecked(name, reason) for name in other_form]
    exchanged: dict[str, str] = {}
    for holder, name in _exchanged(session, wrong):
        found.explained.add(holder)
        said = f"{name} holds the values of another of the baseline's weights"
        exchanged.setdefault(name.rpartition(".")[0] or MODEL_OUTPUT, said)
    found.findings += [_weights(*found_at) for found_at in exchanged.items()]
    for ours_held, theirs_held in replay.pairs:
        if text := _misplaced_rows(session, ours_held, theirs_held):
            found.explained.add(theirs_held)
            found.findings.append(_weights(paths[ours_held] or MODEL_OUTPUT, text))
        for name, text in _buffers(session, ours_held, theirs_held, saved=True):
            if theirs_held in wrong or name.startswith("running_"):
                found.explained.add(theirs_held)
                module = paths[ours_held] or MODEL_OUTPUT
                found.findings.append(_weights(module, f"{joined(paths[ours_held], name)} {text}"))
    return found


def _exchanged(session: Session, wrong: set[nn.Module]) -> Iterator[tuple[nn.Module, str]]:
    """Weights loaded into one another's places, with the innermost faulty module around each."""
    weights, ours = session.weights, {name: p for p, name in session.baseline.names.items()}
    if set(ours) != set(session.candidate.names.values()):
        return
    same = {
        parameter for group in session.groups for parameter in (*group.baseline, *group.candidate)
    }
    for parameter, name in session.candidate.names.items():
        if {parameter, ours[name]} <= same and weights.prints[parameter] != weights.prints[
            ours[name]
        ]:
            around = [module for module in wrong if parameter in set(weights.held(module))]
            if around:
                yield min(around, key=lambda module: len(weights.held(module))), name


def frozen_on_one_side(session: Session, terms: Terms) -> Iterator[Finding]:
    """The replay takes every gradient, even one that training would not."""
    sides = session.baseline, session.candidate
    found: dict[str, str] = {}
    if not session.gradients or not all(any(p.requires_grad for p in x.names) for x in sides):
        return  # a model that is frozen whole is meant for inference
    for pair in session.replay.pairs:
        path = session.baseline.paths[pair[0]]
        for role, (trained, fixed) in (("candidate", pair), ("baseline", pair[::-1])):
            for name, held in trained.named_parameters(recurse=False):
                as_buffer = name in dict(fixed.named_buffers(recurse=False))
                if (
                    as_buffer
                    and held.requires_grad
                    and not terms.ignores(GRAD + joined(path, name))
                ):
                    found[path or MODEL_OUTPUT] = f"{joined(path, name)} is a buffer in the {role}"
    for group in session.groups:
        ours, theirs = ({p.requires_grad for p in x} for x in (group.baseline, group.candidate))
        name = session.baseline.names[group.baseline[0]]
        reached = any(map(session.recording.gradients.reached, group.baseline))
        if ours != theirs and reached and not terms.ignores(GRAD + name):
            role = "candidate" if all(ours) or not any(theirs) else "baseline"
            module = name.rpartition(".")[0] or MODEL_OUTPUT
            found.setdefault(module, f"{name} is frozen in the {role} only")
    details = {"next": "set requires_grad alike, or pass --forward-only"}
    for module, message in found.items():
        yield fail("frozen_differs", message, name=module, stage=Stage.BACKWARD, details=details)


def _weights(module: str, text: str) -> Finding:
    message = f"the weights differ: {text}"
    return fail("weights_differ", message, name=module, stage=Stage.START, details={"next": _COPY})


def _weights_finding(
    session: Session,
    module: str,
    twins: list[tuple[Tensor, Tensor]],
    ours: list[str],
    theirs: list[str],
) -> Finding:
    for first, second in twins:
        if not _same(session, first, second):
            values = map(session.weights.as_replayed, (first, second))
            return _weights(module, f"{session.baseline.names[first]} {_how_far(*values)}")
    sides = (("baseline", ours), ("candidate", theirs))
    lone = " and ".join(f"the {role}'s {some(names, 3)}" for role, names in sides if names)
    return _weights(module, f"the other model has no equal of {lone}")


def _of_one_shape(session: Session, group: Group) -> list[tuple[Tensor, Tensor]]:
    """By name where there is one, else in order."""
    left, twins = {session.candidate.names[p]: p for p in group.candidate}, []
    for first in group.baseline:
        fitting = [name for name, second in left.items() if second.shape == first.shape]
        if fitting:
            own = session.baseline.names[first]
            twins.append((first, left.pop(own if own in fitting else fitting[0])))
    return twins


def _all_of(twins: list[tuple[Tensor, Tensor]], group: Group) -> bool:
    return len(twins) == len(group.baseline) == len(group.candidate)


def _same(session: Session, first: Tensor, second: Tensor) -> bool:
    return not distance(*map(session.weights.as_replayed, (first, second))).l2


def _is_slip(session: Session, first: Tensor, second: Tensor) -> bool:
    """A few other values, or all nearly the same. Folding a norm or a scale changes far more."""
    ours, theirs = map(session.weights.as_replayed, (first, second))
    changed = float((ours != theirs.to(ours.device)).float().mean())
    return changed > 0 and (changed < 0.5 or distance(ours, theirs).relative < _OTHER_FORM / 100)


def _nearly_fused(session: Session, group: Group) -> bool:
    """As many values, and nearly the same ones, in whatever shapes."""
    sides = group.baseline, group.candidate
    if len({sum(parameter.numel() for parameter in side) for side in sides}) > 1:
        return False
    flat = ([as_real(session.weights.as_replayed(p)).flatten() for p in side] for side in sides)
    return distance(*(torch.cat(side).sort().values for side in flat)).relative < _OTHER_FORM


def _misplaced_rows(session: Session, ours: nn.Module, theirs: nn.Module) -> str | None:
    """A table's rows are reached only by their own tokens, so the replay may not see them move."""
    if not isinstance(ours, nn.Embedding) or not isinstance(theirs, nn.Embedding):
        return None
    first, second, weights = ours.weight, theirs.weight, session.weights
    if first not in weights.prints or first in weights.in_order or first.shape != second.shape:
        return None
    if weights.prints[first] != weights.prints.get(second) or not _is_slip(session, first, second):
        return None
    return f"{session.baseline.names[first]} {_how_far(*map(weights.as_replayed, (first, second)))}"


def _idle(session: Session, group: Group) -> list[str]:
    passes = (session.recording, group.baseline), (session.replay, group.candidate)
    return [
        run.side.names[parameter]
        for run, parameters in passes
        for parameter in parameters
        if not (run.gradients.reached(parameter) if session.gradients else parameter in run.read)
    ]


def _how_far(ours: Tensor, theirs: Tensor) -> str:
    theirs = theirs.to(ours.device)
    changed = int((ours != theirs).sum())
    text = f"differs in {changed:,} of {ours.numel():,} values"
    return f"{text}, by a relative L2 error of {distance(ours, theirs).relative:.2g}"


def _buffers(
    session: Session, ours: nn.Module, theirs: nn.Module, saved: bool
) -> Iterator[tuple[str, str]]:
    others = dict(theirs.named_buffers(recurse=False))
    for name, buffer in ours.named_buffers(recurse=False):
        other = others.get(name)
        if other is None or saved == (name in ours._non_persistent_buffers_set):
            continue
        if saved and (other.shape != buffer.shape or not buffer.is_floating_point()):
            continue
        if other.shape != buffer.shape:
            yield name, f"has the shape {list(buffer.shape)} → {list(other.shape)}"
        elif buffer.numel() and not _same(session, buffer, other):
            yield name, _how_far(*map(session.weights.as_replayed, (buffer, other)))


def _shown(value: object) -> str | None:
    items = value if isinstance(value, tuple | list) else [value]
    if all(isinstance(item, _PLAIN) for item in items):
        return clipped(repr(tuple(value) if isinstance(value, list) else value), 60)
    return getattr(value, "__name__", None) if callable(value) else None


def differing_attributes(session: Session, ours: nn.Module, theirs: nn.Module) -> dict[str, str]:
    """Plain values and buffers that a checkpoint does not hold, by name."""
    ours, theirs = (getattr(module, "_orig_mod", module) for module in (ours, theirs))
    found = dict(_buffers(session, ours, theirs, saved=False))
    for name, first in vars(ours).items():
        second = vars(theirs).get(name, first)
        if name.startswith("_") or (name == "training" and session.baseline.evaluate):
            continue
        if isinstance(first, Tensor) and isinstance(second, Tensor):
            if first.shape == second.shape and first.numel() and distance(first, second).l2:
                found[name] = _how_far(first.detach(), second.detach())
        elif isinstance(first, float) and isinstance(second, float) and first != second:
            found[name] = " → ".join(apart(first, second))
        elif (texts := (_shown(first), _shown(second)))[0] != texts[1] and all(texts):
            found[name] = f"{texts[0]} → {texts[1]}"
    return found


def _dropouts(session: Session) -> dict[Call, tuple[list[Dropout], list[Dropout]]]:
    """Both models', by the candidate's innermost paired call."""
    replay = session.replay
    partners = {call.partner: call for call in replay.calls if call.partner}
    rates: dict[Call, tuple[list[Dropout], list[Dropout]]] = defaultdict(lambda: ([], []))
    for call in replay.recording.calls:
        rates[partners[call.nearest(partners.__contains__)]][0].extend(call.dropouts)
    for call in replay.calls:
        rates[call.nearest(lambda around: around.partner is not None)][1].extend(call.dropouts)
    return rates


def moved_dropouts(session: Session, terms: Terms, error: float) -> Iterator[Finding]:
    wrong, unknown = moved(_dropouts(session), error)
    for name in dict.fromkeys(map(baseline_name, sorted(wrong, key=lambda call: call.index))):
        if not terms.ignores(name):
            message = f"{name} applies dropout to other values than the baseline does"
            yield fail("dropout_differs", message, name=name, stage=Stage.FORWARD)
    if names := list(dict.fromkeys(map(baseline_name, unknown))):
        reason = "no gradient reaches it, or it lies inside a kernel"
        session.not_checked.append(NotChecked(f"the place of dropout in {some(names, 3)}", reason))


def differing_dropouts(session: Session) -> Iterator[Finding]:
    """In eval mode a function is often given no rate, so there a missing one says nothing."""
    rates = _dropouts(session)
    totals = [Counter(x for both in rates.values() for x in both[at] if x.rate) for at in (0, 1)]
    seen = set()
    for call, (first, second) in rates.items():
        if call.partner is None or call.module in seen:
            continue
        named = _named_rates(call.partner.module), _named_rates(call.module)
        changed = [name for name, rate in named[0].items() if named[1].get(name, rate) != rate]
        ours, theirs = ({x.rate for x in side if x.active and x.rate} for side in (first, second))
        differs, mode = ours != theirs, " in eval mode" * (not call.module.training)
        if not differs and not ours:
            ours, theirs, mode = {x.rate for x in first}, {x.rate for x in second}, ""
            differs = not (ours <= theirs or theirs <= ours)
        if changed:
            text = f"{changed[0]} is {named[0][changed[0]]:g} → {named[1][changed[0]]:g}"
        elif differs and totals[0] != totals[1]:
            text = " → ".join(some(sorted(side)) or "none" for side in (ours, theirs)) + mode
        else:
            continue
        seen.add(call.module)
        name = baseline_name(call)
        yield fail("dropout_differs", f"{name} has another rate of dropout: {text}", name=name)


def _named_rates(module: nn.Module) -> dict[str, float]:
    numbers = {k: v for k, v in vars(module).items() if type(v) in (int, float) and 0 <= v <= 1}
    found = {name: rate for name, rate in numbers.items() if "drop" in name}
    for name, child in module.named_children():
        if is_dropout(child):
            found |= {f"{name}.{k}": v for k, v in vars(child).items() if k in ("p", "drop_prob")}
    return found
