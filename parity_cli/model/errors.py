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


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the closest known word, or else lists them."""
    from difflib import get_close_matches

    choices = sorted(known)
    if close := get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(choices[:20])}."
