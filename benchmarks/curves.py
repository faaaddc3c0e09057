"""`parity compare-curves` on long case evidence, against only parsing its rows with json.loads."""

import argparse
import hashlib
import json
import math
import tempfile
from pathlib import Path

from benchmarks.harness import PARITY, PYTHON, measure, show

# Each row is dropped at once, which is the fastest way to parse them all.
BARE_PARSE = """
import json, sys
for path in sys.argv[1:]:
    with open(path) as rows:
        for row in rows:
            json.loads(row)
"""
LOAD = """
import json, sys
runs = [[json.loads(row) for row in open(path)] for path in sys.argv[1:]]
"""


def write_run(path, steps, drift):
    """Rows with every field of case evidence. The loss is `1 + drift` times the usual."""
    with path.open("w") as file:
        for step in range(1, steps + 1):
            digest = hashlib.sha256(str(step).encode()).hexdigest()
            norm, seconds = 1.5 + math.sin(step), 0.8 + 0.1 * math.cos(step)
            row = {
                "global_input_sha256": digest,
                "grad_norm_post_clip": norm * min(1, 1 / (norm + 1e-6)),
                "grad_norm_pre_clip": norm,
                "input_identity": {"global_sha256": digest, "micro_steps": 2, "rank_count": 16},
                "loss": (2 + 9 / math.sqrt(step)) * (1 + drift),
                "lr": 3e-4 * (1 - step / (steps + 1)),
                "peak_memory_allocated_bytes": 41_234_567_168 + step,
                "peak_memory_reserved_bytes": 45_097_156_608,
                "samples_per_second": 64 / seconds,
                "step": step,
                "step_time_seconds": seconds,
                "tokens_per_second": 262_144 / seconds,
            }
            file.write(json.dumps(row) + "\n")
    return path


def write_runs(folder, steps):
    return [
        write_run(folder / f"{side}-{steps}.jsonl", steps, drift)
        for side, drift in (("baseline", 0), ("candidate", 1e-6))
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500_000)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as scratch:
        short, runs = (write_runs(Path(scratch), size) for size in (steps // 10, steps))
        tenth = measure(PARITY, "compare-curves", *short, "--rtol", 1e-5)
        passing = measure(PARITY, "compare-curves", *runs, "--rtol", 1e-5)
        failing = measure(PARITY, "compare-curves", *runs, exit_code=1)
        loaded = measure(PYTHON, "-c", LOAD, *runs, repeats=2)
        streamed = measure(PYTHON, "-c", BARE_PARSE, *runs, repeats=2)
    show(f"compare-curves, {steps:,} steps a side", passing)
    show("compare-curves, every step failing", failing)
    show("loading both files' rows with json.loads", loaded)
    show("json.loads, keeping no row", streamed)
    slower = max(passing.seconds, failing.seconds)
    show("times faster than loading the rows", loaded.seconds / slower, at_least=6)
    show("times faster than json.loads keeping no row", streamed.seconds / slower)
    show("peak memory in MiB", max(passing.mib, failing.mib), at_most=300)
    show("time at ten times the steps, as a multiple", passing.seconds / tenth.seconds, at_most=10)


if __name__ == "__main__":
    main()
