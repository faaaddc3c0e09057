"""Reading and writing map files, and the known layouts, which are such files."""

import json
from functools import cache
from pathlib import Path

import msgspec

from parity_cli.model.errors import EvidenceError, UsageError, refuse_newer, suggest
from parity_cli.readers.documents import read_document
from parity_cli.readers.stores.locate import locate
from parity_cli.terms.maps.rules import Map

VERSION = 1
AUTO, CONTENT = "auto", "content"
_LAYOUTS = Path(__file__).with_name("layouts")


@cache
def layout_files() -> dict[str, Path]:
    return {file.stem: file for file in sorted(_LAYOUTS.glob("*.toml"))}


@cache
def layout(name: str) -> Map:
    return _read(str(layout_files()[name]))


def maps_named(choice: str) -> dict[str, Map]:
    """Known layouts, with commas between them, or a file and the layouts that it uses."""
    names = choice.split(",")
    if all(name in layout_files() for name in names):
        return {name: layout(name) for name in names}
    if not any(mark in choice for mark in "./") and not Path(choice).exists():
        known = suggest(choice, [AUTO, CONTENT, *layout_files()])
        raise UsageError(f"--map does not know {choice!r}, and no file has that name. {known}")
    found = _read(choice)
    for name in found.use:
        if name not in layout_files():
            raise UsageError(
                f"{choice}: use names no layout {name!r}. {suggest(name, layout_files())}"
            )
    return {str(locate(choice, "map")): found} | {name: layout(name) for name in found.use}


def _read(argument: str) -> Map:
    try:
        file = locate(argument, "map")
        document = read_document(file)
        refuse_newer(file, "a map", document.get("version"), VERSION)
        return msgspec.convert(document, Map)
    except EvidenceError as error:
        raise UsageError(f"The map cannot be read. {error.with_next_step}") from error
    except msgspec.ValidationError as error:
        problem = str(error).replace("`", "").replace(" - at $.", " in ")
        raise UsageError(f"{file}: {problem}. `parity map` writes a map to start from.") from error


def as_toml(found: Map) -> str:
    """One rule to a line."""
    document = {"version": VERSION, **msgspec.to_builtins(found)}
    rules = [{"from": rule["from"], "to": rule["to"], **rule} for rule in document.pop("rules", ())]
    lines = [f"{key} = {_value(value)}" for key, value in document.items()]
    if rules:
        lines += ["rules = [", *(f"  {_value(rule)}," for rule in rules), "]"]
    return "\n".join(lines) + "\n"


def _value(value: object) -> str:
    """JSON's strings, numbers and booleans are also TOML's."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_value(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_value, value))}]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
