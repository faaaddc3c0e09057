"""HTTP, through fsspec's session.

Its own methods do not serve: they report any failure as a missing file, and take a whole
file for the range that was asked.
"""

import asyncio
import html
import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast
from urllib.parse import quote, unquote, urljoin, urlsplit

import aiohttp
from fsspec.asyn import sync
from fsspec.implementations.http import HTTPFileSystem

from parity_cli.model.urls import Url
from parity_cli.readers import limits
from parity_cli.readers.stores.drivers import ABSENT, FOLDER, Entry, Refusal

Result = TypeVar("Result")
_LINK = re.compile(r"""<a\s[^<>]*?href=["']([^"'<>]+)""", re.IGNORECASE)
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")


class WebDriver:
    lists_everything = False  # index pages hide names such as `.metadata`

    def __init__(self, timeout: float) -> None:
        self._files = HTTPFileSystem(skip_instance_cache=True, encoded=True)
        self._timeout = aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout)
        self._whole_files: dict[Url, bytes] = {}  # from a server that cannot send ranges
        self._one_at_a_time = asyncio.Lock()

    def entry(self, url: Url) -> Entry:
        async def examine(response: Any) -> Entry:
            if response.status in (404, 410):
                return ABSENT
            if response.status == 416:
                return Entry(True, 0)
            response.raise_for_status()
            if response.url.path.endswith("/") and response.content_type == "text/html":
                return FOLDER
            version = response.headers.get("ETag") or response.headers.get("Last-Modified")
            if response.status == 206:
                await response.read()  # so that the connection is kept
                return Entry(True, _range_of(response)[1], version)
            if response.content_length is None:
                return Entry(True, len(await self._whole(url, response)), version)
            return Entry(True, response.content_length, version)

        # Not HEAD, which a signed URL does not permit.
        return self._get(url, "bytes=0-0", examine)

    def listing(self, url: Url) -> dict[str, Entry | None]:
        async def links(response: Any) -> dict[str, Entry | None]:
            response.raise_for_status()
            page = (await _body(response, limits.HEADER_BYTES.most)).decode(errors="replace")
            here = str(response.url)
            targets = (urlsplit(urljoin(here, html.unescape(a))) for a in _LINK.findall(page))
            paths = (unquote(target.path).rstrip("/").rpartition("/") for target in targets)
            own = unquote(urlsplit(here).path).rstrip("/")
            return {name: None for folder, _, name in paths if folder == own and name}

        return self._get(url._replace(path=f"{url.path}/"), None, links)

    def read(self, url: Url, offset: int, length: int) -> bytes:
        async def content(response: Any) -> bytes:
            if response.status == 416:
                return b""
            response.raise_for_status()
            if response.status != 206:
                return (await self._whole(url, response))[offset : offset + length]
            if _range_of(response)[0] != offset:
                raise _no_ranges("sent another range than was asked for")
            return await _body(response, length)

        if url in self._whole_files:
            return self._whole_files[url][offset : offset + length]
        return self._get(url, f"bytes={offset}-{offset + length - 1}", content)

    def forget(self) -> None:
        pass  # a file that was fetched whole is no mixture, and diagnosis reads it again

    async def _whole(self, url: Url, response: Any) -> bytes:
        async with self._one_at_a_time:
            if url not in self._whole_files:
                limit = limits.UNRANGED_BYTES
                room = limit.most - sum(map(len, self._whole_files.values()))
                if (response.content_length or 0) > room:
                    raise _no_ranges(f"sends no ranges, and this is over the limit on {limit.name}")
                self._whole_files[url] = await _body(response, room)
        return self._whole_files[url]

    def _get(self, url: Url, span: str | None, use: Callable[[Any], Awaitable[Result]]) -> Result:
        host, slash, path = url.path.partition("/")
        # What the user typed may be escaped already, or not.
        path = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", quote(path, safe="/%!$&'()*+,;=:@"))
        user = f"{url.user.replace('/', '%2F')}@" if url.user else ""
        address = f"{url.scheme}://{user}{host}{slash}{path}{'?' if url.query else ''}{url.query}"
        options: dict[str, Any] = dict(self._files.kwargs, timeout=self._timeout)
        headers = options.pop("headers", {}) | {"Accept-Encoding": "identity"}
        if span:
            headers["Range"] = span

        async def request() -> Result:
            session = await self._files.set_session()
            target = self._files.encode_url(address)
            async with session.get(target, headers=headers, **options) as response:
                return await use(response)

        return cast(Result, sync(self._files.loop, request))


def _no_ranges(fault: str) -> Refusal:
    next_step = "use a server that answers range requests, or download the file"
    return Refusal(f"the server {fault}", next_step, "lasting")


def _range_of(response: Any) -> tuple[int, int]:
    """Where the answer starts, and the size of the whole file."""
    if not (match := _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))):
        raise _no_ranges("did not say which range it sent")
    return int(match[1]), int(match[2])


async def _body(response: Any, most: int) -> bytes:
    blocks, length = [], 0
    async for block in response.content.iter_any():
        blocks.append(block)
        if (length := length + len(block)) > most:
            raise _no_ranges(f"sent more than {most:,} bytes")
    return b"".join(blocks)
