"""Pairing the contents of two tensor files by name, and reporting what does not pair."""

import reprlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, repeat
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from parity_cli.checks.tensors.evidence import Pair, SetPair
from parity_cli.checks.tensors.order import place_names
from parity_cli.checks.tensors.resaved import retired_buffers, with_base_model_prefix
from parity_cli.checks.tensors.transforms import Leaves, apply_transform
from parity_cli.checks.wording import one_sided_code
from parity_cli.model.errors import EvidenceError
from parity_cli.model.finding import Finding, blocked, fail, unreadable
from parity_cli.model.lazy_regex import lazy_regex
from parity_cli.model.names import lacked_by, listed_alike, unshared
from parity_cli.model.place import Place, Stage
from parity_cli.model.report import NotChecked
from parity_cli.model.sides import Role
from parity_cli.model.tensors import StoredTensor, TensorSet
from parity_cli.model.wording import count, some
from parity_cli.readers.tensors import from_array
from parity_cli.terms.naming import Names
from parity_cli.terms.terms import Terms

if TYPE_CHECKING:
    from parity_cli.terms.maps.choosing import Mapped
    from parity_cli.terms.maps.links import Link

_ABSENT = object()
# Lightning and Megatron record where they saved, which two runs cannot have in common.
_OUTPUT_PATH = lazy_regex(
    r"callbacks\.\w*Checkpoint.*\.(dirpath|\w+_model_path|best_k_models\..*)"
    r"|args\.(save|tensorboard_dir|wandb_save_dir)"
)


class Pairing(Struct):
    pairs: list[Pair] = []
    values: int = 0  # leaves other than tensors and floats that were compared
    findings: list[Finding] = []
    notes: list[str] = []
    not_checked: list[NotChecked] = []
    names: set[str] = set()  # for rules: all of both sides, ignored or not
    links: "dict[str, Link]" = {}  # of one pair of files
    data: dict[str, Any] = {}  # for the result

    def add(self, other: "Pairing") -> None:
        self.pairs += other.pairs
        self.values += other.values
        self.findings += other.findings
        self.notes += other.notes
        self.not_checked += other.not_checked
        self.names |= other.names
        self.data = other.data | self.data


@dataclass
class _Side:
    role: Role
    content: TensorSet
    own: Names
    leaves: Leaves = field(init=False)
    damaged: bool = field(init=False)

    def __post_init__(self) -> None:
        self.damaged = bool(self.content.problems)
        self.leaves = stored = _stored(self.content)
        if not (listed_alike(stored, self.own) and listed_alike(stored, self.own.values())):
            self.leaves = {name: stored[own] for name, own in self.own.items()}

    def tied_to(self, name: str) -> str | None:
        """The tensor that the file kept in place of this one."""
        return self.content.aliases.get(self.own.get(name, ""))

    def tied_among(self, names: Iterable[str]) -> list[str]:
        return list(filter(self.tied_to, names)) if self.content.aliases else []


def _stored(content: TensorSet) -> Leaves:
    leaves: Leaves = {**content.tensors, **content.values, **content.unreadable}
    tied = {name: leaves[kept] for name, kept in content.aliases.items() if kept in leaves}
    return leaves | tied | leaves if tied else leaves


def located(place: Place, file: str) -> dict[str, Any]:
    """The keywords that put a finding or a row at `place`."""
    fields = {"step": place.step, "stage": place.stage, "name": place.name, "order": place.order}
    return {**fields, "file": file or None}


