"""Which weights and modules of two models hold the same values, whatever their names."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from parity_cli.capture.replay.staging import Side
from parity_cli.capture.replay.trees import NARROW
from parity_cli.model.tensors import dtype_name
from parity_cli.numerics.fingerprint import Fingerprint, fingerprint, fused, grain_of
from parity_cli.readers.tensors import from_array

Pair = tuple[nn.Module, nn.Module]  # the baseline's, the candidate's
_REPARAMETRISED = re.compile(r"parametrizations\.\w+\.original|weight_(g|v|orig)$")


@dataclass(eq=False)
class Group:
    """Parameters of each side that stand for one another."""

    baseline: list[Tensor]
    candidate: list[Tensor]
    in_order: bool = False  # all of them are equal, element by element
    holders: list[Pair] = field(default_factory=list)  # the innermost, where the values differ


def _total(prints: Sequence[Fingerprint]) -> Fingerprint | None:
    return fused(prints) if prints else None


def _by_print(
    parameters: Iterable[Tensor], prints: dict[Tensor, Fingerprint]
) -> dict[Fingerprint, list[Tensor]]:
    found = defaultdict(list)
    for parameter in parameters:
        found[prints[parameter]].append(parameter)
    return found


class Weights:
    def __init__(self, baseline: Side, candidate: Side) -> None:
        self.sides = baseline, candidate
        everything = dict.fromkeys((*baseline.names, *candidate.names))
        self.grain = grain_of(*(dtype_name(parameter.dtype) for parameter in everything))
        self.prints = {p: fingerprint(from_array(p.detach()), self.grain) for p in everything}
        ours, theirs = (_by_print(side.names, self.prints) for side in self.sides)
        self._twins = {key: (ours[key], theirs[key]) for key in ours if key in theirs}
        self._held: dict[nn.Module, list[Tensor]] = {
            m: list(m.parameters()) for side in self.sides for m in side.paths
        }
        self.keys = self._module_keys()
        self._round_alike()
        # What a gradient will be compared with must be known before it is dropped.
        self.in_order: set[Tensor] = set()
        self.only_in_order: set[Tensor] = set()
        for first, second in self._twins.values():
            if all(self._equal(first[0], other) for other in (*first[1:], *second)):
                self.in_order.update(first, second)
                if min(len(first), len(second)) == 1 and not _is_constant(first[0]):
                    self.only_in_order.update(first, second)

    def held(self, module: nn.Module) -> list[Tensor]:
        return self._held[module]

    def has_weights(self, module: nn.Module) -> bool:
        return bool(self._held[module])

    def _module_keys(self) -> dict[nn.Module, object]:
        """Modules with equal keys may pair: by all their weights, else by those that both have."""
        whole = {m: _total([self.prints[p] for p in held]) for m, held in self._held.items()}
        ours, theirs = ({whole[module] for module in side.paths} for side in self.sides)
        keys: dict[nn.Module, object] = {}
        for module, held in self._held.items():
            if held and whole[module] in ours and whole[module] in theirs:
                keys[module] = whole[module]
            elif shared := [self.prints[p] for p in held if self._is_telling(p)]:
                keys[module] = ("in part", _total(shared))
        return keys

    def _is_telling(self, parameter: Tensor) -> bool:
        return self.prints[parameter] in self._twins and not _is_constant(parameter)

    def _round_alike(self) -> None:
        """A side that stores a weight more exactly is replayed with the other's rounding of it."""
        if self.grain == "float32" or self.sides[0].dtypes == self.sides[1].dtypes:
            return
        grain = getattr(torch, self.grain)
        for side, other in (self.sides, self.sides[::-1]):
            if grain not in other.dtypes:
                continue
            for parameter in side.names:
                twins = self._twins.get(self.prints[parameter], ((), ()))[side is self.sides[0]]
                narrower = not twins or any(twin.dtype == grain for twin in twins)
                if narrower and parameter.is_floating_point() and parameter.dtype != grain:
                    side.rounded[parameter] = grain
            theirs = {buffer.dtype for buffer in _saved_buffers(other)}
            if grain in theirs and theirs <= set(NARROW):
                side.rounded |= {b: grain for b in _saved_buffers(side) if b.dtype != grain}

    def reparametrised(self, group: Group) -> bool:
        """As by a weight norm, on one side only: equal values then have other gradients."""
        held = zip(self.sides, (group.baseline, group.candidate), strict=True)
        ours, theirs = (any(_REPARAMETRISED.search(x.names[p]) for p in of) for x, of in held)
        return ours != theirs

    def as_replayed(self, tensor: Tensor) -> Tensor:
        rounded = self.sides[0].rounded.get(tensor) or self.sides[1].rounded.get(tensor)
        return tensor.detach().to(rounded or tensor.dtype)

    def _equal(self, first: Tensor, second: Tensor) -> bool:
        if first.shape != second.shape:
            return False
        return torch.equal(self.as_replayed(first), self.as_replayed(second).to(first.device))

    def grouped(self, pairs: Collection[Pair]) -> tuple[list[Group], list[Group]]:
        """The groups that hold the same values, and those that are left. `pairs` settle ties."""
        same = [
            Group(*twins, in_order=twins[0][0] in self.in_order)
            for twins in self._twins.values()
            if min(map(len, twins)) == 1 and not _is_constant(twins[0][0])
        ]
        left = [set(side.names) for side in self.sides]

        def take(groups: Iterable[Group]) -> None:
            for group in groups:
                left[0] -= set(group.baseline)
                left[1] -= set(group.candidate)

        def left_in(pair: Pair) -> tuple[list[Tensor], list[Tensor]]:
            ours, theirs = ([p for p in self._held[pair[at]] if p in left[at]] for at in (0, 1))
            return ours, theirs

        take(same)
        paths = self.sides[0].paths
        inner_first = sorted(pairs, key=lambda p: (len(self._held[p[0]]), -len(paths[p[0]])))
        for pair in inner_first:
            same += (found := self._groups_within(*left_in(pair)))
            take(found)
        holders: dict[Tensor, list[Pair]] = defaultdict(list)
        for pair in inner_first:
            for parameter in (p for side in left_in(pair) for p in side):
                inner = holders[parameter]
                if not any(known[0] in set(pair[0].modules()) for known in inner):
                    inner.append(pair)
        differing = []
        for pair in inner_first:
            if any(held := left_in(pair)):
                around = [known for side in held for p in side for known in holders[p]]
                differing.append(Group(*held, holders=around))
                take(differing[-1:])
        return same, differing

    def _groups_within(self, ours: list[Tensor], theirs: list[Tensor]) -> list[Group]:
        first, second = _by_print(ours, self.prints), _by_print(theirs, self.prints)
        groups = []
        for key in [key for key in first if len(first[key]) == len(second.get(key, ()))]:
            twins = first.pop(key), second.pop(key)
            groups.append(
                Group(*twins, in_order=len(twins[0]) == 1 and twins[0][0] in self.in_order)
            )
        rest = [[p for twins in side.values() for p in twins] for side in (first, second)]
        totals = Counter(_total([self.prints[p] for p in side]) for side in rest)
        if all(rest) and len(totals) == 1:
            groups.append(Group(rest[0], rest[1]))
        return groups


def _saved_buffers(side: Side) -> list[Tensor]:
    return [
        buffer
        for module in side.paths
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set and buffer.is_floating_point()
    ]


def _is_constant(parameter: Tensor) -> bool:
    some = parameter.detach().flatten()[:4096]
    return bool((some == some[:1]).all())
