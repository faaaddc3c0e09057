"""Probes under `--map`. A probe cannot be rearranged, so what the map would is only summarised."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from parity_cli.checks.probes.measure import SUMMATION_ERROR
from parity_cli.model.names import ACT
from parity_cli.model.probes import (
    ACTIVATION_STAGES,
    Form,
    Probe,
    ProbeKey,
    ProbeSet,
    Summary,
    module_of,
)
from parity_cli.model.wording import some
from parity_cli.terms.maps import rules
from parity_cli.terms.maps.binding import Binding, Shapes, as_slice
from parity_cli.terms.maps.choosing import notes_on, plan_for, start
from parity_cli.terms.maps.inducing import Inducer, classes_of
from parity_cli.terms.maps.known import Plan, with_maps

Rows = dict[ProbeKey, tuple[Probe, ...]]
Content = Summary | dict[str, Summary]


def under_map(
    baseline: ProbeSet, candidate: ProbeSet, choice: str
) -> tuple[ProbeSet, ProbeSet, list[str]]:
    """Both runs' rows under shared names, and notes."""
    sides = baseline, candidate
    first = start(_shapes(baseline), _shapes(candidate))
    plan = plan_for(first, choice, {}, lambda plan: _by_content(plan, sides), outputs=False)
    names: tuple[dict[str, str], dict[str, str]] = ({}, {})
    pieces: dict[str, list[set[str]]] = {}  # of each side, for the names that are only summarised
    for binding in plan.bindings:
        whole = cut[0] if (cut := as_slice(binding.whole)) else binding.whole
        joined = bool(cut) or len(binding.parts) > 1
        name = whole if joined else binding.on(0)[0]
        for side in (0, 1):
            own = [whole] if side == binding.side else binding.parts
            names[side].update(dict.fromkeys(own, name))
            if joined or binding.form not in (rules.PLAIN, rules.Form(padded=True)):
                pieces.setdefault(name, [set(), set()])[side].update(own)
    ours, theirs = (
        _renamed(sides[side], names[side], {name: len(own[side]) for name, own in pieces.items()})
        for side in (0, 1)
    )
    for key in ours.keys() & theirs.keys():
        if _subject(key) in pieces:
            theirs[key] = tuple(
                replace(row, content=_snapped(row.content, ours[key][0].content))
                for row in theirs[key]
            )
    notes = notes_on(plan.maps, plan.in_vain)
    if pieces:
        notes.append(
            f"the map fuses or rearranges {some(list(pieces), 3)}: only their norms, sums and "
            "extremes were compared, which cannot see the order of elements"
        )
    return replace(baseline, probes=ours), replace(candidate, probes=theirs), notes


def _subject(key: ProbeKey) -> str:
    return ACT + module_of(key[2]) if key[1] in ACTIVATION_STAGES else key[2]


def _shapes(run: ProbeSet) -> Shapes:
    shapes: dict[str, tuple[int, ...]] = {}
    for key, (row, *_) in run.probes.items():
        is_weight = isinstance(row.content, Summary) and key[1] not in ACTIVATION_STAGES
        shape = row.content.form.shape if is_weight and isinstance(row.content, Summary) else None
        shapes[_subject(key)] = shapes.get(_subject(key)) or shape or ()
    return shapes


