"""Before names are paired: quantised weights and adapters become the weights they stand for."""

from collections.abc import Sequence

from msgspec.structs import replace

from parity_cli.checks.tensors.evidence import SetPair
from parity_cli.model.report import NotChecked
from parity_cli.model.tensors import TensorSet
from parity_cli.model.wording import some
from parity_cli.numerics.decoding import values_of
from parity_cli.readers.tensors import read_tensors
from parity_cli.readers.tensors.adapters import is_adapter, merged_into
from parity_cli.readers.tensors.quantised import dequantised, quantised_weights, scheme_of
from parity_cli.terms.terms import Terms

_OF_ACTIVATIONS = tuple(
    f".{tensor}_{part}"
    for tensor in ("input", "output", "activation", "q", "k", "v", "kv")
    for part in ("scale", "scale_ub", "zero_point", "global_scale")
)


def read_base(terms: Terms) -> TensorSet | None:
    """Raises EvidenceError."""
    if terms.base is None:
        return None
    base = read_tensors(terms.base)
    if damage := [*base.problems, *base.unreadable.values()]:
        raise damage[0]
    return dequantised(base)


def as_weights(
    sets: SetPair, terms: Terms, base: TensorSet | None, not_checked: list[NotChecked]
) -> SetPair:
    """Raises EvidenceError."""
    sides = [sets.baseline, sets.candidate]
    adapters = [is_adapter(side) for side in sides]
    if base is not None:
        sides = [merged_into(base, s) if is_adapter(s) else s for s in sides]
    elif adapters.count(True) == 1:
        adapter = sides[at := adapters.index(True)]
        note = f"{adapter.label} is an adapter: add --base MODEL to compare it as merged"
        sides[at] = replace(adapter, notes=[*adapter.notes, note])
    packed = [quantised_weights(side) for side in sides]
    by_value = terms.tensors.preset == "storage" or terms.quick or base is not None
    if any(packed) and (by_value or not _packed_alike(sides, packed)):
        first, second = map(dequantised, sides)
        sides = [
            _without_extras(first, second, packed[0], not_checked),
            _without_extras(second, first, packed[1], not_checked),
        ]
        if terms.tensors.preset == "storage" and packed[1] and base is None:
            from parity_cli.checks.tensors.smoothing import smoothed_alike

            sides = [*smoothed_alike(*sides)]
    if sides[0] is sets.baseline and sides[1] is sets.candidate:
        return sets
    return replace(sets, baseline=sides[0], candidate=sides[1])


def _packed_alike(sides: Sequence[TensorSet], packed: Sequence[dict[str, list[str]]]) -> bool:
    """Then equal weights have equal codes, which can be compared even where they do not decode."""
    first, second = (
        {
            name: getattr(side.tensors.get(name), "shape", None)
            for held in of.values()
            for name in held
        }
        for side, of in zip(sides, packed, strict=True)
    )
    unpaired = bool(first and second) and first.keys().isdisjoint(second)  # a rename may pair them
    alike = first == second or (unpaired and list(first.values()) == list(second.values()))
    return alike and scheme_of(sides[0]) == scheme_of(sides[1])


def _without_extras(
    side: TensorSet, other: TensorSet, packed: dict[str, list[str]], not_checked: list[NotChecked]
) -> TensorSet:
    """What a quantiser adds beside the weights, where the other side has nothing to match it."""
    lone = [name for name in side.tensors if packed and name not in other.tensors]
    scales = [name for name in lone if name.endswith(_OF_ACTIVATIONS)]
    if scales:
        not_checked.append(NotChecked(some(scales), "scales for activations, on one side only"))
    # AutoGPTQ gives every layer a bias.
    empty_biases = [
        name
        for name in lone
        if name.endswith(".bias")
        and f"{name[:-4]}qweight" in packed.get(f"{name[:-4]}weight", ())
        and f"{name[:-4]}weight" in other.tensors
        and not values_of(side.tensors[name]).any()
    ]
    extras = {*scales, *empty_biases}
    return replace(side, tensors={n: t for n, t in side.tensors.items() if n not in extras})
