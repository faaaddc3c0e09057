"""Evidence behind a URL, read by range and never copied.

Only a store's own answer that nothing is there counts as absence. Any other failure is an
EvidenceError, so that evidence which could not be reached is never skipped.
"""

import io
import math
import os
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, BinaryIO, TypeVar
from urllib.parse import quote, unquote

from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.model.source import Location
from parity_cli.model.urls import Url
from parity_cli.readers.damage import ended_early
from parity_cli.readers.stores.connecting import connect
from parity_cli.readers.stores.drivers import (
    ABSENT,
    FOLDER,
    WEB_SCHEMES,
    Driver,
    Entry,
    Refusal,
    explain,
)
from parity_cli.readers.stores.recent import RecentRanges
from parity_cli.readers.stores.stream import SourceStream
from parity_cli.readers.stores.threads import concurrently
from parity_cli.readers.stores.watch import Reading, Stamp, changed

Result = TypeVar("Result")
TIMEOUT_VARIABLE = "PARITY_REMOTE_TIMEOUT"
ATTEMPTS = 3
_DEFAULT_TIMEOUT = 10.0
_FIRST_PAUSE = 0.25
_LONGEST_WAIT = 600.0  # in all, for one request; the Hub counts in windows of five minutes
_CONCURRENCY = 16
_SLOWEST_BYTES_PER_TIMEOUT = 1 << 20
# First bytes are asked for several times while a file's format is told.
_HEAD_BYTES = 512
_STREAM_BUFFER_BYTES = 1 << 18
_RECENT_BYTES = 32 << 20
_SAMPLES, _SAMPLE_BYTES = 16, 1 << 16


def _timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE) or str(_DEFAULT_TIMEOUT)
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise UsageError(f"{TIMEOUT_VARIABLE} must be a positive number of seconds, not {text!r}.")


