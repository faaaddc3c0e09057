"""A distributed checkpoint or a shard index, followed in the input by its one shard."""

import json
import tempfile
import warnings
from dataclasses import dataclass, field
from pathlib import Path

from fuzz._tensor_files import check, training_state, written
from parity_cli.readers.stores.local import MemoryLocation
from parity_cli.readers.tensors import read_tensors

SEPARATOR = b"<shard follows>"
SHARD = "__0_0.distcp"


def seeds():
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint._extension import ZStandard

    state = {"w": training_state()["model"]["t"], "step": 1}
    index = json.dumps({"metadata": {}, "weight_map": dict.fromkeys(state, SHARD)}).encode()
    inputs = [index + SEPARATOR + written(lambda file: torch.save(state, file))]
    for extensions in ([], [ZStandard()]):
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, _extensions=extensions))
            parts = (Path(folder, name).read_bytes() for name in (".metadata", SHARD))
            inputs.append(SEPARATOR.join(parts))
    return inputs


@dataclass(frozen=True)
class Stored(MemoryLocation):
    """A folder in memory where the label is empty, and otherwise one of its files."""

    files: dict = field(hash=False)

    def __truediv__(self, name):
        return Stored(name, self.files.get(name, b""), self.files)

    @property
    def parent(self):
        return self / ""

    def is_dir(self):
        return not self.label

    def is_file(self):
        return self.label in self.files

    def children(self):
        return [self / name for name in sorted(self.files)] if self.is_dir() else []


def parse(data):
    listing, _, shard = data.partition(SEPARATOR)
    name = "model.safetensors.index.json" if listing.startswith(b"{") else ".metadata"
    check(read_tensors(Stored("", b"", {name: listing, SHARD: shard})))
