"""Pairing tensors by their values, where no layout is known. Each round takes what is left."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np
from msgspec.structs import replace

from parity_cli.model.tensors import StoredTensor
from parity_cli.numerics import samples
from parity_cli.numerics.dtypes import Array
from parity_cli.numerics.fingerprint import GRAINS, Fingerprint, Grain, fingerprint, grain_of
from parity_cli.numerics.views import cut, with_axis
from parity_cli.terms.maps.arrangement import form_between
from parity_cli.terms.maps.binding import Binding, bindings_of
from parity_cli.terms.maps.families import Family, by_role, templates_for
from parity_cli.terms.maps.forms import part_of
from parity_cli.terms.maps.inducing import Classes, Inducer, classes_of
from parity_cli.terms.maps.known import Plan
from parity_cli.terms.maps.links import Tensors, tensor_at
from parity_cli.terms.maps.rules import PLAIN, Form, Rule, rule_of
from parity_cli.terms.maps.splitting import Splitter

_SPLITS_TRIED = 5  # of a family, in each pass
_SPLIT_PASSES = 4
_LEAD = 32
_MOST_ALIKE = 2_000


def pair_by_content(plan: Plan, sides: tuple[Tensors, Tensors], *, trust_names: bool) -> Plan:
    search = _Search(plan, sides)
    if trust_names:
        search.pair_namesakes()
    for grain in search.grains:
        search.pair_regular_families(grain)
        search.pair_distinct(grain)
    for grain in search.grains:
        search.pair_fused(grain)
    search.pair_similar()
    for grain in search.grains:
        search.pair_equal(grain)
    search.pair_nearly_constant()
    plan = search.inducer.plan()
    vars(search).clear()  # it refers to itself, and would hold every name until a collection
    return plan


def _spread(names: list[str]) -> list[str]:
    """A few from both ends and the middle."""
    return list(dict.fromkeys([*names[:2], names[len(names) // 2], names[-1]]))


class _Search:
    def __init__(self, plan: Plan, sides: tuple[Tensors, Tensors]) -> None:
        self._shelves = plan.shelves
        self._tensors = [
            {name: side[shelf.own(name)] for name in shelf.free}
            for shelf, side in zip(plan.shelves, sides, strict=True)
        ]
        self.inducer = Inducer(plan, self._fits)
        held = [{grain_of(tensor.dtype) for tensor in side.values()} for side in sides]
        usable = (held[0] & held[1]) | ((held[0] | held[1]) - {"float32"})
        self.grains = [grain for grain in GRAINS if grain in usable]
        self._print = cache(lambda side, name, grain: fingerprint(self._at(side, name), grain))

    def _at(self, side: int, name: str) -> StoredTensor:
        return tensor_at(self._tensors[side], name)

    def _fits(self, match: Binding) -> bool:
        shapes = [self._at(1 - match.side, name).shape for name in match.parts]
        return part_of(self._at(match.side, match.whole), shapes, 0, match.form) is not None

    def _free(self, side: int, grain: Grain = "bfloat16") -> list[str]:
        """Tensors of 16 bits have no part in the finest grain."""
        tensors = self._tensors[side]
        names = [name for name in self._shelves[side].free if name in tensors]
        return [n for n in names if grain != "float32" or grain_of(tensors[n].dtype) == grain]

    def _prints(self, side: int, names: Iterable[str], grain: Grain) -> dict[str, Fingerprint]:
        return {name: self._print(side, name, grain) for name in names}

    def _classes(self, grain: Grain) -> Classes:
        free = [self._free(side, grain) for side in (0, 1)]
        sizes = [{self._tensors[side][name].elements for name in free[side]} for side in (0, 1)]
        possible = (
            [n for n in free[s] if self._tensors[s][n].elements in sizes[1 - s]] for s in (0, 1)
        )
        return classes_of(
            *(self._prints(side, names, grain) for side, names in enumerate(possible))
        )

    def _families(self, names: Iterable[str]) -> dict[Family, list[str]]:
        found = defaultdict(list)
        for name in sorted(names, key=lambda name: self.inducer.parsed(name)[1]):
            found[self.inducer.parsed(name)[0]].append(name)
        return found

    def _shaped(
        self, matches: Iterable[Binding], *, rows_may_move: bool = True
    ) -> Iterator[Binding]:
        """Each with the form that a few of its family have. The comparison holds all to that."""
        groups = defaultdict(list)
        for match in matches:
            if len(match.parts) > 1:
                yield match
                continue
            shapes = (
                self._shelves[1 - match.side].shape(match.parts[0]),
                self._shelves[match.side].shape(match.whole),
            )
            groups[self.inducer.families(match), shapes, match.side].append(match)
        for group in groups.values():
            votes: Counter[Form] = Counter()
            for match in group[:: len(group) // 5 + 1]:
                part, whole = (
                    self._at(1 - match.side, match.parts[0]),
                    self._at(match.side, match.whole),
                )
                form = (
                    form_between(part, whole, rows_may_move=rows_may_move)
                    if part.elements
                    else None
                )
                # Blocks of rows in any order could be any fault, unless other layers agree.
                if form and not (form.order and len(group) == 1):
                    votes[form] += 1
                if max(votes.values(), default=0) > 2:
                    break
            form = max(votes, key=votes.__getitem__, default=PLAIN)
            yield from (Binding(m.parts, m.whole, m.side, form) for m in group)

    def pair_namesakes(self) -> None:
        """A family that both sides name alike is no conversion's to rearrange.

        But where other namesakes are transposed, a square one may be too.
        """
        ours, theirs = (self._families(self._free(side)) for side in (0, 1))
        names = [
            name for family, names in ours.items() if theirs.get(family) == names for name in names
        ]
        pairs = {name: (self._tensors[0][name], self._tensors[1][name]) for name in names}
        pairs = {name: (b, c) for name, (b, c) in pairs.items() if b.elements == c.elements}
        turned = any(
            b.shape != c.shape and sorted(b.shape) == sorted(c.shape) for b, c in pairs.values()
        )
        doubtful = {
            n for n, (b, c) in pairs.items() if b.shape != c.shape or (turned and len(b.shape) > 1)
        }
        shaped = self._shaped(
            (Binding((n,), n, 1) for n in pairs if n in doubtful), rows_may_move=False
        )
        self.inducer.accept([*shaped, *(Binding((n,), n, 1) for n in pairs if n not in doubtful)])

    def pair_regular_families(self, grain: Grain) -> None:
        """Two families that are numbered alike, and agree in a few members, are read no more."""
        keyed = [
            {
                tuple(names): (len(names), *self._prints(side, _spread(names), grain).values())
                for names in self._families(self._free(side, grain)).values()
                if len(names) > 4
            }
            for side in (0, 1)
        ]
        firsts = [
            {names[0]: key for names, key in side.items() if len(set(key)) == len(key)}
            for side in keyed
        ]
        members = [{names[0]: names for names in side} for side in keyed]
        matches = []
        for ours, theirs in classes_of(*firsts):
            pairs = zip(members[0][ours[0]], members[1][theirs[0]], strict=True)
            family = [Binding((mine,), other, 1) for mine, other in pairs]
            rows = list(map(self.inducer.row, family))
            if len(ours) == len(theirs) == 1 and templates_for(
                self.inducer.families(family[0]), rows, 1
            ):
                matches += family
        self.inducer.accept(self._shaped(matches))

    def pair_distinct(self, grain: Grain) -> None:
        single = (names for names in self._classes(grain) if len(names[0]) == len(names[1]) == 1)
        self.inducer.accept(self._shaped(Binding((b,), c, 1) for (b,), (c,) in single))

    def pair_equal(self, grain: Grain) -> None:
        classes = self._classes(grain)
        self.inducer.accept(self._shaped(self.inducer.by_neighbours(classes)))
        for names in classes:  # an output layer that one side ties to its embedding
            if all(any(self.inducer.parsed(name)[1] for name in side) for side in names):
                continue
            for match in self._shaped(
                Binding((b,), c, 1) for b in names[0][:4] for c in names[1][:4]
            ):
                if len(self._at(1, match.whole).shape) > 1:
                    self.inducer.adopt(
                        rule_of(match.parts, match.whole, match.form, splits=False, tied=True)
                    )

    def pair_fused(self, grain: Grain) -> None:
        tried: set[tuple[int, str]] = set()
        for _ in range(_SPLIT_PASSES):
            equal = self._classes(grain)
            matches = [
                match for side in (0, 1) for match in self._splits(side, grain, equal, tried)
            ]
            before = len(self.inducer.rules)
            # A bias follows its weight, and is often all zeros.
            self.inducer.accept(
                self._shaped(m for m in matches if len(self._at(m.side, m.whole).shape) > 1)
            )
            for rule in self.inducer.rules[before:]:
                if (bias := _of_bias(rule)) and all(
                    map(self._fits, bindings_of(bias, self._shelves))
                ):
                    self.inducer.adopt(bias)
            self.inducer.accept(self._shaped(filter(self.inducer.is_free, matches)))
            if len(self.inducer.rules) == before:
                return

    def _splits(
        self, side: int, grain: Grain, equal: Classes, tried: set[tuple[int, str]]
    ) -> Iterator[Binding]:
        whole_elsewhere = {name for names in equal for name in names[side]}
        wholes = [
            n
            for n in self._free(side, grain)
            if n not in whole_elsewhere and (side, n) not in tried
        ]
        largest = max((self._tensors[side][name].elements for name in wholes), default=0)
        others = self._tensors[1 - side]
        parts = [
            name for name in self._free(1 - side, grain) if 0 < others[name].elements < largest
        ]
        splitter = Splitter(others, self._prints(1 - side, parts, grain), grain, side)
        for names in sorted(self._families(wholes).values(), key=lambda names: by_role(names[0])):
            for name in names[:_SPLITS_TRIED]:
                tried.add((side, name))
                yield from splitter.matches(name, self._tensors[side][name])

    def pair_similar(self) -> None:
        """What was quantised, trained a little or damaged in places still begins alike."""
        equal = [names for grain in self.grains for names in self._classes(grain)]
        exact = [{name for names in equal for name in names[side]} for side in (0, 1)]
        sized = [
            {
                n: size
                for n in self._free(s)
                if n not in exact[s] and (size := self._tensors[s][n].elements)
            }
            for s in (0, 1)
        ]
        matches = []
        for ours, theirs in classes_of(*sized):
            for mine, other in self._nearest(ours[:_MOST_ALIKE], theirs[:_MOST_ALIKE]):
                pair = self._at(0, mine), self._at(1, other)
                if _level(pair[0]) is None and _level(pair[1]) is None and form_between(*pair):
                    matches.append(Binding((mine,), other, 1))
        self.inducer.accept(self._shaped(matches))

    def pair_nearly_constant(self) -> None:
        """Norms that have hardly left their start tell nothing apart, like equal tensors."""
        levels = [{n: _level(self._tensors[side][n]) for n in self._free(side)} for side in (0, 1)]
        classes = classes_of(*({n: level for n, level in side.items() if level} for side in levels))
        self.inducer.accept(self._shaped(self.inducer.by_neighbours(classes)))

    def _nearest(self, ours: list[str], theirs: list[str]) -> Iterator[tuple[str, str]]:
        """Pairs that are each other's nearest, by their first row or their first column."""
        left, right = (
            np.array([_leads(self._at(side, name)) for name in names])
            for side, names in enumerate((ours, theirs))
        )
        gaps = np.full((len(ours), len(theirs)), np.inf)
        for a in left.swapaxes(0, 1):
            for b in right.swapaxes(0, 1):
                sizes = np.square(a).sum(axis=1)[:, None] + np.square(b).sum(axis=1)
                gaps = np.minimum(gaps, 1 - 2 * (a @ b.T) / np.maximum(sizes, 1e-300))
        back = gaps.argmin(axis=0)
        for at, other in enumerate(gaps.argmin(axis=1)):
            if back[other] == at:
                yield ours[at], theirs[other]