def pair_sets(sets: SetPair, terms: Terms, *, disjoint_fails: bool) -> Pairing:
    """Where no name pairs, nothing was compared: that is BLOCKED, unless `disjoint_fails`."""
    pairing = Pairing()
    baseline, candidate = _sides(sets, terms, pairing)
    _resolve_ties(baseline, candidate, pairing)
    _resolve_ties(candidate, baseline, pairing)
    leader = candidate if sets.candidate.ordered and not sets.baseline.ordered else baseline
    places = place_names(
        _names_of(leader, baseline if leader is candidate else candidate),
        ordered=leader.content.ordered,
        step=sets.step,
        default=Stage.CHECKPOINT if sets.saved_state else None,
    )
    unpaired = _set_aside_unreadable(baseline, candidate, pairing)
    _pair_leaves(baseline, candidate, places, sets, pairing)
    misshapen = any(pair.baseline.shape != pair.candidate.shape for pair in pairing.pairs)
    advice, partners = "", {}
    if (unpaired or misshapen) and terms.naming.map is None:
        from parity_cli.checks.tensors.rename_hints import hints_for

        hints = hints_for(sets, baseline.leaves, candidate.leaves)
        advice, partners = hints.advice, hints.partners
        pairing.notes += [advice] if advice and not unpaired else []
    elif unpaired:
        from parity_cli.checks.tensors.mapping import advice_on_lone

        advice = advice_on_lone(baseline.leaves, candidate.leaves)
    if unpaired:
        shared = len(unpaired) < len(baseline.leaves) + len(candidate.leaves)
        shown = shared or (disjoint_fails and bool(baseline.leaves and candidate.leaves))
        if pairing.links:  # what is unreadable may be the partner
            for side in (baseline, candidate):
                side.damaged = side.damaged or bool(side.content.unreadable)
        pairing.findings += _unpaired_findings(
            baseline, candidate, places, sets.file, shown, advice, partners
        )
    return pairing


def _names_of(first: _Side, second: _Side) -> list[str]:
    return [*first.leaves, *lacked_by(first.leaves, second.leaves)]


def _sides(sets: SetPair, terms: Terms, pairing: Pairing) -> tuple[_Side, _Side]:
    own_b, own_c, notes = terms.naming.pair(_stored(sets.baseline), _stored(sets.candidate))
    if terms.naming.map is None:
        own_b, ours = with_base_model_prefix(sets, own_b, own_c)
        own_c, theirs = with_base_model_prefix(sets, own_c, own_b)
        notes = [*notes, *ours, *theirs]
    sides = _Side("baseline", sets.baseline, own_b), _Side("candidate", sets.candidate, own_c)
    pairing.notes += [*sets.baseline.notes, *sets.candidate.notes, *notes]
    for transform in terms.policy.transforms:
        side = sides[transform.side == "candidate"]
        side.leaves, applied = apply_transform(transform, side.leaves)
        if applied:
            rest = "; what it trims is not checked" if transform.trim else ""
            changed = f"{count(applied, 'tensor')} of the {side.role}"
            pairing.notes.append(f"the transform {transform.match!r} changed {changed}{rest}")
    for side in sides if terms.policy.rules else ():
        pairing.names.update(side.leaves, side.own.values())
    if terms.naming.map is not None:
        _apply_map(sets, sides, terms.naming.map, pairing)
    if terms.ignored_globs:
        ignored = [
            name
            for side in sides
            for name in side.leaves
            if terms.ignores(name) or terms.ignores(side.own.get(name, name))
        ]
        _leave_out(sides, ignored, "ignored", pairing)
    paths = list(filter(_OUTPUT_PATH.fullmatch, _names_of(*sides)))
    _leave_out(sides, paths, "where the run saved its files", pairing)
    buffers = retired_buffers(sets, sides[0].leaves, sides[1].leaves)
    _leave_out(sides, buffers, "buffers that transformers no longer saves", pairing)
    return sides


def _apply_map(sets: SetPair, sides: tuple[_Side, _Side], choice: str, pairing: Pairing) -> None:
    from parity_cli.checks.tensors import mapping

    found = mapping.mapped(sets, sides[0].leaves, sides[1].leaves, choice)
    taken = {*found.lone[0], *found.lone[1]}
    for link in found.links:
        name = link.name
        while name in taken or name in pairing.links:
            name += f" ({link.candidate_name})"
        pairing.links[name] = link
    _remap(sides[0], {name: name for name in found.lone[0]}, pairing.links)
    left = set(found.lone[0])  # a name that both still have was for the map to change
    _remap(
        sides[1],
        {f"{n} (unconverted)" if n in left else n: n for n in found.lone[1]},
        pairing.links,
    )
    pairing.names.update(pairing.links)
    if found.in_vain and sets.saved_state and not sets.file:
        advice = "check that these are the two layouts that it is for, or try --map auto"
        pairing.findings.append(blocked("map_unused", found.notes[0], advice))
        return
    pairing.notes += found.notes
    pairing.data |= {"map": found.as_text()} if found.links else {}
    if found.prescribes:
        pairing.findings += mapping.contradictions(sets)
    pairing.not_checked += mapping.padding(found) + mapping.exchangeable(found)
    if found.maps:
        _leave_out_unconverted(sides, found, pairing)


