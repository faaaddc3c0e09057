"""Comparing checkpoints, against loading them into torch and against merely reading them.

`--large` adds two checkpoints of 10 GiB each. Their time is the disk's, unless the page cache
has room for both.
"""

import json
import mmap
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.harness import PARITY, PYTHON, best_seconds, measure, show
from parity_cli.numerics.backend import KERNEL_NAME
from parity_cli.numerics.engine import Workers, measure_pairs
from parity_cli.numerics.measurement import Closeness
from parity_cli.numerics.request import Request
from parity_cli.readers.stores.locate import locate
from parity_cli.readers.tensors import read_tensors

MATRIX = (4096, 4096)
THREADS = min(os.cpu_count(), 8)

ASSERT_CLOSE = """
import sys, torch
from safetensors.torch import load_file
baseline, candidate = map(load_file, sys.argv[1:])
for name in baseline:
    torch.testing.assert_close(candidate[name], baseline[name])
"""

DCP_LOAD = """
import sys, torch, warnings
import torch.distributed.checkpoint as dcp
warnings.simplefilter("ignore")
def load(folder):
    stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {name: torch.empty(t.size, dtype=t.properties.dtype) for name, t in stored.items()}
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state
baseline, candidate = map(load, sys.argv[1:])
for name in baseline:
    torch.testing.assert_close(candidate[name], baseline[name])
"""

DCP_SAVE = """
import sys, torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor
torch.distributed.init_process_group("gloo")
mesh = DeviceMesh("cpu", [0, 1])
for axis, file in enumerate(sys.argv[1:]):
    state = {
        name: distribute_tensor(tensor, mesh, [Shard(axis)], src_data_rank=None)
        for name, tensor in load_file(file).items()
    }
    dcp.save(state, checkpoint_id=file + ".dcp")
torch.distributed.destroy_process_group()
"""


def write_pair(folder, dtype="BF16", count=32, shape=MATRIX, rounding=True):
    """Two safetensors files. With `rounding`, a third of the values differ in their last bit."""
    random = np.random.default_rng(0)
    bits = (0.02 * random.standard_normal(shape, np.float32)).view(np.uint32)
    bits = (bits >> 16).astype(np.uint16) if dtype == "BF16" else bits
    header = {
        f"layers.{at}.weight": {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [at * bits.nbytes, (at + 1) * bits.nbytes],
        }
        for at in range(count)
    }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    files = [Path(folder, f"{side}.safetensors") for side in ("baseline", "candidate")]
    flipped = bits ^ (random.random(shape, np.float32) < rounding / 3)
    for file, values in zip(files, (bits, flipped), strict=True):
        with file.open("wb") as stream:
            stream.write(len(text).to_bytes(8, "little") + text)
            for _ in range(count):
                stream.write(values.data)
    return files


def run_parity(files, *flags):
    return measure(PARITY, "compare-checkpoints", *files, "--preset", "dtype", *flags)


def against_peer(label, files, peer=ASSERT_CLOSE, at_least=None):
    ours, theirs = run_parity(files), measure(PYTHON, "-c", peer, *files, repeats=1)
    show(f"{label}, parity", ours)
    show(f"{label}, torch", theirs)
    show(f"{label}, times faster", theirs.seconds / ours.seconds, at_least=at_least)
    return ours


def read_only(files, step=8 << 20):
    """Map the same bytes, on as many threads, and fold them with the cheapest operation."""

    def fold(window):
        file, start = window
        length = min(step, file.stat().st_size - start) // 8 * 8
        with file.open("rb") as stream:
            flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
            pages = mmap.mmap(stream.fileno(), length, flags, mmap.PROT_READ, offset=start)
        return np.bitwise_or.reduce(np.frombuffer(pages, np.uint64))

    windows = [(file, start) for file in files for start in range(0, file.stat().st_size, step)]
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(fold, windows))


def against_reading(files):
    baseline, candidate = (read_tensors(locate(file)).tensors for file in files)
    gigabytes = sum(file.stat().st_size for file in files) / 1e9
    reading = best_seconds(lambda: read_only(files), repeats=5)
    show("reading only, GB/s", gigabytes / reading)
    for label, closeness in (("exact", Closeness()), ("with a tolerance", Closeness(1e-5, 0.016))):
        requests = [Request(baseline[name], candidate[name], closeness) for name in baseline]
        workers = Workers(threads=THREADS)
        seconds = best_seconds(lambda r=requests, w=workers: measure_pairs(r, w), repeats=5)
        show(f"engine {label}, GB/s", gigabytes / seconds)
        show(f"engine {label}, share of reading", reading / seconds, at_least=0.5)


def reshard(files):
    """Distributed checkpoints of two ranks: the baseline cut by rows, the candidate by columns."""
    script = files[0].with_name("save.py")
    script.write_text(DCP_SAVE)
    launch = [PYTHON, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    measure(*launch, *loopback, script, *files, repeats=1)
    return [f"{file}.dcp" for file in files]


def main():
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    show("kernel", f"{KERNEL_NAME}, {THREADS} threads")
    with tempfile.TemporaryDirectory() as folder:
        tenth = run_parity(write_pair(folder, count=3))
        files = write_pair(folder)
        usual = against_peer("2 x 1 GiB of bf16", files, at_least=25)
        show("peak MiB", usual.mib, at_most=300)
        show("time at 10.7 times the bytes", usual.seconds / tenth.seconds, at_most=10.7)
        reports = "--json", Path(folder, "report.json"), "--html", Path(folder, "report.html")
        failing = measure(PARITY, "compare-checkpoints", *files, *reports, exit_code=1)
        show("failing, with reports", failing)
        show("times the passing comparison", failing.seconds / usual.seconds, at_most=2)
        against_reading(files)
        against_peer("DCP resharded across another axis", reshard(files), DCP_LOAD)
    with tempfile.TemporaryDirectory() as folder:
        against_peer("equal files", write_pair(folder, rounding=False))
        against_peer("2 x 1 GiB of f32", write_pair(folder, "F32", count=16))
        few = run_parity(write_pair(folder, count=2_000, shape=(64, 64)))
        many = against_peer("20,000 tensors", write_pair(folder, count=20_000, shape=(64, 64)))
        show("time at ten times the tensors", many.seconds / few.seconds, at_most=10)
        if "--large" in sys.argv:
            large = run_parity(write_pair(folder, count=320))
            show("2 x 10 GiB of bf16, parity", large)
            show("peak MiB at ten times the size", large.mib, at_most=300)
            show("time at ten times the size", large.seconds / usual.seconds, at_most=10)


if __name__ == "__main__":
    main()