def _by_content(plan: Plan, sides: Sequence[ProbeSet]) -> Plan:
    """Weights pair by their earliest probes, and modules follow their weights."""
    inducer = Inducer(Plan((plan.shelves[0].fork(), plan.shelves[1].fork())), lambda _: True)
    first = []
    for shelf, run in zip(plan.shelves, sides, strict=True):
        earliest: dict[str, Summary] = {}
        for key in sorted(
            run.probes, key=lambda key: (key[0], "before" not in key[1], "grad" in key[1])
        ):
            if key[1] not in ACTIVATION_STAGES and (summary := run.summary(*key)):
                earliest.setdefault(key[2], summary)
        first.append({n: earliest[shelf.own(n)] for n in shelf.free if shelf.own(n) in earliest})

    def shaped(match: Binding) -> Binding:
        ours, theirs = first[0][match.parts[0]], first[1][match.whole]
        forms = {(s.form.shape, s.recorded and s.recorded.checksum) for s in (ours, theirs)}
        return replace(match, form=rules.Form(reshape=len(forms) > 1))

    classes = classes_of(*({name: _values_of(s) for name, s in side.items()} for side in first))
    inducer.accept(shaped(Binding((b[0],), c[0], 1)) for b, c in classes if len(b) == len(c) == 1)
    equal = [names for names in classes if len(names[0]) + len(names[1]) > 2]
    inducer.accept(map(shaped, inducer.by_neighbours(equal)))
    return with_maps(plan, inducer.plan().maps, {}, outputs=False)


def _values_of(summary: Summary) -> Hashable:
    return summary.form.elements, summary.min, summary.max, f"{summary.l2 or 0:.6g}"


def _renamed(run: ProbeSet, names: dict[str, str], pieces: dict[str, int]) -> Rows:
    gathered: dict[ProbeKey, dict[ProbeKey, tuple[Probe, ...]]] = defaultdict(dict)
    for key, rows in run.probes.items():
        name = names.get(_subject(key), _subject(key))
        if key[1] in ACTIVATION_STAGES:
            name = name.removeprefix(ACT) + key[2].removeprefix(module_of(key[2]))
        gathered[key[0], key[1], name][key] = rows
    renamed: Rows = {}
    for key, parts in gathered.items():
        if len(parts) != pieces.get(_subject(key), 1) or len(set(map(len, parts.values()))) > 1:
            renamed |= parts  # a part is lacking, so these stay unpaired
        elif _subject(key) in pieces:
            renamed[key] = tuple(
                replace(rows[0], content=_joined([row.content for row in rows]), exact_hash=False)
                for rows in zip(*parts.values(), strict=True)
            )
        else:
            (renamed[key],) = parts.values()
    return renamed


def _joined(parts: Sequence[Content]) -> Content:
    """The figures of all parts together, which no order of the elements changes."""
    states = [part for part in parts if isinstance(part, dict)]
    if states:
        shared = (key for key in states[0] if all(key in state for state in states))
        # Each part counts the steps for itself.
        return {
            key: _summed([s[key] for s in (states[:1] if key == "step" else states)])
            for key in shared
        }
    return _summed([part for part in parts if isinstance(part, Summary)])


def _summed(parts: Sequence[Summary]) -> Summary:
    def figures(name: str) -> list[float]:
        found = [getattr(part, name) for part in parts]
        return [] if None in found else found

    elements = sum(part.form.elements or 0 for part in parts)
    return Summary(
        form=Form((elements,), elements, parts[0].form.dtype, None),
        finite=all(part.finite for part in parts),
        l2=math.hypot(*figures("l2")) if figures("l2") else None,
        sum=sum(figures("sum")) if figures("sum") else None,
        min=min(figures("min"), default=None),
        max=max(figures("max"), default=None),
        values=None,
        sha256=None,
        replicas_equal=all(part.replicas_equal is not False for part in parts),
        defect=next((part.defect for part in parts if part.defect), None),
    )


def _snapped(theirs: Content, ours: Content) -> Content:
    """A sum in another order differs by rounding, which is no difference between the runs."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return {key: _snap(state, ours.get(key, state)) for key, state in theirs.items()}
    return (
        _snap(theirs, ours) if isinstance(theirs, Summary) and isinstance(ours, Summary) else theirs
    )


def _snap(theirs: Summary, ours: Summary) -> Summary:
    rounding = SUMMATION_ERROR * (ours.l2 or 0)
    for name, scale in (("l2", 1), ("sum", math.sqrt(ours.form.elements or 1))):
        mine, other = getattr(ours, name), getattr(theirs, name)
        if None not in (mine, other) and abs(mine - other) <= rounding * scale:
            theirs = replace(theirs, **{name: mine})
    return theirs
