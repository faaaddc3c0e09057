"""One reason why a check is not PASS."""

from collections.abc import Iterable
from typing import Any

from parity_cli.model.errors import EvidenceError
from parity_cli.model.place import Moment, Place
from parity_cli.model.verdict import Verdict


class Finding(Place, frozen=True, kw_only=True):
    """A shown difference (FAIL) or something that could not be settled (BLOCKED)."""

    verdict: Verdict
    code: str
    message: str
    file: str | None = None
    line: int | None = None
    # Labelled lines for people, in order: first, worst, limit, passes, cause, next.
    details: dict[str, str] = {}
    # The figures behind those lines, for programs.
    data: dict[str, Any] = {}


def fail(code: str, message: str, **fields: Any) -> Finding:
    return Finding(verdict=Verdict.FAIL, code=code, message=message, **fields)


def blocked(code: str, message: str, next_step: str, **fields: Any) -> Finding:
    details = {**fields.pop("details", {}), "next": next_step}
    return Finding(verdict=Verdict.BLOCKED, code=code, message=message, details=details, **fields)


def unreadable(error: EvidenceError) -> Finding:
    return blocked(error.code, str(error), error.next_step, file=error.file, line=error.line)


def first_failure(findings: Iterable[Finding]) -> Moment | None:
    return min((found.moment for found in findings if found.verdict is Verdict.FAIL), default=None)
