"""Which names of two sides pair, given renames, wrappers and a map, and which are ignored."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from parity_cli.model.errors import UsageError
from parity_cli.model.names import lacked_by, listed_alike, unwrapped, wrappers_in
from parity_cli.model.sides import SIDES, Role
from parity_cli.model.wording import count
from parity_cli.terms.names import Rename
from parity_cli.terms.rules import matches

Names = dict[str, str]  # the name in use -> the file's own


@dataclass(frozen=True)
class Naming:
    renames: tuple[Rename, ...] = ()
    ignored: tuple[str, ...] = ()  # globs
    map: str | None = None  # as --map has it; see terms/maps

    def ignores(self, name: str) -> bool:
        return any(matches(name, glob) for glob in self.ignored)

    def pair(
        self, baseline: Collection[str], candidate: Collection[str]
    ) -> tuple[Names, Names, list[str]]:
        """Each side's names once they are renamed and unwrapped, and notes on what changed."""
        if not self.renames:
            ours = _renamed(baseline, ())
            if listed_alike(baseline, candidate):
                return ours, dict(ours), []
            return _unwrap_unpaired(ours, _renamed(candidate, ()))
        attempts = self._attempts(baseline, candidate)
        renamed = max(attempts, key=_paired) if len(attempts) > 1 else attempts[0]
        ours, theirs, notes = _unwrap_unpaired(*map(_inverted, renamed))
        return ours, theirs, [*_rename_notes(renamed), *notes]

    def as_baseline(
        self, baseline: Collection[str], candidate: Collection[str]
    ) -> tuple[dict[str, str], list[str]]:
        """The baseline's spelling of each candidate's name that renames pair, and notes.

        Renames may be meant for other evidence, so those that pair fewer names are left unused.
        """
        if not self.renames:
            return {}, []
        attempts = self._attempts(baseline, candidate)
        attempts.insert(2, [_renamed(baseline, ()), _renamed(candidate, ())])
        distinct = (a for a in attempts if all(len(set(side.values())) == len(side) for side in a))
        renamed = max(distinct, key=_paired)
        ours, theirs = map(_inverted, renamed)
        spelling = {own: ours.get(name, name) for name, own in theirs.items()}
        if len(set(spelling.values())) < len(spelling):
            return {}, []
        changed = {own: new for own, new in spelling.items() if own != new}
        return changed, _rename_notes(renamed) if changed else []

    def _attempts(
        self, baseline: Collection[str], candidate: Collection[str]
    ) -> list[list[dict[str, str]]]:
        """Renames without a side may be for the candidate, the baseline or both."""

        def on(role: Role, free: Sequence[str]) -> list[Rename]:
            return [r for r in self.renames if r.side == role or (r.side is None and role in free)]

        choices: list[Sequence[str]] = [["candidate"]]
        if any(rename.side is None for rename in self.renames):
            choices += [["baseline"], SIDES]
        return [
            [_renamed(baseline, on("baseline", free)), _renamed(candidate, on("candidate", free))]
            for free in choices
        ]


def _renamed(names: Collection[str], renames: Sequence[Rename]) -> dict[str, str]:
    new = dict(zip(names, names, strict=True))
    for rename in renames:
        new = {old: rename.apply(name) for old, name in new.items()}
    return new


def _paired(sides: list[dict[str, str]]) -> int:
    first, second = (set(map(unwrapped, side.values())) for side in sides)
    return len(first & second)


def _rename_notes(sides: list[dict[str, str]]) -> list[str]:
    return [
        f"renamed {count(changed, 'name')} of the {role}"
        for role, side in zip(SIDES, sides, strict=True)
        if (changed := sum(old != new for old, new in side.items()))
    ]


def _inverted(renamed: dict[str, str]) -> Names:
    names: Names = {}
    for old, new in renamed.items():
        if names.setdefault(new, old) != old:
            raise UsageError(
                f"The renames give both {names[new]!r} and {old!r} the name {new!r}. "
                "Make the pattern narrower."
            )
    return names


def _unwrap_unpaired(baseline: Names, candidate: Names) -> tuple[Names, Names, list[str]]:
    """Drop what wrappers add from the names that the other side lacks, unless names would merge."""
    sides, notes = [], []
    for role, names, other in (
        ("baseline", baseline, candidate),
        ("candidate", candidate, baseline),
    ):
        bare = {name: unwrapped(name) for name in lacked_by(other, names)}
        if not any(map(str.__ne__, bare, bare.values())):
            sides.append(names)
            continue
        uses = Counter([*bare.values(), *names])
        bare = {name: new for name, new in bare.items() if uses[new] == 1}
        sides.append({bare.get(name, name): own for name, own in names.items()})
        if wrappers := sorted({found for name in bare for found in wrappers_in(name)}):
            listed = " and ".join(map(repr, wrappers))
            notes.append(f"dropped {listed} from {count(len(bare), 'name')} of the {role}")
    return sides[0], sides[1], notes
