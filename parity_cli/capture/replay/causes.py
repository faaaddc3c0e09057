"""Why a module differs, where its tensors show it. Each cause is tested against the values."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from parity_cli.capture.replay.calls import Call, Gap, Port
from parity_cli.capture.replay.judging import baseline_name
from parity_cli.capture.replay.layouts import as_real, distance, norm, same_values
from parity_cli.capture.replay.replaying import Replay
from parity_cli.model.report import Cause
from parity_cli.model.tensors import dtype_name

_LEFT_OVER = 0.05  # of the difference, which an explanation may leave unexplained
_ROPE = re.compile("rope|rotary|theta|freq", re.IGNORECASE)
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu_squared": lambda x: x.relu().square(),
    **{
        name: getattr(functional, name)
        for name in ("relu", "relu6", "leaky_relu", "elu", "silu", "mish", "hardswish", "softplus")
    },
}


def factor_between(ours: Tensor, theirs: Tensor) -> float | None:
    """The `s` for which `theirs` is `s * ours`, if there is one."""
    ours, theirs = as_real(ours).double(), as_real(theirs).double()
    if not (size := norm(ours)) > 0:
        return None
    factor = float((ours * theirs).sum()) / size**2
    fits = norm(theirs - factor * ours) <= _LEFT_OVER * norm(theirs - ours)
    return factor if fits and abs(factor) > _LEFT_OVER / 50 else None


def causes_of(replay: Replay, owner: Call, gap: Gap, attributes: Mapping[str, str]) -> list[Cause]:
    """`gap` is the first that fails in `owner`."""
    name = baseline_name(owner)
    found = _backward(name, gap) if gap.backward else _forward(replay, name, owner, gap, attributes)
    causes = [first] if (first := next(found, None)) else []
    if owner.narrow and owner.partner and not owner.partner.narrow and not replay.side.narrow:
        message = f"{name} computes in {dtype_name(owner.narrow)}, and the baseline's does not"
        causes.insert(0, Cause(code="cast", name=name, message=message))
    return causes


def _backward(name: str, gap: Gap) -> Iterator[Cause]:
    how, data = "", {}
    if gap.values is not None and not gap.values[1].any():
        how = ": no gradient arrives, as after a detach"
    elif gap.values is not None and (factor := factor_between(*gap.values)):
        how, data = f": the gradient is {factor:.6g} times the baseline's", {"factor": factor}
    message = f"{name} agrees in the forward pass, and differs only in the backward pass{how}"
    yield Cause(code="backward_only", name=name, message=message, data=data)


def _forward(
    replay: Replay, name: str, owner: Call, gap: Gap, attributes: Mapping[str, str]
) -> Iterator[Cause]:
    partner, port = owner.partner, gap.at
    if gap.values is None or partner is None or not isinstance(port, Port):
        return
    ours, theirs = gap.values
    if not port.main and port.end == "input" and "mask" in port.path:
        yield _other_mask(name, port.path, ours, theirs)
    if not ours.is_floating_point():
        return
    reordered = same_values(ours, theirs)
    if _ROPE.search(f"{type(partner.module).__name__} {port.path}") and not partner.module._modules:
        what = "in another order" if reordered else "with other angles: another base or scaling"
        yield Cause(code="rope", name=name, message=f"{name} makes RoPE's table {what}")
    if reordered:
        message = f"{name} gives the baseline's values in another order"
        yield Cause(code="permuted", name=name, message=message)
    given = next(
        (p.value for p in partner.ports["input"] if p.value.shape == port.value.shape), None
    )
    if given is not None and gap.call is owner:
        given = gap.layout.lay(given, ours.shape)
        yield from _activation(name, given, ours, theirs)
        yield from _epsilon(name, partner, given, ours, theirs, attributes)
    if factor := factor_between(ours, theirs):
        message = f"{name} gives {factor:.6g} times the baseline's values"
        yield Cause(code="scaled", name=name, message=message, data={"factor": factor})
    yield from _scaled_term(replay, name, partner, ours, theirs)
    first, second = _applied(replay.recording.calls, partner), _applied(replay.calls, owner)
    used = sorted(first - second), sorted(second - first)
    if all(used) and not {"tanh", "sigmoid"} & {*used[0], *used[1]}:
        yield _other_activation(name, *map(" and ".join, used))
    if any(call.overwrites for call in replay.calls[owner.index : owner.end]):
        inner = (c for c in replay.calls[owner.index + 1 : owner.end] if c.overwrites and c.partner)
        if culprit := next((c for c in inner if c.partner and not c.partner.overwrites), None):
            message = f"{culprit.name} overwrites its input, which {name} goes on to use"
            yield Cause(code="in_place", name=name, message=message)
    for key, text in attributes.items():
        if "eps" in key:
            yield Cause(code="epsilon", name=name, message=f"{name} has another {key}: {text}")


def _applied(calls: list[Call], call: Call) -> Counter[str]:
    names = (name for inner in calls[call.index : call.end] for name in inner.operators.elements())
    return Counter(name for name in names if name in _ACTIVATIONS)


def _other_mask(name: str, path: str, ours: Tensor, theirs: Tensor) -> Cause:
    if ours.dtype == torch.bool:
        how = f"has {int(theirs.sum()):,} true values, and the baseline's {int(ours.sum()):,}"
    else:
        leaks = bool((theirs.to(ours.device) > ours + 1).any())
        how = "leaks: it hides less than the baseline's" if leaks else "is not the baseline's"
    return Cause(code="mask", name=name, message=f"the {path} that {name} makes {how}")


def _other_activation(name: str, ours: str, theirs: str) -> Cause:
    message = f"{name} applies another activation function: {theirs}, where the baseline has {ours}"
    data = {"baseline": ours, "candidate": theirs}
    return Cause(code="activation", name=name, message=message, data=data)


def _activation(name: str, given: Tensor, ours: Tensor, theirs: Tensor) -> Iterator[Cause]:
    room = _LEFT_OVER * distance(ours, theirs).l2
    first, second = (
        next((k for k, f in _ACTIVATIONS.items() if distance(f(given), found).l2 <= room), None)
        for found in (ours, theirs)
    )
    if first and second:
        yield _other_activation(name, first, second)


def _epsilon(
    name: str, call: Call, given: Tensor, ours: Tensor, theirs: Tensor, known: Mapping[str, str]
) -> Iterator[Cause]:
    """Each row is scaled by sqrt((v + ε) / (v + ε + δ)), where v is its variance."""
    if given.dim() < 2 or any("eps" in key for key in known):
        return
    bias = call.module._parameters.get("bias")
    shift = bias.detach().to(ours) if bias is not None and bias.shape == ours.shape[-1:] else 0
    given, ours, theirs = given.double(), (ours - shift).double(), (theirs - shift).double()
    own = next((v for k, v in vars(call.module).items() if "eps" in k and type(v) is float), 0.0)
    factors = (ours * theirs).sum(-1, True) / ours.square().sum(-1, True)
    for centred in (given, given - given.mean(-1, True)):
        variance = centred.square().mean(-1, True) + own
        steps = ((factors**-2 - 1) / variance).nan_to_num()
        change = float(steps.sum() / variance.pow(-2).sum())
        left = norm(theirs - ours * (variance / (variance + change)).sqrt())
        by_one_factor = norm(theirs - ours * factors.nanmean())
        if left <= min(_LEFT_OVER * norm(theirs - ours), by_one_factor / 2):
            was = f"about {own + change:.2g}, where the baseline has {own:g}"
            how = was if own else f"about {change:+.2g} from the baseline's"
            yield Cause(code="epsilon", name=name, message=f"{name} has another epsilon: {how}")


def _scaled_term(
    replay: Replay, name: str, call: Call, ours: Tensor, theirs: Tensor
) -> Iterator[Cause]:
    """One term of a sum, such as a residual, has another weight."""
    children = [c for c in replay.recording.calls[call.index : call.end] if c.parent is call]
    terms = [("its input", port) for port in call.ports["input"]]
    terms += [(f"the output of {c.name}", port) for c in children for port in c.ports["output"]]
    terms += [(f"the input of {c.name}", port) for c in children for port in c.ports["input"]]
    for label, port in terms[:200]:
        fits = port.value.shape == ours.shape
        if fits and (factor := _weight_of(port.value, theirs - ours)) is not None:
            message = f"{name} adds {label} with a weight of {factor:.6g}, not 1"
            yield Cause(code="scaled", name=name, message=message, data={"factor": factor})


def _weight_of(term: Tensor, difference: Tensor) -> float | None:
    if not (size := norm(term)) > 0:
        return None
    extra = float((term.double() * difference).sum()) / size**2
    return 1 + extra if norm(difference - extra * term) <= _LEFT_OVER * norm(difference) else None
