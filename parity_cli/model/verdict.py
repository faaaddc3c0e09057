"""The three answers, and how they combine."""

from collections.abc import Iterable
from enum import StrEnum

EXIT_USAGE = 2
EXIT_BUG = 4


class Verdict(StrEnum):
    """PASS: compared and agrees. FAIL: a difference was shown. BLOCKED: cannot be settled."""

    PASS = "PASS"
    FAIL = "FAIL"
    BLOCKED = "BLOCKED"

    @property
    def exit_code(self) -> int:
        return {"PASS": 0, "FAIL": 1, "BLOCKED": 3}[self]

    @property
    def severity(self) -> int:
        return {"PASS": 0, "BLOCKED": 1, "FAIL": 2}[self]


def combine(verdicts: Iterable[Verdict]) -> Verdict:
    """FAIL outranks BLOCKED, which outranks PASS. No verdict at all is BLOCKED."""
    return max(verdicts, key=lambda verdict: verdict.severity, default=Verdict.BLOCKED)
