"""The questions that parity asks of a store, and why one goes unanswered."""

import re
from typing import Literal, NamedTuple, Protocol

from parity_cli.model.urls import Url

WEB_SCHEMES = ("http", "https")


class Entry(NamedTuple):
    exists: bool
    size: int | None = None  # of a file
    version: object = None  # differs after any write, where the store tells


ABSENT = Entry(False)
FOLDER = Entry(True)


class Driver(Protocol):
    """Methods raise whatever their library does."""

    lists_everything: bool  # so that a name missing from a listing does not exist

    def entry(self, url: Url) -> Entry: ...

    def listing(self, url: Url) -> dict[str, Entry | None]:
        """By name; None where the listing does not say what the name is."""

    def read(self, url: Url, offset: int, length: int) -> bytes: ...

    def forget(self) -> None:
        """Drop what is cached, so that the store itself gives the next answer."""


class Refusal(Exception):
    """Why a request failed. A library's own words are not used, as they may quote a secret."""

    def __init__(
        self,
        problem: str,
        next_step: str,
        kind: Literal["lasting", "passing", "silence"],
        wait: float | None = None,
    ) -> None:
        super().__init__(problem, next_step, kind)
        self.problem, self.next_step, self.kind = problem, next_step, kind
        self.wait = wait  # the seconds after which the store will answer again


def explain(error: BaseException) -> Refusal:
    if isinstance(error, Refusal):
        return error
    name = type(error).__name__
    status = getattr(error, "status", None) or getattr(error, "code", None)
    status = status or getattr(getattr(error, "response", None), "status_code", None)
    forbidden = type(error) is OSError and str(error).startswith("Forbidden")  # gcsfs, for a 403
    if (
        isinstance(error, PermissionError)
        or status in (401, 403)
        or "Credential" in name
        or forbidden
    ):
        return Refusal("access was refused", "check the credentials for this store", "lasting")
    if isinstance(error, FileNotFoundError) or status == 404:
        return Refusal("it is no longer there", "let its writer finish, and try again", "lasting")
    if isinstance(error, TimeoutError) or "Timeout" in name:
        next_step = "try again, or set PARITY_REMOTE_TIMEOUT to more seconds"
        return Refusal("the server stopped answering", next_step, "silence")
    if status == 429:
        return Refusal(
            "its rate limit was reached", "try again later", "passing", _asked_wait(error)
        )
    if isinstance(status, int):
        return Refusal(f"the server answered with status {status}", "try again later", "passing")
    if isinstance(error, ConnectionError) or "Connect" in name:
        return Refusal(f"no connection ({name})", "check the address and the network", "silence")
    return Refusal(f"the request failed ({name})", "check the address, and try again", "passing")


def _asked_wait(error: BaseException) -> float | None:
    """From `Retry-After: 7`, or the Hub's `RateLimit: "resolvers";r=0;t=7`."""
    headers = getattr(getattr(error, "response", error), "headers", None) or {}
    asked = f"t={headers.get('Retry-After')};{headers.get('RateLimit')}"
    seconds = re.search(r"\bt=(\d{1,9})\b", asked)
    return float(seconds[1]) if seconds else None
