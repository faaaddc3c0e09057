"""Damage that any format can have, worded once."""

from parity_cli.model.errors import EvidenceError

RESTORE = "restore the file, or let its writer finish"
MEND = "mend the file at that place, or restore it"


def empty_file(file: object) -> EvidenceError:
    return EvidenceError(file, "the file is empty", RESTORE, code="empty")


def truncated(file: object, problem: str) -> EvidenceError:
    next_step = "wait for its writer to finish, or copy it again"
    return EvidenceError(file, problem, next_step, code="truncated")


def ended_early(source: object, end: int) -> EvidenceError:
    problem = f"the file ends before byte {end:,}; it is truncated, or shrank while being read"
    return truncated(source, problem)


def two_values(file: object, key: str, line: int | None = None) -> EvidenceError:
    return EvidenceError(file, f"the key {key!r} has two values", "remove one of them", line=line)
