"""From tensors that hold the same values to rules, which then decide what pairs.

A rule never changes the order of layers or experts, and what most of a family does, all of it
must do. So a tensor in the wrong place is compared with what should be there, and fails.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise

from parity_cli.terms.maps.binding import Binding, bindings_of, take
from parity_cli.terms.maps.families import Family, Row, are_shuffled, by_role, parsed, templates_for
from parity_cli.terms.maps.files import CONTENT
from parity_cli.terms.maps.known import Plan
from parity_cli.terms.maps.roles import as_named
from parity_cli.terms.maps.rules import PLAIN, Map, Rule, rule_of
from parity_cli.terms.maps.templates import template

Classes = list[tuple[list[str], list[str]]]  # each side's tensors of the same values

_MOST = 0.66
_ESTABLISHED = 3


def classes_of(baseline: Mapping[str, Hashable], candidate: Mapping[str, Hashable]) -> Classes:
    found: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, keys in enumerate((baseline, candidate)):
        for name, key in keys.items():
            found[key][side].append(name)
    return [names for names in found.values() if all(names)]


class Inducer:
    def __init__(self, plan: Plan, fits: Callable[[Binding], bool]) -> None:
        """`fits` tells whether a binding's shapes allow its form."""
        self.shelves = plan.shelves
        self.rules: list[Rule] = []
        self.paired: list[Binding] = []  # under the shelves' names
        self.parsed = cache(parsed)
        self._earlier, self._bindings = plan.maps, [*plan.bindings]
        self._fits = fits
        self._rows: dict[tuple[Family, ...], list[Row]] = defaultdict(list)
        self._established: list[Rule] = []
        self._shuffled: set[tuple[int, Family]] = set()

    def plan(self) -> Plan:
        found = Map(by_content=True, rules=tuple(self.rules))
        return Plan(self.shelves, self._earlier | {CONTENT: found}, self._bindings)

    def is_free(self, match: Binding) -> bool:
        holder, other = self.shelves[match.side], self.shelves[1 - match.side]
        return holder.has(match.whole) and all(map(other.has, match.parts))

    def families(self, match: Binding) -> tuple[Family, ...]:
        return tuple([self.parsed(name)[0] for name in (*match.parts, match.whole)])

    def row(self, match: Binding) -> Row:
        return tuple([self.parsed(name)[1] for name in (*match.parts, match.whole)])

    def accept(self, matches: Iterable[Binding]) -> None:
        """The largest groups make their rules first, and those claim what strays from them."""
        groups = defaultdict(list)
        for match in self._without_shuffled(as_named(list(matches), self.shelves)):
            groups[self.families(match), match.side, match.form].append(match)
        claimed = [
            {name for group in groups.values() for m in group for name in m.on(side)}
            for side in (0, 1)
        ]
        for group in sorted(
            groups.values(), key=lambda g: (-len(g), self.row(min(g, key=self.row)))
        ):
            if free := list(filter(self.is_free, group)):
                self._generalise(free, claimed)

    def _without_shuffled(self, matches: list[Binding]) -> Iterator[Binding]:
        """Serial numbers in no order, as in `tensor_17`, allow no rule: those pair as found."""
        serials = defaultdict(list)
        for match in matches:
            for side in (0, 1):
                family, numbers = self.parsed(match.on(side)[0])
                if len(numbers) == 1:
                    serials[side, family].append((numbers, self.parsed(match.on(1 - side)[0])))
        for key, listed in serials.items():
            if are_shuffled([partner for _, partner in sorted(listed)]):
                self._shuffled.add(key)
        for match in matches:
            keys = ((side, self.parsed(match.on(side)[0])[0]) for side in (0, 1))
            if not self._shuffled or self._shuffled.isdisjoint(keys):
                yield match
            elif self.is_free(match):
                self._adopt_one(match)

    def _adopt_one(self, match: Binding) -> None:
        self.adopt(rule_of(match.parts, match.whole, match.form, splits=not match.side), [match])

    def adopt(self, rule: Rule, bound: Iterable[Binding] | None = None) -> int:
        before = len(self.paired)
        for binding in bindings_of(rule, self.shelves) if bound is None else bound:
            own = take(binding, self.shelves)
            self._bindings.append(own)
            self.paired.append(own if own == binding else binding)
            self._rows[self.families(binding)].append(self.row(binding))
        if made := len(self.paired) - before:
            self.rules.append(rule)
        if made >= _ESTABLISHED:
            self._established.append(rule)
        return made

    def _generalise(self, group: list[Binding], claimed: Sequence[set[str]]) -> None:
        first, families = group[0], self.families(group[0])
        columns = zip(*((*match.parts, match.whole) for match in group), strict=True)
        ordered = zip(
            *(sorted(names, key=lambda n: self.parsed(n)[1]) for names in columns), strict=True
        )
        in_order = [Binding(names[:-1], names[-1], first.side, first.form) for names in ordered]
        rows = list(map(self.row, in_order))
        if not _rising([*self._rows[families], *rows]) or (len(group) == 1 and self._strays(first)):
            return
        for tried, share in ((rows, 1), (list(map(self.row, group)), _MOST), (rows, _MOST)):
            names = templates_for(families, tried, share)
            if names is None or not _can_lead(names):
                continue
            rule = rule_of(tuple(names[:-1]), names[-1], first.form, splits=not first.side)
            bound = list(bindings_of(rule, self.shelves))
            if bound and not self._overreaches(bound, group, claimed):
                self.adopt(rule, bound)
                if rest := list(filter(self.is_free, group)):
                    self._one_by_one([match for match in in_order if self.is_free(match)] or rest)
                return
        self._one_by_one(in_order)

    def _one_by_one(self, matches: list[Binding]) -> None:
        known = self._rows[self.families(matches[0])]
        if _rising([*known, *map(self.row, matches)]):
            for match in [
                match for match in matches if len(matches) > 1 or not self._strays(match)
            ]:
                self._adopt_one(match)

    def _overreaches(
        self, bound: list[Binding], group: list[Binding], claimed: Sequence[set[str]]
    ) -> bool:
        """Whether it would seize tensors of another kind, which have a partner of their own."""
        shape = self.shelves[1 - group[0].side].shape
        usual = {shape(match.parts[0]) for match in group}
        return any(
            shape(binding.parts[0]) not in usual
            and (
                binding.whole in claimed[binding.side]
                or binding.parts[0] in claimed[1 - binding.side]
            )
            and not self._fits(binding)
            for binding in bound
        )

    def _strays(self, match: Binding) -> bool:
        """Whether one layer has a name or a number of its own, where all others keep theirs."""
        names = match.on(0)[0], match.on(1)[0]
        for rule in self._established:
            texts = (rule.whole, rule.parts[0]) if rule.splits else (rule.parts[0], rule.whole)
            patterns = list(map(template, texts))
            if not all("{n}" in text for text in texts):
                continue
            within = all(
                n.startswith(p.literals[0]) and self.parsed(n)[1]
                for n, p in zip(names, patterns, strict=True)
            )
            if within and any(p.match(n) is not None for n, p in zip(names, patterns, strict=True)):
                return True
        return False

    def by_neighbours(self, classes: Classes) -> list[Binding]:
        """Equal tensors pair within the smallest modules that hold the same paired tensors."""
        if not classes:
            return []
        below: list[dict[str, tuple[int, int, int]]] = [{}, {}]
        for at, binding in enumerate(self.paired):
            for side, held in enumerate(below):
                for module in {m for name in binding.on(side) for m in _modules_of(name)}:
                    size, first, _ = held.get(module, (0, at, at))
                    held[module] = size + 1, first, at
        everywhere = (len(self.paired) + 1, 0, 0)
        matches = []
        for names in classes:
            buckets: dict[tuple[int, int, int], tuple[list[str], list[str]]] = defaultdict(
                lambda: ([], [])
            )
            for side, held in enumerate(below):
                for name in sorted(filter(self.shelves[side].has, names[side]), key=by_role):
                    for place in {
                        everywhere,
                        *(held.get(m, everywhere) for m in _modules_of(name)),
                    }:
                        buckets[place][side].append(name)
            done: tuple[set[str], set[str]] = (set(), set())
            for place in sorted(buckets):
                ours, theirs = ([n for n in buckets[place][s] if n not in done[s]] for s in (0, 1))
                if len(ours) == len(theirs) or place == everywhere:
                    for mine, other in zip(ours, theirs, strict=False):
                        matches.append(Binding((mine,), other, 1, PLAIN))
                        done[0].add(mine)
                        done[1].add(other)
        return matches


def _can_lead(names: list[str]) -> bool:
    return len(set(names[:-1])) == len(names) - 1 and not all(name.endswith("}]") for name in names)


def _rising(rows: list[Row]) -> bool:
    return all(all(a < b for a, b in zip(*pair, strict=True)) for pair in pairwise(sorted(rows)))


def _modules_of(name: str) -> Iterable[str]:
    while name := name.rpartition(".")[0]:
        yield name