def _remap(side: _Side, lone: Names, links: "dict[str, Link]") -> None:
    from parity_cli.terms.maps.links import tensor_at

    tensors = {n: leaf for n, leaf in side.leaves.items() if isinstance(leaf, StoredTensor)}
    leaves = {name: leaf for name, leaf in side.leaves.items() if name not in tensors}
    leaves |= {name: tensor_at(tensors, held) for name, held in lone.items()}
    own = {name: side.own.get(name, name) for name in leaves}
    for name, link in links.items():
        stored = link.stored_name(side.role)
        leaves[name], own[name] = getattr(link, side.role), side.own.get(stored, stored)
    side.leaves, side.own = leaves, own


def _leave_out_unconverted(sides: Sequence[_Side], found: "Mapped", pairing: Pairing) -> None:
    lone = {n: x for a, b in (sides, sides[::-1]) for n, x in a.leaves.items() if n not in b.leaves}
    plain = [n for n, leaf in lone.items() if not isinstance(leaf, StoredTensor | EvidenceError)]
    _leave_out(sides, plain, "settings that only one layout stores", pairing)
    derived = [name for name in lone if found.is_derived(name) and name not in plain]
    _leave_out(sides, derived, "no weights, and only one layout stores them", pairing)


def _leave_out(sides: Sequence[_Side], names: list[str], reason: str, pairing: Pairing) -> None:
    for side in sides:
        for name in names:
            side.leaves.pop(name, None)
    if names:
        pairing.not_checked.append(NotChecked(some(list(dict.fromkeys(names))), reason))


def _resolve_ties(side: _Side, other: _Side, pairing: Pairing) -> None:
    """safetensors keeps one of several tied names, and does not always record the others."""
    lone = lacked_by(other.leaves, side.leaves)
    reason = f"tied to another tensor in the {side.role}, and not in the {other.role} at all"
    _leave_out([side], side.tied_among(lone), reason, pairing)
    tied = []
    for name in side.tied_among(side.leaves):
        if side.tied_to(name) == other.tied_to(name):  # the kept tensors stand for both
            del side.leaves[name], other.leaves[name]
        else:
            tied.append(name)
    if tied:
        pairing.notes.append(f"the {side.role} stores {some(tied)} as tied to another tensor")
    if not lone or not (pairing.links or "safetensors" in other.content.format):
        return
    tensors = {n: t for n, t in side.leaves.items() if isinstance(t, StoredTensor) and t.elements}
    kept = {tensor: name for name, tensor in tensors.items() if name in other.leaves}
    copies = {}
    if pairing.links:
        from parity_cli.checks.tensors.mapping import copied_heads

        copies = dict(copied_heads(side.leaves, other.leaves))
    for name in lone:
        if name in tensors and (twin := kept.get(tensors[name]) or copies.get(name)):
            other.leaves[name] = other.leaves[twin]
            pairing.notes.append(
                f"{name} is tied to {twin} in the {side.role}, and the {other.role} stores it once"
            )


def _set_aside_unreadable(baseline: _Side, candidate: _Side, pairing: Pairing) -> list[str]:
    """Report each error once, and drop the names that it affects. Returns the unpaired names."""
    affected: dict[str, list[str]] = defaultdict(list)
    errors: dict[str, EvidenceError] = {}
    for side in (baseline, candidate):
        errors |= {str(error): error for error in side.content.problems}
        for name, leaf in side.leaves.items():
            if type(leaf) is not StoredTensor and isinstance(leaf, EvidenceError):
                errors[str(leaf)] = leaf
                affected[str(leaf)].append(name)
    pairing.findings += [not_read(error, affected[text]) for text, error in errors.items()]
    lost = {name for names in affected.values() for name in names}

    def is_lost(name: str) -> bool:  # what one side holds inside the other's unread object, too
        return not lost.isdisjoint(accumulate(name.split("."), "{}.{}".format))

    for side in (baseline, candidate) if lost else ():
        side.leaves = {name: leaf for name, leaf in side.leaves.items() if not is_lost(name)}
    return unshared(baseline.leaves, candidate.leaves)


