"""Nested documents in JSON, YAML 1.2 or TOML, known by their content."""

from contextlib import suppress
from typing import Any, Literal

from parity_cli.model.errors import EvidenceError
from parity_cli.model.lazy_regex import lazy_regex
from parity_cli.model.source import Location
from parity_cli.readers import limits
from parity_cli.readers.damage import MEND, two_values
from parity_cli.readers.json_text import parse_json
from parity_cli.readers.text import read_text

_TOML_LINE = lazy_regex(r"""\[.*\]\s*(#.*)?$|[\w."' -]+=""")


def read_document(file: Location) -> dict[str, Any]:
    return parse_document(read_text(file, limits.CONFIG_BYTES), file)


def parse_document(text: str, file: Location) -> dict[str, Any]:
    """A table of keys. A key that is given two different values is refused as ambiguous."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    parsers = {"JSON": _parse_json, "TOML": _parse_toml, "YAML": _parse_yaml}
    try:
        document = parsers[document_format(text, file)](text, file)
    except RecursionError as error:
        raise limits.NESTING.exceeded(file) from error
    if document is None:
        return {}
    if not isinstance(document, dict):
        raise EvidenceError(
            file,
            "does not hold a table of keys",
            "give a file in JSON, YAML or TOML with keys at its top",
            code="unknown_format",
        )
    return document


def document_format(text: str, file: Location) -> Literal["JSON", "TOML", "YAML"]:
    name = file.name.lower().removesuffix(".gz")
    lines = (line.strip() for line in text.splitlines())
    first = next((line for line in lines if line and not line.startswith("#")), "")
    if first.startswith("{") or (name.endswith(".json") and first[:1] in ("", "[", "/")):
        return "YAML" if name.endswith((".yaml", ".yml")) else "JSON"
    if _TOML_LINE.match(first) or (name.endswith(".toml") and ":" not in first):
        return "TOML"
    return "YAML"


def _parse_json(text: str, file: Location) -> Any:
    def unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in pairs:
            earlier = table.setdefault(key, value)
            if earlier is not value and earlier != value:
                raise two_values(file, key)
        return table

    return parse_json(text, file, object_pairs_hook=unambiguous)


def _parse_yaml(text: str, file: Location) -> Any:
    from parity_cli.readers.yaml_text import parse_yaml

    if text.startswith("{"):  # YAML would read the bare NaN of JSON as a string
        with suppress(EvidenceError):
            return _parse_json(text, file)
    return parse_yaml(text, file)


def _parse_toml(text: str, file: Location) -> Any:
    import tomllib

    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise EvidenceError(file, f"not valid TOML: {error}", MEND) from error
