"""The file of frozen gates. Like a policy, any fault in it is a usage error."""

from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from parity_cli.model.errors import EvidenceError, UsageError, newer_version
from parity_cli.model.source import Location
from parity_cli.model.strict_json import dumps
from parity_cli.readers.documents import read_document
from parity_cli.terms.gates import Gate

Record = TypeVar("Record")
GATE_FILE_VERSION = 1
_NOTE = "Frozen by parity. Tests may tighten a gate; loosening one takes an edit of this file."


class FrozenGate(Gate, frozen=True):
    value_at_freeze: float | None = None
    frozen_at: str | None = None

    @property
    def gate(self) -> Gate:
        return Gate(**self.fields())


class GateFile(Struct, frozen=True, kw_only=True):
    version: int = GATE_FILE_VERSION
    note: str = _NOTE
    gates: dict[str, FrozenGate]

    @property
    def by_name(self) -> dict[str, Gate]:
        return {name: frozen.gate for name, frozen in self.gates.items()}


def read_gate_file(file: Location) -> GateFile:
    try:
        document = read_document(file)
    except EvidenceError as error:
        raise UsageError(f"The gates cannot be read. {error.with_next_step}") from error
    return parse_gate_file(document, str(file))


def parse_gate_file(document: dict[str, Any], source: str) -> GateFile:
    version, gates = document.get("version"), document.get("gates")
    if isinstance(version, int) and version > GATE_FILE_VERSION:
        raise UsageError(
            newer_version(source, "a gate file", version, GATE_FILE_VERSION).with_next_step
        )
    parsed = {
        name: _convert(gate, FrozenGate, f"{source}, gate {name!r}")
        for name, gate in (gates.items() if isinstance(gates, dict) else ())
    }
    rest = document | {"gates": {}} if parsed else document
    return msgspec.structs.replace(_convert(rest, GateFile, source), gates=parsed)


def _convert(value: object, kind: type[Record], where: str) -> Record:
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
        problem = str(error).rstrip(".")
        raise UsageError(f"{where}: {problem}. `parity schema gates` has the format.") from error


def gate_file_text(content: GateFile) -> bytes:
    gates = {
        name: gate.fields() | {"value_at_freeze": gate.value_at_freeze, "frozen_at": gate.frozen_at}
        for name, gate in sorted(content.gates.items())
    }
    return dumps({"version": GATE_FILE_VERSION, "note": content.note, "gates": gates})
