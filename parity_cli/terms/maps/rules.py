"""A map as its file spells it."""

from typing import Annotated, Literal

from msgspec import Meta, field
from msgspec.structs import replace

from parity_cli.model.names import ACT, ACT_GRAD, GRAD
from parity_cli.terms.maps.templates import template
from parity_cli.terms.names import Rename, Size
from parity_cli.terms.section import Section

Whole = Annotated[int, Meta(ge=0)]
Count = Whole | Literal["heads", "kv_heads"]
Facts = dict[str, int | str]  # heads, kv_heads, architecture, rotary_interleaved
Conditions = dict[str, tuple[int | str, ...]]

_WEIGHT = ("weight", "kernel", "{kind}")


class Form(Section, frozen=True, kw_only=True):
    """How a whole is made from its parts, of which there may be just one. In this order."""

    rope: Count | tuple[Count, ...] = 0  # heads whose two halves are interleaved; or one a part
    rope_in_parts: bool = False  # it is the parts that are interleaved, and not the whole
    regroup: tuple[tuple[Whole, ...], ...] = ()  # for each part: axis, outer, first, second
    axes: tuple[Whole, ...] = ()  # as in torch.permute
    reshape: bool = False
    axis: int = 0  # along which the parts are joined
    groups: Count = 1  # each of which holds its share of every part
    order: tuple[tuple[Whole, Size], ...] = ()  # start and length of the stretches along `axis`
    padded: bool = False  # the whole may have more rows


PLAIN = Form()


class Rule(Form, frozen=True, kw_only=True):
    left: str | tuple[str, ...] = field(name="from")
    right: str | tuple[str, ...] = field(name="to")
    tied: bool = False  # one of the two has been paired already
    when: Conditions = {}

    def __post_init__(self) -> None:
        if not (isinstance(self.left, str) or isinstance(self.right, str)) or not self.parts:
            raise ValueError("only one of from and to may be a list, of one name or more")
        names = (*self.parts, self.whole)
        if len({template(name).variables for name in names}) > 1:
            raise ValueError("every name of a rule needs the same placeholders")
        if len(set(self.parts)) < len(self.parts):
            raise ValueError("each part needs a name of its own")
        if any(template(name).words > 2 for name in names):
            raise ValueError("a name takes at most two placeholders for text")
        if all(name.endswith("}]") for name in names):
            raise ValueError("one name must be free of [...]")
        if sorted(self.axes) != list(range(len(self.axes))) or not self.groups:
            raise ValueError("axes must list each axis once, and groups must be 1 or more")
        each = (self.regroup, self.rope if isinstance(self.rope, tuple) else ())
        if any(len(listed) not in (0, len(self.parts)) for listed in each):
            raise ValueError("a list of rope or regroup needs one entry for each part")
        if any(entry and (len(entry) != 4 or 0 in entry[1:]) for entry in self.regroup):
            raise ValueError("an entry of regroup is [] or [axis, outer, first, second]")

    @property
    def splits(self) -> bool:
        """Whether the whole is `from`."""
        return not isinstance(self.right, str)

    @property
    def parts(self) -> tuple[str, ...]:
        listed = self.right if self.splits else self.left
        return (listed,) if isinstance(listed, str) else listed

    @property
    def whole(self) -> str:
        return str(self.left if self.splits else self.right)

    @property
    def form(self) -> Form:
        return Form(**{key: getattr(self, key) for key in Form.__struct_fields__})


def rule_of(
    parts: tuple[str, ...], whole: str, form: Form, *, splits: bool, tied: bool = False
) -> Rule:
    steps = {key: getattr(form, key) for key in Form.__struct_fields__}
    if splits:
        return Rule(left=whole, right=parts, tied=tied, **steps)
    return Rule(left=parts if len(parts) > 1 else parts[0], right=whole, tied=tied, **steps)


class Map(Section, frozen=True, kw_only=True):
    version: int = 1
    about: str = ""
    use: tuple[str, ...] = ()  # known layouts, which follow this file's own rules
    by_content: bool = False  # its rules say where the values were found, not where they belong
    complete: bool = False  # no name that a rule mentions may stay as it is
    facts: Facts = {}
    when: Conditions = {}  # for `auto`. A fact that is not known passes
    spelling: tuple[Rename, ...] = ()  # changes the names of both sides first
    derived: tuple[str, ...] = ()  # globs of what one side may lack, since its code computes it
    rules: tuple[Rule, ...] = ()


def rules_under(prefix: str, rules: tuple[Rule, ...], *, outputs: bool) -> list[Rule]:
    """The rules for the names that start with `prefix`: for gradients, and for modules' outputs."""
    found = list(rules)
    if prefix in (ACT, ACT_GRAD) or (outputs and prefix != GRAD):
        modules = [module for rule in rules if (module := _of_modules(rule))]
        found += [*modules, *filter(None, map(_of_parents, modules))]
    return found


def _shortened(names: tuple[str, ...]) -> tuple[str, ...] | None:
    short = tuple(name.rpartition(".")[0] for name in names)
    variables = {template(name).variables for name in short}
    return short if all(short) and len(variables) == 1 else None


def _of_modules(rule: Rule) -> Rule | None:
    """The rows of a weight are the last axis of its module's output."""
    names = (*rule.parts, rule.whole)
    if any(name.rpartition(".")[2] not in _WEIGHT for name in names) or rule.tied:
        return None
    if (short := _shortened(names)) is None or len(set(short[:-1])) < len(rule.parts):
        return None
    moves_rows = rule.rope or len(rule.parts) > 1
    moved = Form(rope=rule.rope, rope_in_parts=rule.rope_in_parts, groups=rule.groups, axis=-1)
    form = moved if moves_rows else PLAIN
    return replace(rule_of(short[:-1], short[-1], form, splits=rule.splits), when=rule.when)


def _of_parents(rule: Rule) -> Rule | None:
    short = _shortened((rule.parts[0], rule.whole))
    if short is None or not template(short[0]).variables:
        return None
    return rule_of(short[:1], short[1], PLAIN, splits=rule.splits)
