"""Writing the policy that makes two sides' tensors match."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

import msgspec

from parity_cli.diagnose.values.suspect import Explanation
from parity_cli.model.names import pattern_of
from parity_cli.model.wording import round_up
from parity_cli.terms.names import Transform
from parity_cli.terms.rules import matches

_MOVED = " (moved)"
_ONLY_NUMBERS = (
    "# This only makes the numbers agree. Use it only if the candidate's code reads them so.\n"
)


def globs_for(names: Sequence[str], others: Collection[str]) -> list[str]:
    """Few globs that match all of `names`, and none of `others`."""
    if len(names) == 1:
        return list(names)
    if not others:
        return ["*"]
    families: dict[str, list[str]] = {}
    for name in names:
        families.setdefault(pattern_of(name), []).append(name)
    globs = []
    for family, members in families.items():
        covered = {name for name in (*others, *names) if matches(name, family)}
        globs += [family] if len(members) > 1 and covered == set(members) else members
    return globs


def rule_for(explanation: Explanation, globs: Sequence[str]) -> str | None:
    tables = [
        _table("transforms", _fields(transform, glob))
        for glob in globs
        for transform in explanation.transforms
    ]
    if (error := explanation.cast_error) is not None:
        bound = {"rel_l2": float(round_up(error))} if error else {}
        tables += [_table("rules", {"match": g, "allow_cast": True, **bound}) for g in globs]
    return (_ONLY_NUMBERS if explanation.transforms else "") + "\n".join(tables) or None


def renames_for(moves: Mapping[str, str]) -> str:
    """Renames apply one after another, so a mark keeps a new name from being renamed again."""
    steps = [(f"^{re.escape(old)}$", _literal(new) + _MOVED) for old, new in moves.items()]
    steps.append((f"{re.escape(_MOVED)}$", ""))
    return _ONLY_NUMBERS + "\n".join(
        _table("renames", {"side": "candidate", "pattern": pattern, "to": to})
        for pattern, to in steps
    )


def _literal(name: str) -> str:
    return name.replace("\\", r"\\")


def _fields(transform: Transform, glob: str) -> dict[str, object]:
    fields: dict[str, object] = {"match": glob}
    for field in msgspec.structs.fields(transform)[1:]:
        value = getattr(transform, field.name)
        if field.name in ("split", "concatenate"):
            value = tuple(glob + part.removeprefix("*") for part in value)
        if value != field.default:
            fields[field.name] = value
    return fields


def _table(name: str, fields: Mapping[str, object]) -> str:
    return "".join(f"{line}\n" for line in (f"[[{name}]]", *_lines(fields)))


def _lines(fields: Mapping[str, object]) -> Iterator[str]:
    """JSON's strings, numbers and lists are also TOML's."""
    for key, value in fields.items():
        is_regex = key == "pattern" and str(value).isprintable() and "'" not in str(value)
        yield (
            f"{key} = '{value}'" if is_regex else f"{key} = {json.dumps(value, ensure_ascii=False)}"
        )
