"""Fuzzing a checkpoint of many files: an input is a file's path, and what stands in its place."""

import tarfile
from dataclasses import dataclass, field
from functools import cache
from pathlib import PurePath

from fixtures.frameworks.make import HERE
from fuzz._tensor_files import check
from parity_cli.readers.stores.local import MemoryLocation
from parity_cli.readers.tensors import read_tensors


@dataclass(frozen=True)
class Entry(MemoryLocation):
    """A file or a folder in memory, whose label is its path."""

    files: dict = field(hash=False, compare=False, repr=False)

    def _at(self, path):
        return Entry(path, self.files.get(path, b""), self.files)

    def __truediv__(self, name):
        return self._at(f"{self.label}/{name}")

    @property
    def name(self):
        return self.label.rpartition("/")[2]

    @property
    def parent(self):
        return self._at(self.label.rpartition("/")[0])

    def is_dir(self):
        return any(path.startswith(f"{self.label}/") for path in self.files)

    def is_file(self):
        return self.label in self.files

    def children(self):
        inside = (path for path in self.files if path.startswith(f"{self.label}/"))
        names = {path.removeprefix(f"{self.label}/").partition("/")[0] for path in inside}
        return [self / name for name in sorted(names)]


@cache
def files_of(framework):
    with tarfile.open(HERE / f"{framework}.tar.xz") as archive:
        return {file.name: archive.extractfile(file).read() for file in archive if file.isfile()}


def harness(framework, *patterns):
    """`seeds` and `parse`. Each pattern picks the first file whose path ends so."""

    def seeds():
        files = files_of(framework)
        paths = [next(path for path in sorted(files) if PurePath(path).match(p)) for p in patterns]
        return [path.encode() + b"\n" + files[path] for path in paths]

    def parse(data):
        name, _, content = data.partition(b"\n")
        path = name.decode(errors="replace")
        root = path.partition("/")[0] + "/ckpt"
        files = {own: held for own, held in files_of(framework).items() if own.startswith(root)}
        if path in files:
            check(read_tensors(Entry(root, b"", files | {path: content})))

    return seeds, parse
