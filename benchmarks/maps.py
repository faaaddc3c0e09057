"""`--map auto` by content, against the plain comparison of the same bytes under equal names."""

import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import PARITY, measure, show

ROLES = {"query": "a", "key": "b", "value": "c", "out": "d"}


def write(file, name_of, layers, experts, shape):
    """Bfloat16 tensors that all differ, and are the same in every file."""
    names = [name_of(n, e, role) for n in range(layers) for e in range(experts) for role in ROLES]
    size = int(np.prod(shape))
    values = 0.02 * np.random.default_rng(0).standard_normal(size + len(names), np.float32)
    bits = (values.view(np.uint32) >> 16).astype(np.uint16)
    header = {
        name: {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [2 * size * at, 2 * size * (at + 1)],
        }
        for at, name in enumerate(names)
    }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for at in range(len(names)):
            stream.write(bits[at : at + size].data)
    return file


def costs(*sizes, repeats):
    with tempfile.TemporaryDirectory() as folder:
        first, second = Path(folder, "a.safetensors"), Path(folder, "b.safetensors")
        for file in (first, second):
            write(file, "layers.{}.experts.{}.{}.weight".format, *sizes)
        plain = measure(PARITY, "compare-checkpoints", first, second, repeats=repeats)
        write(second, lambda n, e, role: f"blocks.{n + 1}.bank.{e}.{ROLES[role]}", *sizes)
        command = PARITY, "compare-checkpoints", first, second, "--map", "auto"
        return plain, measure(*command, repeats=repeats)


def main():
    plain, mapped = costs(16, 1, (2048, 4096), repeats=3)
    show("2 x 1 GiB, plain", plain)
    show("2 x 1 GiB, by content", mapped)
    show("times the plain comparison", mapped.seconds / plain.seconds, at_most=4)
    show("peak MiB", mapped.mib, at_most=300)
    _, few = costs(9, 250, (96, 64), repeats=1)
    plain, many = costs(90, 250, (96, 64), repeats=1)
    show("90,000 tensors, plain", plain)
    show("90,000 tensors, by content", many)
    show("times the plain comparison", many.seconds / plain.seconds, at_most=4)
    show("peak MiB", many.mib, at_most=300)
    show("time at ten times the tensors", many.seconds / few.seconds, at_most=11)


if __name__ == "__main__":
    main()
