"""Bytes fetched from an S3 server on loopback, against the size of the checkpoints."""

import os
import tempfile
import warnings
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from benchmarks.harness import PARITY, measure, show
from tests.tensor_files.servers import s3_environment, s3_server

LAYERS = 8
WIDTH = 1024
WRITERS = {
    "safetensors": lambda state, folder: safetensors.torch.save_file(
        {name: tensor.contiguous() for name, tensor in state.items()}, folder / "model.safetensors"
    ),
    "torch.save": lambda state, folder: torch.save(state, folder / "pytorch_model.bin"),
    "dcp": lambda state, folder: dcp.save(state, checkpoint_id=folder, no_dist=True),
    "compressed-npz": lambda state, folder: np.savez_compressed(folder / "taps.npz", **state),
}


def model_state():
    torch.manual_seed(0)
    shapes = {"weight": (WIDTH, WIDTH), "bias": (WIDTH,)}
    state = {f"{n}.{kind}": torch.randn(shapes[kind]) for n in range(LAYERS) for kind in shapes}
    return state | {"embedding": torch.randn(8 * WIDTH, WIDTH)}


def upload(server, writer, state, name):
    """The checkpoint's URL and size."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        WRITERS[writer](state, Path(folder))
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
        return server.upload(Path(folder), name), size


def main():
    state = model_state()
    rounded = {name: tensor.bfloat16().float() for name, tensor in state.items()}
    by_columns = {name: tensor.t().contiguous().t() for name, tensor in rounded.items()}
    cases = [(writer, writer, rounded) for writer in WRITERS]
    cases.append(("torch.save, stored by columns", "torch.save", by_columns))
    with s3_server() as server:
        os.environ.update(s3_environment(server.url))
        baseline, baseline_size = upload(server, "safetensors", state, "baseline")
        for number, (label, writer, values) in enumerate(cases):
            candidate, size = upload(server, writer, values, f"candidate{number}")
            server.sent.clear()
            measure(PARITY, "compare-checkpoints", baseline, candidate, exit_code=1, repeats=1)
            ratio = sum(server.sent) / (baseline_size + size)
            show(
                f"bytes fetched over bytes stored, safetensors against {label}", ratio, at_most=1.1
            )


if __name__ == "__main__":
    main()
