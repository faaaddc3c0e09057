"""`parity compare-logprobs` on JSON Lines, against only parsing the rows with json.loads."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import orjson

from benchmarks.curves import BARE_PARSE
from benchmarks.harness import PARITY, PYTHON, measure, show


def write_sides(folder, tokens):
    """Ragged rows with ids and token ids. The values are float32, printed as Python prints them."""
    random = np.random.default_rng(0)
    paths = folder / "trainer.jsonl", folder / "rollout.jsonl"
    with paths[0].open("wb") as ours, paths[1].open("wb") as theirs:
        index = 0
        while tokens > 0:
            length = min(int(random.integers(100, 2000)), tokens)
            values, ids = -random.exponential(1.5, length), random.integers(150_000, size=length)
            for file, noise in ((ours, 0), (theirs, 0.02)):
                noisy = (values + noise * random.normal(size=length)).astype(np.float32)
                row = {"id": index, "logprobs": noisy.tolist(), "token_ids": ids.tolist()}
                file.write(orjson.dumps(row) + b"\n")
            index, tokens = index + 1, tokens - length
    return paths


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=10_000_000)
    tokens = parser.parse_args().tokens
    with tempfile.TemporaryDirectory() as scratch:
        sides = write_sides(Path(scratch), tokens)
        ours = measure(PARITY, "compare-logprobs", *sides, "--max-kl", 1e-3, repeats=2)
        peer = measure(PYTHON, "-c", BARE_PARSE, *sides, repeats=2)
    show(f"compare-logprobs, {tokens:,} tokens a side", ours)
    show("json.loads, keeping no row", peer)
    show("times faster than json.loads", peer.seconds / ours.seconds, at_least=1)
    show("peak memory in MiB", ours.mib, at_most=300)


if __name__ == "__main__":
    main()