def _level(tensor: StoredTensor) -> tuple[int, float] | None:
    """The length and the rough value of a vector that is nearly constant."""
    if len(tensor.shape) != 1 or tensor.elements < 2:
        return None
    values = samples.sample(tensor, None, samples.QUICK)
    mean = float(values.mean())
    return (tensor.elements, round(mean, 1)) if values.std() <= 0.01 * abs(mean) else None


def _leads(tensor: StoredTensor) -> list[Array]:
    """The first values along the first axis, the second and the last."""
    rank, leads = len(tensor.shape), []
    for axis in (0, min(1, rank - 1), rank - 1):
        box = with_axis((1,) * rank, axis, min(_LEAD, tensor.shape[axis])) if rank else ()
        values = samples.sample(cut(tensor, (0,) * rank, box), None).ravel()
        leads.append(np.pad(values, (0, _LEAD - len(values))))
    return leads


def _of_bias(rule: Rule) -> Rule | None:
    names = [name.rpartition(".") for name in (*rule.parts, rule.whole)]
    if len(names) < 3 or any(last not in ("weight", "kernel") for _, _, last in names):
        return None
    biases = tuple(f"{module}.bias" for module, _, _ in names)
    regroup = tuple(entry and (0, *entry[1:]) for entry in rule.regroup)
    form = replace(rule.form, axes=(), axis=0, regroup=regroup)
    return rule_of(biases[:-1], biases[-1], form, splits=rule.splits)
