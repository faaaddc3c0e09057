"""The JSON Schemas that ship with the package."""

import json
from pathlib import Path
from typing import Any

from parity_cli.model.errors import UsageError, suggest

_FOLDER = Path(__file__).parent.parent / "schemas"


def schema_names() -> list[str]:
    return sorted(file.name.removesuffix(".schema.json") for file in _FOLDER.glob("*.schema.json"))


def schema(name: str) -> dict[str, Any]:
    """The JSON Schema of a report, a policy or an evidence file."""
    if name not in schema_names():
        raise UsageError(f"There is no schema {name!r}. {suggest(name, schema_names())}")
    document: dict[str, Any] = json.loads((_FOLDER / f"{name}.schema.json").read_bytes())
    return document
