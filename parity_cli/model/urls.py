"""URLs, and keeping their credentials out of everything that parity writes."""

import re
from typing import NamedTuple

from parity_cli.model.lazy_regex import lazy_regex

_URL = lazy_regex(
    r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]+)://"
    # A password may hold any character; a port is not one. In hf://, @ names a revision.
    r"(?:(?P<user>[^/:?#]*:(?!\d+(?:[/?]|$))[^@]*(?:@[^/@]*)*?|(?<!hf://)[^/?#]*)@(?![^/]*@))?"
    r"(?P<path>[^?]*)(?:\?(?P<query>.*))?",
    re.DOTALL,
)


class Url(NamedTuple):
    scheme: str
    path: str  # with the host or bucket first
    user: str  # and password
    query: str  # which is where signed URLs carry their signature

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}"

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"


def parse_url(text: str) -> Url | None:
    if not (match := _URL.fullmatch(text)):
        return None
    return Url(match["scheme"].lower(), match["path"], match["user"] or "", match["query"] or "")


def without_credentials(text: str) -> str:
    """`text`, with the user, password and query taken out of each URL in it."""
    return re.sub(r"\b[A-Za-z][\w+.-]{1,20}://[^\s'\"]+", _public, text)


def _public(match: re.Match[str]) -> str:
    return str(parse_url(match[0]) or match[0])
