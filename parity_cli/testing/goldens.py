"""Golden files: named arrays in an `.npz`, in execution order, with free-form metadata."""

import hashlib
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from parity_cli.model.atomic import atomic_writer
from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.model.strict_json import to_strict
from parity_cli.model.tensors import DTYPE_BITS
from parity_cli.model.wording import some
from parity_cli.numerics.dtypes import Array
from parity_cli.readers.stores.local import LocalLocation
from parity_cli.readers.tensors import from_array, read_tensors
from parity_cli.readers.tensors.npz import GOLDEN_VERSION, META_NAME, GoldenRecord
from parity_cli.testing.leaves import as_array, flatten

_LISTED_NAMES = 20


def save_goldens(
    path: str | os.PathLike[str],
    tensors: object,
    meta: Mapping[str, Any] | None = None,
    compress: bool = False,
) -> Path:
    """Write a mapping of tensors, nested or not. `meta["step"]` places the file in a run.

    The same content always gives the same bytes.
    """
    leaves = flatten(tensors)
    for name in leaves:
        if name == META_NAME or not name.isprintable():
            raise UsageError(f"A golden cannot hold the name {name!r}. Choose another.")
    if meta and "parity" in meta:
        raise UsageError("The key 'parity' of a golden's metadata is reserved. Choose another.")
    dtypes: dict[str, str] = {}
    with atomic_writer(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, leaf in leaves.items():
            _write(archive, name, _storable(name, leaf, dtypes), compress)
        described = {**(meta or {}), "parity": GoldenRecord(GOLDEN_VERSION, dtypes)}
        text = json.dumps(to_strict(described), sort_keys=True)
        _write(archive, META_NAME, np.asarray(text), compress)
    return Path(path)


def _storable(name: str, leaf: object, dtypes: dict[str, str]) -> Array:
    """A dtype that `.npy` cannot name is stored as raw bytes, and noted in `dtypes`."""
    if isinstance(leaf, str):
        return np.asarray(leaf)
    tensor = from_array(leaf, repr(name))
    if DTYPE_BITS[tensor.dtype] < 8:
        raise UsageError(f"A golden cannot hold {name!r}, a {tensor.dtype}. Convert it to float32.")
    array = as_array(tensor)
    if array.dtype.type.__module__ == "numpy":
        return array
    dtypes[name] = tensor.dtype
    return array.view(f"V{array.itemsize}")


def _write(archive: zipfile.ZipFile, name: str, array: Array, compress: bool) -> None:
    member = zipfile.ZipInfo(f"{name}.npy")  # dated 1980, unlike a member that is given by name
    member.compress_type = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    with archive.open(member, "w", force_zip64=True) as stream:
        np.lib.format.write_array(stream, array, allow_pickle=False)


class Goldens(Mapping[str, Any]):
    """A golden file as a read-only mapping. Each array is read on first use, and kept."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._file = self.path.absolute()
        self._opened_as = self._signature()
        self.content = read_tensors(LocalLocation(self._file))
        if self.content.problems:
            raise self.content.problems[0]
        self.meta: dict[str, Any] = self.content.metadata
        self._stored = {**self.content.tensors, **self.content.values, **self.content.unreadable}
        self._loaded: dict[str, Array] = {}

    def _signature(self) -> tuple[int, int, int]:
        status = self._file.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def require_unchanged(self) -> None:
        """What is read later is found by its offset, which a new file would give to other bytes."""
        if self._signature() != self._opened_as:
            raise EvidenceError(self.path, "changed after it was opened", "load it again")

    def watched(self) -> LocalLocation:
        """The file, which will report any change from now on."""
        file = LocalLocation(self._file)
        file.lend()
        self.require_unchanged()
        return file

    @cached_property
    def sha256(self) -> str:
        self.require_unchanged()
        with self._file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            known = some(sorted(self), _LISTED_NAMES)
            raise KeyError(f"{self.path} has no {name!r}. It has: {known}")
        if name in self.content.unreadable:
            raise self.content.unreadable[name]
        if name in self.content.values:
            return self.content.values[name]
        if name not in self._loaded:
            self.require_unchanged()
            array = as_array(self.content.tensors[name])
            self.require_unchanged()
            self._loaded[name] = array
        return self._loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def close(self) -> None:
        """Free the arrays that were read. No file stays open."""
        self._loaded.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def load_goldens(path: str | os.PathLike[str]) -> Goldens:
    """Open a golden. Raises EvidenceError if it is damaged; nothing in it is unpickled."""
    return Goldens(path)
