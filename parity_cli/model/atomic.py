"""Writing a file so that a reader sees all of it or none of it."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_writer(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a hidden sibling of `path`, renamed into place if the block succeeds."""
    if Path(path).exists() and not Path(path).is_file():
        with open(path, "wb") as device:  # renaming would replace /dev/null or a pipe
            yield device
        return
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name[:100]}.{os.getpid()}.{threading.get_ident()}.tmp")
    try:
        with draft.open("wb") as stream:
            yield stream
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: str | os.PathLike[str], content: bytes | str) -> Path:
    with atomic_writer(path) as stream:
        stream.write(content.encode(errors="replace") if isinstance(content, str) else content)
    return Path(path)
