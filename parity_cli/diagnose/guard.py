"""A verdict outlives any fault in its explanation, and the report says that there was one."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from parity_cli.model.debug import is_debugging
from parity_cli.model.errors import EvidenceError
from parity_cli.model.urls import without_credentials

_NOTES: ContextVar[dict[type, str]] = ContextVar("notes")


@contextmanager
def noting_faults(notes: list[str]) -> Iterator[None]:
    """Surrounds a whole diagnosis, and adds one note for each kind of fault in it."""
    token = _NOTES.set({})
    try:
        with optional():
            yield
        notes += map(without_credentials, _NOTES.get().values())
    finally:
        _NOTES.reset(token)


@contextmanager
def optional() -> Iterator[None]:
    """Give up on this part of the diagnosis if it raises. The rest goes on."""
    try:
        yield
    except Exception as error:
        if isinstance(error, EvidenceError):
            why = f"{error}. Next: {error.next_step}"
        elif isinstance(error, MemoryError):
            why = "there was not enough memory"
        elif is_debugging():
            raise
        else:
            why = f"{type(error).__name__}: {error}. Run again with --debug for the traceback"
        note = f"the diagnosis is incomplete, and the verdict stands: {why}"
        _NOTES.get().setdefault(type(error), note)