def _within(seconds: float, work: Callable[[], Result]) -> Result:
    """Not every driver has a timeout, and a stuck one must not keep the process alive."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome.result(seconds)


def _stamp(entry: Entry) -> Stamp:
    return Stamp(entry.size or 0, entry.version, entry.exists)


class Store:
    """One connection, with what it has learnt. It lives as long as one comparison."""

    def __init__(self, root: Url, timeout: float, key: str, recent_bytes: int) -> None:
        self._arguments = (root, timeout, key)
        self._timeout = timeout
        self._driver: Driver = connect(root, timeout)
        self.failures: dict[Url, EvidenceError] = {}
        self._silent: Refusal | None = None
        self._entries: dict[Url, Entry] = {}
        self._listings: dict[Url, dict[str, Entry | None]] = {}
        self._heads: dict[Url, bytes] = {}
        self._recent = RecentRanges(recent_bytes)
        self.root = root
        self.readings: dict[Url, Reading] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _store_of_worker, self._arguments

    def entry(self, url: Url) -> Entry:
        if url not in self._entries:
            folder, _, name = url.path.rpartition("/")
            listing = self._listings.get(url._replace(path=folder))
            known = None
            if listing is not None and self._driver.lists_everything:
                known = listing.get(name, ABSENT)
            self._entries[url] = known or self._ask(url, lambda: self._driver.entry(url))
        return self._entries[url]

    def listing(self, url: Url) -> dict[str, Entry | None]:
        if url not in self._listings:
            self._listings[url] = self._ask(url, lambda: self._driver.listing(url))
        return self._listings[url]

    def read(self, url: Url, offset: int, length: int, size: int) -> bytes:
        if offset + length > _HEAD_BYTES:
            if (content := self._recent.find(url, offset, length)) is None:
                content = self._fetch(url, offset, length)
                self._recent.keep(url, offset, content)
            return content
        if url not in self._heads:
            self._heads[url] = self._fetch(url, 0, min(size, _HEAD_BYTES))
        return self._heads[url][offset : offset + length]

    def _fetch(self, url: Url, offset: int, length: int) -> bytes:
        content = self._request(url, offset, length)
        if url in self._entries:  # a worker has asked for none, and leaves this to its client
            self.reading(url).took(offset, content)
        if len(content) != length:
            raise ended_early(url, offset + length)
        return content

    def _request(self, url: Url, offset: int, length: int) -> bytes:
        return self._ask(url, lambda: self._driver.read(url, offset, length), length)

    def reading(self, url: Url) -> Reading:
        return self.readings.setdefault(url, Reading(_stamp(self.entry(url))))

    def lend(self, url: Url) -> None:
        """A worker's reads are not seen here, so samples stand for them if no version does."""
        reading = self.reading(url)
        if reading.stamp.written is None and not reading.lent:
            size = reading.stamp.size
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                self._fetch(url, offset, min(_SAMPLE_BYTES, size - offset))
        reading.lent = True

    def note_changes(self, urls: list[Url]) -> None:
        """Ask the store about these files again, and count those that changed as failures."""

        def check(url: Url) -> None:
            with suppress(EvidenceError):  # which is among the failures already
                now = _stamp(self._ask(url, lambda: self._driver.entry(url)))
                if not self.readings[url].still_holds(now, partial(self._request, url)):
                    self.failures[url] = changed(url)

        if urls:
            self._driver.forget()
            concurrently(check, urls, _CONCURRENCY)

    def _ask(self, url: Url, request: Callable[[], Result], length: int = 0) -> Result:
        deadline = self._timeout * (2 + length // _SLOWEST_BYTES_PER_TIMEOUT)
        attempt, patience = 0, _LONGEST_WAIT
        # A store that has fallen silent is not waited for again, request after request.
        while (refusal := self._silent) is None:
            try:
                return _within(deadline, request)
            except Exception as error:
                refusal = explain(error)
            if refusal.wait and refusal.wait <= patience:
                patience -= refusal.wait
                time.sleep(refusal.wait)
            elif refusal.kind == "lasting" or refusal.wait or (attempt := attempt + 1) == ATTEMPTS:
                self._silent = refusal if refusal.kind == "silence" else self._silent
                break
            else:
                time.sleep(min(_FIRST_PAUSE, self._timeout / 10) * 4 ** (attempt - 1))
        problem = f"cannot be read: {refusal.problem}"
        self.failures[url] = EvidenceError(url, problem, refusal.next_step, code="unreadable")
        raise self.failures[url]


@lru_cache(maxsize=16)
def _store_of_worker(root: Url, timeout: float, key: str) -> Store:
    """The pieces sent to one worker process share a connection there."""
    return Store(root, timeout, key, recent_bytes=0)


@dataclass(frozen=True)
class RemoteLocation(Location):
    url: Url
    store: Store = field(compare=False, repr=False)
    # Travels with the location, so that a worker need not ask.
    known_size: int | None = field(default=None, compare=False)

    @classmethod
    def at(cls, url: Url) -> "RemoteLocation":
        url = url._replace(path=url.path.rstrip("/"))
        return cls(url, Store(url, _timeout(), uuid.uuid4().hex, _RECENT_BYTES))

    def __reduce__(self) -> tuple[Any, ...]:
        if self.known_size is None and self.is_file():
            self.store.lend(self.url)
        return type(self), (self.url, self.store, self.size() if self.is_file() else None)

    def __str__(self) -> str:
        return str(self.url)

    @property
    def concurrency(self) -> int:
        return _CONCURRENCY

    @property
    def name(self) -> str:
        name = self.url.path.rpartition("/")[2]
        return unquote(name) if self.url.scheme in WEB_SCHEMES else name

    @property
    def parent(self) -> Location:
        return self._at(self.url.path.rpartition("/")[0] or self.url.path)

    def __truediv__(self, relative: str) -> Location:
        relative = quote(relative) if self.url.scheme in WEB_SCHEMES else relative
        parts = [part for part in relative.split("/") if part not in ("", ".")]
        return self._at("/".join([self.url.path, *parts]))

    def _at(self, path: str) -> Location:
        return RemoteLocation(self.url._replace(path=path), self.store)

    def is_dir(self) -> bool:
        return self.known_size is None and self.store.entry(self.url) == FOLDER

    def is_file(self) -> bool:
        return self.known_size is not None or self.store.entry(self.url).size is not None

    def children(self) -> list[Location]:
        names = self.store.listing(self.url) if self.is_dir() else {}
        return [self / name for name in sorted(names)]

    def size(self) -> int:
        size = self.store.entry(self.url).size if self.known_size is None else self.known_size
        if size is None:
            raise EvidenceError(self, "does not exist", "upload it again", code="missing")
        return size

    def failures(self) -> list[EvidenceError]:
        def is_below(url: Url) -> bool:
            return f"{url.path}/".startswith(f"{self.url.path}/")

        # An argument also answers for the neighbours that were read, such as an index's shards.
        read = {
            url for url in list(self.store.readings) if is_below(url) or self.url == self.store.root
        }
        self.store.note_changes(list(read - self.store.failures.keys()))
        failures = list(self.store.failures.items())
        return [error for url, error in failures if is_below(url) or url in read]

    def open(self) -> BinaryIO:
        return io.BufferedReader(SourceStream(self), _STREAM_BUFFER_BYTES)

    def read(self, offset: int, length: int) -> bytes:
        size = self.size()
        if offset < 0 or length < 0 or offset + length > size:
            raise ended_early(self, offset + length)
        return self.store.read(self.url, offset, length, size) if length else b""
