"""What would pair the names that only one side has. It rests on the evidence of `--map`."""

import re
import shlex
from dataclasses import dataclass, field

from parity_cli.checks.tensors.evidence import SetPair
from parity_cli.checks.tensors.mapping import facts_in, tensors_among
from parity_cli.checks.tensors.transforms import Leaves
from parity_cli.model.errors import EvidenceError
from parity_cli.numerics.tiling import is_remote, is_sequential
from parity_cli.terms.maps.arrangement import RELATED, distance
from parity_cli.terms.maps.choosing import map_tensors, shapes_of, start
from parity_cli.terms.maps.files import CONTENT
from parity_cli.terms.maps.known import with_fitting_layouts
from parity_cli.terms.maps.links import Tensors
from parity_cli.terms.maps.rules import PLAIN

# Nobody asked for a search, so it must cost little.
_MOST_ELEMENTS, _MOST_TENSORS = 1 << 26, 2_000
_MOST_FLAGS = 20
BY_CONTENT = "--map auto pairs tensors by their content"


@dataclass(frozen=True)
class Hints:
    advice: str = ""  # which map would fit
    partners: dict[str, tuple[str, str]] = field(default_factory=dict)  # name -> partner, flag


def hints_for(sets: SetPair, baseline: Leaves, candidate: Leaves) -> Hints:
    ours, theirs = tensors_among(baseline), tensors_among(candidate)
    plan = start(shapes_of(ours), shapes_of(theirs))
    if known := with_fitting_layouts(plan, facts_in(sets), outputs=not sets.saved_state):
        return Hints(f"these names fit a known layout: add --map {','.join(known.maps)}")
    missing = {name: tensor for name, tensor in ours.items() if name not in theirs}
    extra = {name: tensor for name, tensor in theirs.items() if name not in ours}
    if not (missing and extra):
        return Hints()
    lone = [*missing.values(), *extra.values()]
    slow = any(is_sequential(t) or any(is_remote(p.source) for p in t.pieces) for t in lone)
    if slow or len(lone) > _MOST_TENSORS or sum(t.elements for t in lone) > _MOST_ELEMENTS:
        return Hints(f"no known layout fits; {BY_CONTENT}")
    try:
        return _by_content(missing, extra, set(candidate))
    except EvidenceError:
        return Hints()


def _by_content(missing: Tensors, extra: Tensors, names: set[str]) -> Hints:
    links = map_tensors(missing, extra, CONTENT).links
    if not links:
        return Hints()
    renamed = {
        link.candidate_name: link.baseline_name
        for link in links
        if link.binding.form == PLAIN
        and len(link.shapes) == 1
        and link.candidate_name in extra
        and link.baseline_name in missing
        and distance(link.baseline, link.candidate) < RELATED
    }
    partners: dict[str, tuple[str, str]] = {}
    flags = 0
    for old, new in renamed.items():
        if old in partners or (flags := flags + 1) > _MOST_FLAGS:
            continue
        pattern, to = _edit(old, new)
        moved = {name: after for name in names if (after := re.sub(pattern, to, name)) != name}
        if all(renamed.get(name) == after for name, after in moved.items()):
            flag = "--rename " + shlex.quote(f"{pattern}={to}")
            for name, after in moved.items():
                partners[name], partners[after] = (after, flag), (name, flag)
    return Hints(f"no known layout fits; {BY_CONTENT}", partners)


def _tokens(name: str) -> list[str]:
    return re.findall(r"[^./]+[./]?|[./]", name)


def _edit(old: str, new: str) -> tuple[str, str]:
    """The rename that swaps the differing middle of two names, in every layer."""
    first, second = _tokens(old), _tokens(new)
    lead = 0
    while first[lead:] and second[lead:] and first[lead] == second[lead]:
        lead += 1
    while first[lead:] and second[lead:] and first[-1] == second[-1]:
        del first[-1], second[-1]
    if lead and not first[lead:]:  # an insertion needs something to hold on to
        lead -= 1
    start = r"\b" if lead else "^"
    end = "$" if len(first) == len(_tokens(old)) else ""
    numbers = [token for token in first[lead:] if token[:-1].isdigit() and token in second[lead:]]
    pattern = (
        rf"(\d+){re.escape(token[-1])}" if token in numbers else re.escape(token)
        for token in first[lead:]
    )
    to = (
        f"\\{numbers.index(token) + 1}{token[-1]}"
        if token in numbers
        else token.replace("\\", r"\\")
        for token in second[lead:]
    )
    return start + "".join(pattern) + end, "".join(to)
