"""Bringing two sides' names together: renames, wrapper prefixes, and likely renames."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import islice

from parity_cli.model.errors import UsageError
from parity_cli.model.names import unwrapped, wrappers_in
from parity_cli.model.sides import Role
from parity_cli.model.wording import count
from parity_cli.terms.names import Rename

Names = dict[str, str]  # the name in use -> the file's own

_SAMPLED_NAMES = 20
_SAMPLED_RIVALS = 200


def _renamed(names: Collection[str], renames: Sequence[Rename]) -> dict[str, str]:
    new = dict(zip(names, names, strict=True))
    for rename in renames:
        new = {old: rename.apply(name) for old, name in new.items()}
    return new


def apply_renames(
    baseline: Collection[str], candidate: Collection[str], renames: Sequence[Rename]
) -> tuple[Names, Names, list[str]]:
    """Each side's names, and notes. Renames without a side go where they pair the most."""

    def attempt(*free: Role) -> list[dict[str, str]]:
        def on(role: Role) -> list[Rename]:
            return [r for r in renames if r.side == role or (r.side is None and role in free)]

        return [_renamed(baseline, on("baseline")), _renamed(candidate, on("candidate"))]

    def paired(sides: list[dict[str, str]]) -> int:
        first, second = (set(map(unwrapped, side.values())) for side in sides)
        return len(first & second)

    chosen = attempt("candidate")
    if any(rename.side is None for rename in renames):
        chosen = max(chosen, attempt("baseline"), attempt("baseline", "candidate"), key=paired)
    notes = [
        f"renamed {count(changed, 'name')} of the {role}"
        for role, side in zip(("baseline", "candidate"), chosen, strict=True)
        if (changed := sum(old != new for old, new in side.items()))
    ]
    return _inverted(chosen[0]), _inverted(chosen[1]), notes


def _inverted(renamed: dict[str, str]) -> Names:
    names: Names = {}
    for old, new in renamed.items():
        if names.setdefault(new, old) != old:
            raise UsageError(
                f"The renames give both {names[new]!r} and {old!r} the name {new!r}. "
                "Make the pattern narrower."
            )
    return names


def unwrap_unpaired(baseline: Names, candidate: Names) -> tuple[Names, Names, list[str]]:
    """Drop what wrappers add from the names that the other side lacks, unless names would merge."""
    sides, notes = [], []
    for role, names, other in (
        ("baseline", baseline, candidate),
        ("candidate", candidate, baseline),
    ):
        bare = {name: unwrapped(name) for name in names if name not in other}
        uses = Counter([*bare.values(), *names])
        bare = {name: new for name, new in bare.items() if uses[new] == 1}
        sides.append({bare.get(name, name): own for name, own in names.items()})
        if wrappers := sorted({found for name in bare for found in wrappers_in(name)}):
            listed = " and ".join(map(repr, wrappers))
            notes.append(f"dropped {listed} from {count(len(bare), 'name')} of the {role}")
    return sides[0], sides[1], notes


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


def likely_renames(
    missing: Mapping[str, object], extra: Mapping[str, object]
) -> dict[str, tuple[str, str]]:
    """For unpaired names, the likely partner and the flag that pairs them.

    The mappings give each unpaired name's shape: `missing` the baseline's, `extra` the candidate's.
    """
    rivals = defaultdict(list)
    for name, shape in missing.items():
        rivals[shape].append(name)
    missing, extra = dict(missing), dict(extra)
    found: dict[str, tuple[str, str]] = {}
    for name in islice((name for name in extra if name not in found), _SAMPLED_NAMES):
        options = [rival for rival in rivals[extra[name]] if rival not in found]
        if not options:
            continue
        pattern, to = _edit(name, _closest(name, options))
        flag = "--rename " + shlex.quote(f"{pattern}={to}")
        for old in extra:
            new = re.sub(pattern, to, old)
            if new in missing and old not in found and new not in found:
                found[old], found[new] = (new, flag), (old, flag)
    return found


def _closest(name: str, options: list[str]) -> str:
    from difflib import SequenceMatcher

    numbers = re.findall(r"\d+", name)
    same_layer = [option for option in options if re.findall(r"\d+", option) == numbers]
    return max(
        (same_layer or options)[:_SAMPLED_RIVALS],
        key=lambda option: SequenceMatcher(None, name, option).ratio(),
    )
