"""The driver for a URL: HTTP's own, or that of an fsspec file system."""

import threading
from typing import Any
from urllib.parse import unquote, urlsplit

from parity_cli.model.errors import UsageError
from parity_cli.model.urls import Url
from parity_cli.readers.stores.drivers import ABSENT, FOLDER, WEB_SCHEMES, Driver, Entry, Refusal

_VERSION_KEYS = ("ETag", "generation", "etag", "blob_id", "mtime")  # S3, Google, Azure, the Hub
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "hf": "hf"}


def connect(root: Url, timeout: float) -> Driver:
    try:
        if root.scheme in WEB_SCHEMES:
            from parity_cli.readers.stores.web import WebDriver

            return WebDriver(timeout)
        return (HubDriver if root.scheme == "hf" else FileSystemDriver)(root, timeout)
    except ImportError as error:
        extra = _EXTRAS.get(root.scheme, "remote")
        also = "" if root.scheme in (*_EXTRAS, *WEB_SCHEMES) else ", and its fsspec driver"
        raise UsageError(
            f"Reading {root.scheme}:// needs an extra: pip install 'parity-cli[{extra}]'{also}."
        ) from error


class FileSystemDriver:
    lists_everything = True

    def __init__(self, root: Url, timeout: float) -> None:
        import fsspec

        try:
            self._make = fsspec.get_filesystem_class(root.scheme)
        except ValueError as error:
            raise UsageError(
                f"{root.scheme}:// is not a known kind of URL. Use s3, gs, hf, http or https."
            ) from error
        self._root, self._timeout = root, timeout
        self._made: Any = None

    @property
    def _files(self) -> Any:
        """Made on first use, since that may already need the network."""
        if self._made is None:
            self._made = self._make(skip_instance_cache=True, **self._options())
            if _EXTRAS.get(self._root.scheme) == "s3":
                self._made.retries = 1
        return self._made

    def _options(self) -> dict[str, Any]:
        import fsspec.config

        scheme = self._root.scheme
        user, _, password = map(unquote, self._root.user.partition(":"))
        if _EXTRAS.get(scheme) == "s3":
            # Retries are counted in one place, by the caller.
            config = {
                "connect_timeout": self._timeout,
                "read_timeout": self._timeout,
                "retries": {"total_max_attempts": 1},
                "max_pool_connections": 64,
                **fsspec.config.conf.get("s3", {}).get("config_kwargs", {}),
            }
            return {"config_kwargs": config} | ({"key": user, "secret": password} if user else {})
        return {"token": password} if scheme == "hf" and password else {}

    def entry(self, url: Url) -> Entry:
        try:
            return _entry(self._files.info(str(url)))
        except FileNotFoundError:
            return ABSENT

    def listing(self, url: Url) -> dict[str, Entry | None]:
        own = self._files._strip_protocol(str(url)).rstrip("/")
        found = {info["name"].rstrip("/"): info for info in self._files.ls(str(url), detail=True)}
        # Some tools leave an empty object that is named like the folder.
        return {
            path.rpartition("/")[2]: _entry(info) for path, info in found.items() if path != own
        }

    def read(self, url: Url, offset: int, length: int) -> bytes:
        end = offset + length
        return bytes(self._files.cat_file(str(url), start=offset, end=end))

    def forget(self) -> None:
        self._files.invalidate_cache()


class HubDriver(FileSystemDriver):
    """The Hub counts each resolving of a file against its rate limit, so ranges skip that."""

    def __init__(self, root: Url, timeout: float) -> None:
        super().__init__(root, timeout)
        self._resolved: dict[Url, str] = {}
        self._locks: dict[Url, threading.Lock] = {}

    def read(self, url: Url, offset: int, length: int) -> bytes:
        with self._locks.setdefault(url, threading.Lock()):
            if (address := self._resolved.get(url)) is None:
                response = self._get(self._files.url(str(url)), offset, length)
                response.raise_for_status()
                self._resolved[url] = str(response.url)
                return bytes(response.content)
        response = self._get(address, offset, length)
        if response.status_code in (401, 403):  # its signature has expired
            if self._resolved.get(url) == address:
                self._resolved.pop(url, None)
            raise Refusal("access was refused", "check the credentials for this store", "passing")
        response.raise_for_status()
        return bytes(response.content)

    def _get(self, address: str, offset: int, length: int) -> Any:
        from huggingface_hub.utils import build_hf_headers, get_session

        headers = {"Range": f"bytes={offset}-{offset + length - 1}", "Accept-Encoding": "identity"}
        if (
            urlsplit(address)[:2] == urlsplit(self._files.endpoint)[:2]
        ):  # no other host gets the token
            headers |= build_hf_headers(token=self._files.token)
        return get_session().get(address, headers=headers, timeout=self._timeout)


def _entry(info: dict[str, Any]) -> Entry:
    if info["type"] == "directory":
        return FOLDER
    return Entry(True, int(info["size"]), next(filter(None, map(info.get, _VERSION_KEYS)), None))
