"""Pairing by map files, and finding the known layouts that fit. Only names and shapes count."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from parity_cli.terms.maps.binding import Binding, Shelf, Shelves, apply_map, is_mentioned, take
from parity_cli.terms.maps.families import Family, parsed
from parity_cli.terms.maps.files import layout, layout_files
from parity_cli.terms.maps.rules import Facts, Map

_MANY = 2_000


@dataclass
class Plan:
    """The maps that were applied, what they paired, and the names that they left."""

    shelves: Shelves
    maps: dict[str, Map] = field(default_factory=dict)
    bindings: list[Binding] = field(default_factory=list)
    in_vain: bool = False  # the map that was named has rules, and none of them holds

    def unsettled(self, side: int) -> int:
        """How many free tensors have no namesake of their shape."""
        other = self.shelves[1 - side].free
        return sum(other.get(name) != shape for name, shape in self.shelves[side].free.items())

    def converted(self, side: int) -> set[Family]:
        """The families of which some member has been paired."""
        shelf = self.shelves[side]
        return {parsed(name)[0] for name in shelf.shapes if name not in shelf.free}

    def leaves_modules(self) -> bool:
        """Whether layouts for a part of a model leave several modules of every layer unpaired."""
        if any(found.complete for found in self.maps.values()):
            return False
        for side, shelf in enumerate(self.shelves):
            lone = (name for name in shelf.free if name not in self.shelves[1 - side].free)
            families = {parsed(name)[0] for name in lone}
            modules = {"".join(family).rpartition(".")[0] for family in families if len(family) > 1}
            if len(modules) < 2 or families & self.converted(side):
                return False
        return True

    def take_namesakes(self) -> None:
        """What no rule took pairs by name, unless a rule should have converted it."""
        shared = [name for name in self.shelves[0].free if name in self.shelves[1].free]
        binding = [found for found in self.maps.values() if not found.by_content]
        if shared and binding and self.bindings:
            converted = self.converted(0) | self.converted(1)
            shared = [
                name
                for name in shared
                if parsed(name)[0] not in converted
                and not any(m.complete and is_mentioned(name, m, self.shelves[0]) for m in binding)
            ]
        self.bindings += [take(Binding((name,), name, 1), self.shelves) for name in shared]


def with_maps(plan: Plan, maps: Mapping[str, Map], facts: Facts, *, outputs: bool) -> Plan:
    for name, found in maps.items():
        plan = _best_way(plan, name, found, facts, outputs)
    return plan


def _best_way(plan: Plan, name: str, found: Map, facts: Facts, outputs: bool) -> Plan:
    """A map holds in either direction."""
    tried = []
    for flipped in (False, True):
        shelves = plan.shelves[0].fork(found.spelling), plan.shelves[1].fork(found.spelling)
        bound = apply_map(found, shelves, facts, flipped=flipped, outputs=outputs)
        tried.append(Plan(shelves, plan.maps | {name: found}, plan.bindings + bound))
        if not (shelves[0].free or shelves[1].free):
            break
    return max(tried, key=lambda way: len(way.bindings))


def _is_useful(way: Plan, before: Plan) -> bool:
    """A layout for a whole model must convert more names than it finds left as they were."""
    found, (ours, theirs) = [*way.maps.values()][-1], way.shelves
    shared = (name for name in ours.free if name in theirs.free)
    gained = len(way.bindings) - len(before.bindings)
    return gained > 0 and not (
        found.complete and sum(is_mentioned(n, found, ours) for n in shared) >= gained
    )


def _few_of(shelf: Shelf) -> Shelf:
    """The first and the last of each family, which show whether a layout applies at all."""
    families = defaultdict(list)
    for name in shelf.free:
        family, numbers = parsed(name)
        families[family].append((numbers, name))
    ordered = map(sorted, families.values())
    return Shelf({n: shelf.free[n] for names in ordered for _, n in (*names[:4], *names[-4:])})


def _suits(found: Map, facts: Facts) -> bool:
    """Either side may vouch for it."""
    return all(
        fact not in facts or facts[fact] in kinds or facts.get(f"baseline_{fact}") in kinds
        for fact, kinds in found.when.items()
    )


def with_fitting_layouts(start: Plan, facts: Facts, *, outputs: bool) -> Plan | None:
    """The layouts that together settle at least half of what differs on one side.

    A broken conversion may lack or misname many tensors, and must still be held to its layout.
    """
    allowed = {name: layout(name) for name in layout_files() if _suits(layout(name), facts)}
    if len(start.shelves[0].free) + len(start.shelves[1].free) > _MANY:
        few = Plan((_few_of(start.shelves[0]), _few_of(start.shelves[1])))
        tried = {name: _best_way(few, name, m, facts, outputs) for name, m in allowed.items()}
        allowed = {name: allowed[name] for name, way in tried.items() if way.bindings}
    plan = start
    while left := plan.unsettled(0) + plan.unsettled(1):
        ways = (_best_way(plan, name, found, facts, outputs) for name, found in allowed.items())
        useful = (way for way in ways if _is_useful(way, plan))
        best = min(useful, key=lambda way: way.unsettled(0) + way.unsettled(1), default=None)
        if best is None or best.unsettled(0) + best.unsettled(1) >= left:
            break
        plan = best
        allowed = {name: found for name, found in allowed.items() if name not in plan.maps}
    fits = any(0 < start.unsettled(side) >= 2 * plan.unsettled(side) for side in (0, 1))
    return plan if fits else None
