"""One rank's trace file. Lines go out as they come, so a crash leaves what was seen."""

import os
import re
import threading
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
import torch.distributed as dist

from parity_cli.capture.modules import Model, roots_of
from parity_cli.capture.ops.tensors import DIGEST, as_array, plain_values
from parity_cli.model.ops import TRACE_FOLDER, TRACE_VERSION, Entry, Footer, Header, OpTensor

_BUFFER_BYTES = 1 << 17


def _rank_and_world_size() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def _settings(model: Model | None) -> dict[str, Any]:
    first = next(roots_of(model)[0][1].parameters(), None) if model is not None else None
    return {
        "device": str(torch.get_default_device() if first is None else first.device),
        "threads": torch.get_num_threads(),
        "grad_enabled": torch.is_grad_enabled(),
        "inference_mode": torch.is_inference_mode_enabled(),
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "cudnn_benchmark": torch.backends.cudnn.benchmark,
    }


class TraceWriter:
    def __init__(
        self, run: str | os.PathLike[str], model: Model | None, modules: Sequence[str]
    ) -> None:
        rank, world_size = _rank_and_world_size()
        self.path = Path(run, TRACE_FOLDER, f"rank{rank}.jsonl")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        _remove_stale(self.path.parent, rank, world_size)
        self._stream = self.path.open("wb", buffering=_BUFFER_BYTES)
        self._encoder = msgspec.json.Encoder()
        self._lock = threading.Lock()  # autograd runs a thread for each device
        self._entries = 0
        self._held: list[Entry] | None = None
        self._saved: zipfile.ZipFile | None = None
        self._write(
            Header(
                format="parity-ops",
                version=TRACE_VERSION,
                rank=rank,
                world_size=world_size,
                digest=DIGEST,
                torch=str(torch.__version__),
                settings=_settings(model),
                modules=tuple(modules),
            )
        )
        self.flush()

    def add(self, entry: Entry) -> None:
        with self._lock:
            entry.index = self._entries
            self._entries += 1
            if self._held is None:
                self._write(entry)
            else:
                self._held.append(entry)

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Entries that are added in this block may be changed until it ends."""
        if self._held is not None:
            yield
            return
        self._held = []
        try:
            yield
        finally:
            with self._lock:
                held, self._held = self._held, None
                for entry in held:
                    self._write(entry)

    def save(self, entry: Entry, record: OpTensor, tensor: torch.Tensor) -> None:
        """Keep an output of an entry that was added, in `rank<R>.outputs.npz`."""
        values = plain_values(tensor).detach()
        if values.is_floating_point() and values.dtype is not torch.float64:
            array = as_array(values.float()).reshape(values.shape)
        else:
            array = values.clone().numpy()
        with self._lock:
            self._saved = self._saved or zipfile.ZipFile(self.path.with_suffix(".outputs.npz"), "w")
            name = f"{entry.index}/{entry.full_name}/{record.path}.npy"
            with self._saved.open(name, "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)

    def flush(self) -> None:
        self._stream.flush()

    def close(self, *, complete: bool, hidden: Sequence[str] = ()) -> None:
        if self._stream.closed:
            return
        with self._stream:
            if self._saved is not None:
                self._saved.close()
            self._write(Footer(entries=self._entries, complete=complete, hidden=tuple(hidden)))

    def _write(self, line: Header | Entry | Footer) -> None:
        self._stream.write(self._encoder.encode(line) + b"\n")


def _remove_stale(folder: Path, rank: int, world_size: int) -> None:
    """Files of an earlier recording, which would pass for part of this one."""
    for file in folder.iterdir():
        if named := re.fullmatch(r"rank(\d+)\.(jsonl|outputs\.npz)", file.name):
            owner = int(named[1])
            if owner == rank or (rank == 0 and owner >= world_size):
                file.unlink(missing_ok=True)
