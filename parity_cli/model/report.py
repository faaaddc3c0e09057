"""The result of a comparison. Every output format is rendered from it."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

from parity_cli.model.errors import EvidenceError
from parity_cli.model.exhibits import (
    ConfigDifference,
    CurvePlot,
    ErrorCell,
    Figure,
    OperatorContext,
    TensorRow,
)
from parity_cli.model.finding import Finding, blocked, unreadable
from parity_cli.model.place import Place
from parity_cli.model.verdict import Verdict, combine
from parity_cli.model.version import VERSION

SCHEMA_VERSION = 1
MAX_LISTED_FINDINGS = 100


class NotChecked(Struct, frozen=True):
    name: str
    reason: str


class CheckResult(Struct, frozen=True, kw_only=True):
    """The verdict on one kind of evidence. Build it with `conclude`."""

    name: str
    verdict: Verdict
    compared: int
    unit: str = "items"  # what `compared` counts, in the plural
    gated: bool = True  # False: a note, which has no part in the overall verdict
    findings: list[Finding] = []  # FAILs first, each group in order of time; capped
    findings_total: int = 0
    limits: list[str] = []  # each limit that applied, with where it came from
    notes: list[str] = []
    not_checked: list[NotChecked] = []
    last_agreed: Place | None = None  # the latest agreement before the first FAIL
    curves: list[CurvePlot] = []
    tensors: list[TensorRow] = []
    error_map: list[ErrorCell] = []
    differences: list[ConfigDifference] = []
    figures: list[Figure] = []
    operators: list[OperatorContext] = []
    data: dict[str, Any] = {}

    @property
    def counts_rows(self) -> bool:
        """Whether its places are rows of logs that have no steps."""
        return self.name == "curves" and self.unit == "rows"


def conclude(
    name: str,
    findings: Iterable[Finding],
    *,
    compared: int,
    unlisted: int = 0,
    **fields: Any,
) -> CheckResult:
    """Derive a check's verdict from its findings. Nothing compared is never PASS.

    `unlisted` counts further findings, like those given, that the caller did not build.
    """
    ordered = sorted(findings, key=lambda found: (-found.verdict.severity, found.moment))
    if not ordered and compared <= 0:
        ordered = [
            blocked(
                "nothing_compared",
                "nothing was compared",
                "run `parity inspect` on each side, and check what the policy ignores",
            )
        ]
    listed = ordered[:MAX_LISTED_FINDINGS]
    if listed and listed[-1].verdict != ordered[-1].verdict:
        # A flood of FAILs must not hide that some evidence was also unreadable.
        listed[-1] = next(found for found in ordered if found.verdict == ordered[-1].verdict)
    return CheckResult(
        name=name,
        verdict=combine([Verdict.PASS, *(found.verdict for found in ordered)]),
        compared=compared,
        findings=listed,
        findings_total=len(ordered) + unlisted,
        **fields,
    )


def could_not_read(name: str, error: EvidenceError) -> CheckResult:
    return conclude(name, [unreadable(error)], compared=0)


def joined(parts: Sequence[CheckResult]) -> CheckResult:
    """One result for the parts of one check."""
    if len(parts) == 1:
        return parts[0]
    lists = {
        field: [item for part in parts for item in getattr(part, field)]
        for field in CheckResult.__struct_fields__
        if isinstance(getattr(parts[0], field), list)
    }
    findings = lists.pop("findings")
    return conclude(
        parts[0].name,
        findings,
        compared=sum(part.compared for part in parts),
        unlisted=sum(part.findings_total for part in parts) - len(findings),
        unit=" and ".join(dict.fromkeys(part.unit for part in parts if part.compared)) or "items",
        last_agreed=parts[0].last_agreed,
        data={key: value for part in parts for key, value in part.data.items()},
        **lists,
    )


class Divergence(Place, frozen=True, kw_only=True):
    """The earliest difference across all evidence."""

    check: str
    message: str
    last_agreed: Place | None = None
    suspect: str | None = None  # the module to look into, where it is not the one that differs
    consequences: int = 0  # later differences
    record_next: str | None = None  # what to record where the evidence is too coarse


class Cause(Struct, frozen=True, kw_only=True):
    """An explanation that was tested against the data. It never changes a verdict."""

    code: str
    name: str | None
    message: str
    step: int | None = None
    data: dict[str, Any] = {}
    rule: str | None = None  # policy TOML that would make the tensors match


class Report(Struct, frozen=True, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    verdict: Verdict
    parity_version: str = VERSION
    command: str = ""  # a shell command that reproduces this report
    baseline: str = ""
    candidate: str = ""
    topology: str | None = None
    topology_source: str | None = None
    policy_source: str | None = None
    policy: dict[str, Any] = {}
    checks: list[CheckResult] = []
    not_checked: list[NotChecked] = []
    notes: list[str] = []
    first_divergence: Divergence | None = None
    causes: list[Cause] = []
    cases: list["Case"] = []  # of compare-matrix, and of two folders of runs

    @property
    def exit_code(self) -> int:
        return self.verdict.exit_code

    @property
    def passed(self) -> bool:
        return self.verdict is Verdict.PASS

    def __bool__(self) -> bool:
        """So that `assert compare(...)` cannot be green on a FAIL."""
        return self.passed

    @property
    def findings(self) -> list[Finding]:
        return [finding for check in self.checks for finding in check.findings]

    def check(self, name: str) -> CheckResult:
        """The result of the check with that name."""
        return {check.name: check for check in self.checks}[name]


class Case(Struct, frozen=True, kw_only=True):
    """One case of a validation output, or one run of a folder, compared with its baseline."""

    name: str
    kind: str
    report: Report
