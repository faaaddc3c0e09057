"""A mixture of experts: very many small tensors, in many shards."""

import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import PARITY, PYTHON, measure, show

SHAPE = (32, 64)
NAME = "model.layers.{}.mlp.experts.{}.{}_proj.weight"

ASSERT_CLOSE = """
import sys, torch
from pathlib import Path
from safetensors.torch import load_file
def load(folder):
    return {n: t for file in Path(folder).glob("*.safetensors") for n, t in load_file(file).items()}
baseline, candidate = map(load, sys.argv[1:])
for name in baseline:
    torch.testing.assert_close(candidate[name], baseline[name])
"""


def write(folder, rounding, tensors=90_000, shards=163):
    """With `rounding`, a third of the values differ in their last bit."""
    random, size = np.random.default_rng(0), int(np.prod(SHAPE))
    values = 0.02 * random.standard_normal(size + tensors, np.float32)
    bits = (values.view(np.uint32) >> 16).astype(np.uint16)
    bits ^= random.random(len(bits)) < rounding / 3
    folder.mkdir()
    index = {}
    for shard, numbers in enumerate(np.array_split(np.arange(tensors), shards), 1):
        file = folder / f"model-{shard:05}-of-{shards:05}.safetensors"
        header = {
            NAME.format(n // 1500, n // 3 % 500, ("gate", "up", "down")[n % 3]): {
                "dtype": "BF16",
                "shape": SHAPE,
                "data_offsets": [2 * size * at, 2 * size * (at + 1)],
            }
            for at, n in enumerate(numbers.tolist())
        }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        data = (bits[n : n + size].data for n in numbers)
        file.write_bytes(b"".join([len(text).to_bytes(8, "little"), text, *data]))
        index |= dict.fromkeys(header, file.name)
    listing = json.dumps({"metadata": {}, "weight_map": index}, indent=2, sort_keys=True)
    (folder / "model.safetensors.index.json").write_text(listing)
    return folder


def main():
    with tempfile.TemporaryDirectory() as folder:
        sides = write(Path(folder, "baseline"), False), write(Path(folder, "candidate"), True)
        command = PARITY, "compare-checkpoints", *sides
        ours = measure(*command, "--preset", "dtype")
        theirs = measure(PYTHON, "-c", ASSERT_CLOSE, *sides, repeats=1)
        show("90,000 tensors in 163 shards, parity", ours)
        show("90,000 tensors in 163 shards, torch", theirs)
        show("times faster", theirs.seconds / ours.seconds, at_least=10)
        show("peak MiB", ours.mib, at_most=200)
        reports = "--json", Path(folder, "report.json"), "--html", Path(folder, "report.html")
        failing = measure(*command, *reports, exit_code=1)
        show("every tensor failing, with reports", failing)
        show("times the passing comparison", failing.seconds / ours.seconds, at_most=2)


if __name__ == "__main__":
    main()
