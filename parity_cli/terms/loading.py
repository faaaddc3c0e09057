"""Reading a policy file. Any fault in it is a usage error that says how to mend it."""

import os
import re
from typing import Any

import msgspec

from parity_cli.model.errors import EvidenceError, UsageError, suggest
from parity_cli.readers.documents import read_document
from parity_cli.readers.stores.locate import Argument, locate
from parity_cli.terms.policy import Policy
from parity_cli.terms.rules import Rule

_MANIFEST_MARKS = ("matrix", "model")
_OWN_KEYS = Policy.__struct_fields__


def default_policy() -> tuple[Policy, str]:
    """`parity.toml`, else `[tool.parity]` in `pyproject.toml`, of the working directory."""
    for name in ("parity.toml", "pyproject.toml"):
        if os.path.lexists(name):
            return read_policy(name, may_be_absent=True)
    return Policy(), "policy"


def read_policy(argument: Argument, *, may_be_absent: bool = False) -> tuple[Policy, str]:
    """The policy, and its file's name for messages."""
    try:
        file = locate(argument, "policy")
        document: Any = read_document(file)
    except EvidenceError as error:
        raise UsageError(f"The policy cannot be read. {error.with_next_step}") from error
    tool = document.get("tool")
    if file.name == "pyproject.toml" or (isinstance(tool, dict) and "parity" in tool):
        document = tool.get("parity") if isinstance(tool, dict) else None
        if document is None and not may_be_absent:
            raise UsageError(f"{file} has no [tool.parity] table. Add one, or name another file.")
    return parse_policy({} if document is None else document, str(file)), str(file)


def parse_policy(document: Any, source: str) -> Policy:
    if not isinstance(document, dict):
        raise UsageError(f"{source}: a policy must be a table of keys.")
    if any(mark in document for mark in _MANIFEST_MARKS):
        document = _from_manifest(document, source)
    document = {key: value for key, value in document.items() if value is not None}
    document.pop("$schema", None)
    try:
        return msgspec.convert(_with_numbers(document), Policy, strict=False)
    except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
        raise UsageError(f"{source}: {_explain(str(error))}") from error


def _from_manifest(manifest: dict[str, Any], source: str) -> dict[str, Any]:
    from difflib import get_close_matches

    for key in map(str, manifest.keys() - set(_OWN_KEYS)):
        # A manifest has keys of its own, so only one that looks like a policy's is a mistake.
        if key in Rule.__struct_fields__ or get_close_matches(key, _OWN_KEYS, cutoff=0.8):
            raise UsageError(f"{source}: unknown key {key!r}. {_suggest_key(key, '')}")
    document = {key: value for key, value in manifest.items() if key in _OWN_KEYS}
    matrix = manifest.get("matrix")
    warmup = matrix.get("performance_warmup_steps") if isinstance(matrix, dict) else None
    performance = document.get("performance") or {}
    if warmup is not None and isinstance(performance, dict):
        document["performance"] = {"warmup_steps": warmup, **performance}
    return document


def _with_numbers(value: Any, *, in_acceptance: bool = False) -> Any:
    """Numeric strings that msgspec does not take, such as ".5" and "+1e-6", as numbers."""
    if isinstance(value, dict):
        return {
            key: _with_numbers(item, in_acceptance=in_acceptance or key == "acceptance")
            for key, item in value.items()
        }
    if in_acceptance and isinstance(value, str):
        try:
            return float(value)
        except ValueError:
            return value
    return value


def _explain(problem: str) -> str:
    problem, _, path = problem.partition(" - at `$")
    path = path.strip(".`")
    where = f" in {path}" if path else ""
    if unknown := re.match(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        return f"unknown key {unknown[1]!r}{where}. {_suggest_key(unknown[1], path)}"
    if invalid := re.match(r"Invalid enum value (.*)", problem, re.DOTALL):
        return f"{path} cannot be {invalid[1]}. {suggest(invalid[1].strip(chr(39)), _words(path))}"
    if re.match(r"Expected `float` [<>]", problem):
        return f"{path} must be a finite number in range ({problem.replace('`', '').lower()})."
    problem = problem.replace("`", "").rstrip(".")
    return f"{path + ': ' if path else ''}{problem}. `parity schema policy` lists every key."


def _members(kind: Any) -> list[Any]:
    """The types that may stand at one place, looking through unions and lists."""
    inner = getattr(kind, "types", None) or [getattr(kind, "item_type", None)]
    return [kind] if inner == [None] else [leaf for item in inner for leaf in _members(item)]


def _fields(kinds: list[Any]) -> list[Any]:
    return [field for kind in kinds for field in getattr(kind, "fields", ())]


def _types_at(path: str) -> list[Any]:
    from msgspec.inspect import type_info

    kinds = [type_info(Policy)]
    for key in re.findall(r"[a-z_]\w*", path):
        named = [field for field in _fields(kinds) if field.encode_name == key]
        kinds = [member for field in named for member in _members(field.type)]
    return kinds


def _words(path: str) -> list[str]:
    return [str(word) for kind in _types_at(path) for word in getattr(kind, "values", ()) if word]


def _suggest_key(key: str, path: str) -> str:
    if not path and key in ("rtol", "atol"):
        return f'Put it in a rule: [[rules]] with match = "*" and {key}, or use --{key}.'
    return suggest(key, [field.encode_name for field in _fields(_types_at(path))])
