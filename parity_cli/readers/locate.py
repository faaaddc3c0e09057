"""From a command-line argument to a Location."""

import os
import sys
from pathlib import Path
from typing import BinaryIO

from parity_cli.model.errors import UsageError
from parity_cli.model.source import Location
from parity_cli.readers.limits import DOCUMENT_BYTES
from parity_cli.readers.local import LocalLocation, MemoryLocation

Argument = str | os.PathLike[str] | Location


def _drain(label: str, stream: BinaryIO) -> Location:
    content = bytearray()
    while block := stream.read(1 << 20):
        content += block
        DOCUMENT_BYTES.enforce(len(content), label)
    return MemoryLocation(label, bytes(content))


def locate(argument: Argument, role: str = "path") -> Location:
    """A path, a pipe or `-` for standard input. One that does not exist is a usage error."""
    if isinstance(argument, Location):
        return argument
    text = os.fspath(argument)
    if text == "-":
        return _drain("standard input", sys.stdin.buffer)
    if not os.path.exists(text):
        raise UsageError(f"The {role} {text!r} does not exist. Check the path.")
    if not os.path.isdir(text) and not os.path.isfile(text):
        with LocalLocation(Path(text)).open() as pipe:
            return _drain(text, pipe)
    return LocalLocation(Path(text))
