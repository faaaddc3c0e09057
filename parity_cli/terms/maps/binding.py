"""Applying rules to the names of two sides. A rule holds wherever all of its names exist."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy

from msgspec import Struct

from parity_cli.model.names import ACT, ACT_GRAD, GRAD, unwrapped
from parity_cli.numerics.measurement import Index
from parity_cli.terms.maps.rules import PLAIN, Facts, Form, Map, Rule, rules_under
from parity_cli.terms.maps.templates import Template, skeleton, template
from parity_cli.terms.names import Rename

Shapes = Mapping[str, Index]

_TAPS = (ACT, ACT_GRAD, GRAD)
# What a model's outer class adds to every name.
_HOLDERS = "model|transformer|params|language_model|llm|base_model|state_dict"
_OUTER = re.compile(rf"^({'|'.join(_TAPS)})?(?:(?:{_HOLDERS})\.)+")
_SLICE = re.compile(r"(.+)\[(0|[1-9]\d{0,8})\]", re.DOTALL)
_MOST_SLICES = 1 << 16


class Binding(Struct, frozen=True, gc=False):
    """Tensors that belong together."""

    parts: tuple[str, ...]
    whole: str
    side: int  # of the whole: 0 is the baseline
    form: Form = PLAIN

    def on(self, side: int) -> tuple[str, ...]:
        return (self.whole,) if side == self.side else self.parts


def as_slice(name: str) -> tuple[str, int] | None:
    found = _SLICE.fullmatch(name) if name.endswith("]") else None
    return (found[1], int(found[2])) if found else None


def _short(name: str) -> str:
    return _OUTER.sub(r"\1", unwrapped(name))


class Shelf:
    """One side's names, and which are still free. `name[3]` is a slice along the first axis."""

    def __init__(self, shapes: Shapes) -> None:
        own = {_short(name): name for name in shapes}
        self._shortens = len(own) == len(shapes)
        self._own = own if self._shortens else {name: name for name in shapes}
        self.shapes = {name: shapes[spelled] for name, spelled in self._own.items()}
        self.free = dict(self.shapes)
        self._by_skeleton: dict[str, list[str]] = {}

    def fork(self, spelling: Sequence[Rename] = ()) -> "Shelf":
        """A copy to try a map on, under that map's spelling unless names would merge."""
        fork, new = copy(self), {name: name for name in self.free} if spelling else {}
        for rename in spelling:
            new = {old: rename.apply(name) for old, name in new.items()}
        fork.free = dict(self.free)
        changed = {old: name for old, name in new.items() if old != name}
        if changed and len(set(new.values()) | self.shapes.keys() - new.keys()) == len(self.shapes):
            fork._own = self._own | {name: self.own(old) for old, name in changed.items()}
            fork.shapes = {changed.get(old, old): shape for old, shape in self.shapes.items()}
            fork.free = {changed.get(old, old): shape for old, shape in self.free.items()}
            fork._by_skeleton = {}
        return fork

    def own(self, name: str) -> str:
        """As the file spells it."""
        if name not in self._own and (cut := as_slice(name)):
            return f"{self.own(cut[0])}[{cut[1]}]"
        return self._own[name]

    def template(self, text: str) -> Template:
        return template(_short(text) if self._shortens else text)

    def shape(self, name: str, *, free: bool = False) -> Index | None:
        shape = (self.free if free else self.shapes).get(name)
        if shape is None and (cut := as_slice(name)):
            stack = self.shape(cut[0], free=free)
            return stack[1:] if stack and cut[1] < stack[0] <= _MOST_SLICES else None
        return shape

    def has(self, name: str) -> bool:
        return name in self.free or self.shape(name, free=True) is not None

    def take(self, name: str) -> None:
        """Taking a slice leaves the others of its stack, each of which then needs a partner."""
        cut = None if name in self.free else as_slice(name)
        if cut and (stack := self.shape(cut[0], free=True)):
            self.take(cut[0])
            self.free |= {f"{cut[0]}[{at}]": stack[1:] for at in range(stack[0])}
        self.free.pop(name, None)

    def like(self, pattern: Template) -> Iterable[str]:
        """The names that may match."""
        if not pattern.variables:
            return pattern.literals
        if pattern.skeleton is None:
            longest = max(pattern.literals, key=len)
            return [name for name in self.shapes if longest in name]
        if not self._by_skeleton:
            found = defaultdict(list)
            for name in self.shapes:
                found[skeleton(name)].append(name)
            self._by_skeleton.update(found)
        return self._by_skeleton.get(pattern.skeleton, ())


Shelves = tuple[Shelf, Shelf]


def bindings_of(
    rule: Rule, shelves: Shelves, *, flipped: bool = False, prefix: str = ""
) -> Iterator[Binding]:
    """Where the rule holds among free names. `flipped`: `from` is the candidate."""
    side, form = int(rule.splits == flipped), rule.form
    holders = [*(shelves[1 - side] for _ in rule.parts), shelves[side]]
    texts = (*rule.parts, rule.whole)
    patterns = [shelf.template(prefix + text) for shelf, text in zip(holders, texts, strict=True)]
    lead = next(at for at, text in enumerate(texts) if not text.endswith("}]"))
    for name in holders[lead].like(patterns[lead]):
        if (values := patterns[lead].match(name)) is None:
            continue
        names = [pattern.fill(values) for pattern in patterns]
        free = list(map(Shelf.has, holders, names))
        if not (
            all(free) or (rule.tied and any(free) and None not in map(Shelf.shape, holders, names))
        ):
            continue
        if not form.axes or len(holders[0].shape(names[0]) or ()) == len(form.axes):
            yield Binding(tuple(names[:-1]), names[-1], side, form)


def take(binding: Binding, shelves: Shelves) -> Binding:
    """Mark its names as paired. The result has them as the files spell them."""
    holder, other = shelves[binding.side], shelves[1 - binding.side]
    holder.take(binding.whole)
    for name in binding.parts:
        other.take(name)
    parts = tuple(map(other.own, binding.parts))
    return Binding(parts, holder.own(binding.whole), binding.side, binding.form)


def apply_map(
    found: Map, shelves: Shelves, facts: Facts, *, flipped: bool, outputs: bool
) -> list[Binding]:
    """Earlier rules choose first. With `outputs`, bare names may be those of modules."""
    prefixes = [tap for tap in _TAPS if any(name.startswith(tap) for name in shelves[0].free)]
    return [
        take(binding, shelves)
        for prefix in (*prefixes, "")
        for rule in rules_under(prefix, found.rules, outputs=outputs)
        if all(facts.get(fact) in allowed for fact, allowed in rule.when.items())
        for binding in bindings_of(rule, shelves, flipped=flipped, prefix=prefix)
    ]


def is_mentioned(name: str, found: Map, shelf: Shelf) -> bool:
    texts = (text for rule in found.rules for text in (*rule.parts, rule.whole))
    return any(shelf.template(text).match(name) is not None for text in texts)
