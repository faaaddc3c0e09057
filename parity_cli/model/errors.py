"""The two expected errors. Any other exception is a bug in parity."""

from collections.abc import Iterable


class UsageError(ValueError):
    """A bad flag, policy or argument. Nothing was compared."""


class EvidenceError(Exception):
    """Evidence is missing, damaged or over a limit. It becomes a BLOCKED finding."""

    def __init__(
        self,
        file: object,
        problem: str,
        next_step: str,
        *,
        code: str = "damaged",
        line: int | None = None,
    ) -> None:
        super().__init__(str(file), problem, next_step)
        self.file = str(file)
        self.problem = problem
        self.next_step = next_step
        self.code = code
        self.line = line

    def __str__(self) -> str:
        place = self.file if self.line is None else f"{self.file}, line {self.line}"
        return f"{place}: {self.problem}"

    @property
    def with_next_step(self) -> str:
        return f"{self}. Next: {self.next_step}."


def newer_version(file: object, kind: str, version: object, known: object) -> EvidenceError:
    problem = f"is {kind} of version {version}, newer than the {known} that this parity reads"
    return EvidenceError(file, problem, "upgrade parity", code="newer_version")


def refuse_newer(file: object, kind: str, version: object, known: int) -> None:
    """A version that is no number is damage, which validating the file reports."""
    if isinstance(version, int) and version > known:
        raise newer_version(file, kind, version, known)


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the closest known word, or else lists them."""
    from difflib import get_close_matches

    choices = sorted(known)
    if close := get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(choices[:20])}."
