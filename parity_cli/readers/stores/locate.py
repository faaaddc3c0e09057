"""From a command-line argument to a Location."""

import os
import sys
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote

from parity_cli.model.errors import UsageError
from parity_cli.model.source import Location
from parity_cli.model.urls import Url, parse_url, without_credentials
from parity_cli.readers.limits import DOCUMENT_BYTES
from parity_cli.readers.stores.local import LocalLocation, MemoryLocation

Argument = str | os.PathLike[str] | Location


def _drain(label: str, stream: BinaryIO) -> Location:
    content = bytearray()
    while block := stream.read(1 << 20):
        content += block
        DOCUMENT_BYTES.enforce(len(content), label)
    return MemoryLocation(label, bytes(content))


def _locate_remote(url: Url, role: str) -> Location:
    from parity_cli.readers.stores.remote import RemoteLocation

    location = RemoteLocation.at(url)
    if not location.is_dir() and not location.is_file():
        raise UsageError(f"The {role} {str(location)!r} does not exist. Check the URL.")
    return location


def locate(argument: Argument, role: str = "path") -> Location:
    """A path, a URL, a pipe or `-` for standard input. One that is not there is a usage error."""
    if isinstance(argument, Location):
        return argument
    text = os.fspath(argument)
    if text == "-":
        return _drain("standard input", sys.stdin.buffer)
    if (url := parse_url(text)) and url.scheme != "file":
        return _locate_remote(url, role)
    text = unquote(url.path) if url else text
    if not os.path.exists(text):
        shown = without_credentials(text)
        raise UsageError(f"The {role} {shown!r} does not exist. Check the path.")
    if not os.path.isdir(text) and not os.path.isfile(text):
        with LocalLocation(Path(text)).open() as pipe:
            return _drain(text, pipe)
    return LocalLocation(Path(text))
