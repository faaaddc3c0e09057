"""`--map`: choosing the map for two sets of tensors, and applying it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

from msgspec.structs import replace

from parity_cli.model.wording import count, some
from parity_cli.terms.maps.binding import Shapes, Shelf
from parity_cli.terms.maps.families import parsed
from parity_cli.terms.maps.files import AUTO, CONTENT, as_toml, layout_files, maps_named
from parity_cli.terms.maps.known import Plan, with_fitting_layouts, with_maps
from parity_cli.terms.maps.links import Link, Tensors, links_of, with_counts
from parity_cli.terms.maps.rules import PLAIN, Facts, Map, Rule
from parity_cli.terms.maps.templates import template
from parity_cli.terms.rules import matches

CONTENT_ONLY = (
    "a PASS says that every value arrived, and cannot tell whether the other code reads them so"
)
# Buffers that a model computes for itself, which some writers keep and others drop.
_DERIVED = ("*.inv_freq", "*.position_ids", "*num_batches_tracked", "*_extra_state")


@dataclass(frozen=True)
class Mapped:
    links: list[Link]
    lone: tuple[list[str], list[str]]  # each side's names without a partner
    maps: dict[str, Map]
    facts: Facts
    in_vain: bool

    @property
    def notes(self) -> list[str]:
        return notes_on(self.maps, self.in_vain)

    def as_text(self) -> str:
        """A map file that pairs these tensors in the same way."""
        layouts = tuple(name for name in self.maps if name in layout_files())
        own = next((found for name, found in self.maps.items() if name not in layouts), Map())
        if CONTENT not in self.maps:
            return as_toml(replace(own, use=layouts, facts=self.facts))
        spelling = tuple(rename for name in layouts for rename in self.maps[name].spelling)
        return as_toml(replace(own, use=layouts, spelling=spelling))

    @property
    def prescribes(self) -> bool:
        return any(not found.by_content for found in self.maps.values())

    def is_derived(self, name: str) -> bool:
        globs = (*_DERIVED, *(glob for found in self.maps.values() for glob in found.derived))
        return bool(self.maps) and any(matches(name, glob) for glob in globs)


def notes_on(maps: dict[str, Map], in_vain: bool) -> list[str]:
    if in_vain:
        return [f"no rule of the map {', '.join(maps)} holds for these names"]
    return list(_notes(maps)) or ["no map applies, so the tensors pair by their own names"]


def _notes(maps: dict[str, Map]) -> Iterator[str]:
    for name, found in maps.items():
        if name == CONTENT:
            rules = count(len(found.rules), "rule")
            yield f"paired by content, in {rules} that `parity map` writes out: {CONTENT_ONLY}"
            if single := [rule.whole for rule in found.rules if _is_ruleless(rule)]:
                yield f"no rule over layers was found for {some(single, 3)}, which pair one by one"
        elif found.by_content:
            yield f"paired by the map {name}, which was made by content: {CONTENT_ONLY}"
        elif found.rules:
            yield f"paired by the map {name}" + (f" ({found.about})" if found.about else "")


def _is_ruleless(rule: Rule) -> bool:
    names = (rule.parts[0], rule.whole)
    return not template(rule.whole).variables and all(parsed(name)[1] for name in names)


def start(baseline: Shapes, candidate: Shapes) -> Plan:
    return Plan((Shelf(baseline), Shelf(candidate)))


def plan_for(
    plan: Plan, choice: str, facts: Facts, by_content: Callable[[Plan], Plan], *, outputs: bool
) -> Plan:
    """`auto` turns to content only for what no layout speaks of. Values have no say in that."""
    if choice == CONTENT:
        plan = by_content(plan)
    elif choice != AUTO:
        maps = maps_named(choice)
        plan = with_maps(plan, maps, facts | stated_in(maps), outputs=outputs)
        plan.in_vain = not plan.bindings and any(found.rules for found in maps.values())
    elif plan.unsettled(0) and plan.unsettled(1):
        known = with_fitting_layouts(plan, facts, outputs=outputs)
        plan = known if known and not known.leaves_modules() else by_content(known or plan)
    elif plan.unsettled(0) or plan.unsettled(1):
        plan = with_fitting_layouts(plan, facts, outputs=outputs) or plan
    plan.take_namesakes()
    return plan


def stated_in(maps: dict[str, Map]) -> Facts:
    return {fact: value for found in maps.values() for fact, value in found.facts.items()}


def shapes_of(tensors: Tensors) -> Shapes:
    return {name: tensor.shape for name, tensor in tensors.items()}


def map_tensors(
    baseline: Tensors,
    candidate: Tensors,
    choice: str = AUTO,
    facts: Facts | None = None,
    *,
    outputs: bool = False,
    label: str = "the weights",
) -> Mapped:
    """Pair two sets of tensors. Nothing is verified: that is for whoever compares the links.

    With `outputs`, the names may be those of modules. Raises EvidenceError and UsageError.
    """
    sides = baseline, candidate

    def by_content(plan: Plan) -> Plan:
        from parity_cli.terms.maps.content import pair_by_content

        return pair_by_content(plan, sides, trust_names=choice == AUTO)

    first = start(shapes_of(baseline), shapes_of(candidate))
    plan = plan_for(first, choice, facts or {}, by_content, outputs=outputs)
    known = (facts or {}) | stated_in(plan.maps)
    counted = cache(lambda form: with_counts(form, known, label))
    bindings = (b if b.form == PLAIN else replace(b, form=counted(b.form)) for b in plan.bindings)
    links = [link for binding in bindings for link in links_of(binding, sides)]
    ours, theirs = ([shelf.own(name) for name in shelf.free] for shelf in plan.shelves)
    return Mapped(links, (ours, theirs), plan.maps, known, plan.in_vain)
