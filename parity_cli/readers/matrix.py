"""The files that describe a whole validation output."""

from typing import Any, Literal

from msgspec import Struct

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.readers.json_text import read_json

BASELINE = "baseline"
MANIFEST = "manifest.resolved.yaml"
CASE_LIST = "cases/resolved_cases.json"
RESULTS = "comparison.json"

Tier = Literal["same_topology", "cross_topology"]


class CaseMetadata(Struct, frozen=True):
    acceptance: Tier | None = None
    resume: str | None = None


class CaseRecord(Struct, frozen=True):
    """One case of a validation."""

    name: str
    kind: str = "topology"
    topology: dict[str, Any] | None = None
    metadata: CaseMetadata | None = None


class Launch(Struct, frozen=True):
    """How the processes of one case ended."""

    case: str | CaseRecord
    status: str | None = None
    returncodes: list[int | None] | None = None
    reason: str | None = None

    @property
    def name(self) -> str:
        return self.case if isinstance(self.case, str) else self.case.name


class Results(Struct, frozen=True):
    """Of a validation's own result, only the launches are evidence."""

    cases: list[Launch] = []


class _Preflight(Struct, frozen=True):
    case: CaseRecord


def read_cases(output: Location) -> list[CaseRecord]:
    file = output / CASE_LIST
    if not file.is_file():
        next_step = "give the top folder of a validation; for two runs, use `parity compare`"
        raise EvidenceError(output, f"has no {CASE_LIST}", next_step, code="missing")
    cases = read_json(file, list[CaseRecord])
    seen = set()
    for case in cases:
        if case.name in ("", ".", "..") or any(mark in case.name for mark in "/\\\0"):
            raise EvidenceError(file, f"{case.name!r} is not a folder's name", "restore the file")
        if case.name in seen:
            raise EvidenceError(file, f"lists {case.name!r} twice", "restore the file")
        seen.add(case.name)
    return cases


def case_folders(output: Location) -> list[Location]:
    folders = (output / "cases").children()
    return [folder for folder in folders if not folder.name.startswith(".") and folder.is_dir()]


def case_in(folder: Location) -> CaseRecord | None:
    """What a case says of itself, for when the list of cases is lost."""
    try:
        case = read_json(folder / "preflight.json", _Preflight).case
    except EvidenceError:
        return None
    return case if case.name == folder.name else None


def read_launches(output: Location) -> list[Launch]:
    file = output / RESULTS
    return read_json(file, Results).cases if file.is_file() else []