def not_read(error: EvidenceError, names: list[str]) -> Finding:
    if not names:
        return unreadable(error)
    names = list(dict.fromkeys(names))
    message = f"{error}; not compared: {some(names, 3)}"
    return blocked(error.code, message, error.next_step, file=error.file, name=names[0])


def _shown(leaf: object) -> str:
    if isinstance(leaf, StoredTensor):
        return f"a {leaf.dtype} tensor of shape {list(leaf.shape)}"
    huge = isinstance(leaf, int) and leaf.bit_length() > 1000
    return "a huge integer" if huge else reprlib.repr(leaf)


def _looked_up(names: list[str], table: dict[str, Any], defaults: Iterable[Any]) -> Iterable[Any]:
    return table.values() if listed_alike(table, names) else map(table.get, names, defaults)


def _pair_leaves(
    baseline: _Side, candidate: _Side, places: dict[str, Place], sets: SetPair, pairing: Pairing
) -> None:
    names = list(baseline.leaves)
    theirs = _looked_up(names, candidate.leaves, repeat(_ABSENT))
    spellings = (_looked_up(names, side.own, names) for side in (baseline, candidate))
    columns = names, baseline.leaves.values(), theirs, _looked_up(names, places, repeat(None))
    for name, b, c, place, baseline_name, candidate_name in zip(*columns, *spellings, strict=True):
        if c is _ABSENT:
            continue
        is_number = False
        if not (isinstance(b, StoredTensor) and isinstance(c, StoredTensor)):
            if not (is_number := isinstance(b, float) and isinstance(c, float)):
                _compare_values(b, c, place, sets, pairing)
                continue
            b, c = from_array(b), from_array(c)
        pair = Pair(
            name=name,
            place=place,
            baseline=b,
            candidate=c,
            baseline_name=baseline_name,
            candidate_name=candidate_name,
            sets=sets,
            is_number=is_number,
            link=pairing.links.get(name),
        )
        pairing.pairs.append(pair)


def _compare_values(b: object, c: object, place: Place, sets: SetPair, pairing: Pairing) -> None:
    pairing.values += 1
    if b != c or isinstance(b, bool) != isinstance(c, bool):
        message = f"{place.name} is {_shown(b)} in the baseline and {_shown(c)} in the candidate"
        advice = {"next": "if it may differ, leave it out with --ignore"}
        found = fail("value_differs", message, details=advice, **located(place, sets.file))
        pairing.findings.append(found)


def _unpaired_findings(
    baseline: _Side,
    candidate: _Side,
    places: dict[str, Place],
    file: str,
    shown: bool,
    hint: str,
    partners: dict[str, tuple[str, str]],
) -> list[Finding]:
    """A name that one side lacks is a FAIL where that is `shown`, and damage cannot explain it."""
    missing, extra = (
        [name for name in side.leaves if name not in other.leaves]
        for side, other in ((baseline, candidate), (candidate, baseline))
    )
    findings = []
    for names, has, lacks in ((missing, baseline, candidate), (extra, candidate, baseline)):
        code = one_sided_code(lacks.role)
        for name in names:
            message = f"{name} is in the {has.role} but not in the {lacks.role}"
            advice = hint or "pair it with --rename REGEX=NEW, or leave it out with --ignore GLOB"
            fields = located(places[name], file)
            if name in partners:
                message += f", which has its values as {partners[name][0]}"
                advice = f"if they are the same tensor, add {partners[name][1]}; {hint}"
                fields["data"] = dict(zip(("likely", "flag"), partners[name], strict=True))
            if lacks.damaged:
                findings.append(blocked(code, message, f"mend {lacks.content.label}", **fields))
            elif shown:
                findings.append(fail(code, message, details={"next": advice}, **fields))
            else:
                findings.append(blocked(code, f"no name is shared: {message}", advice, **fields))
    return findings
