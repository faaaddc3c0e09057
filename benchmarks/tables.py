"""Three scalars of 500, in CSV, JSON Lines and TensorBoard events, against reading them by hand."""

import argparse
import json
import struct
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.curves import BARE_PARSE
from benchmarks.harness import PARITY, PYTHON, measure, show
from tests.formats.encoding import record, simple, sized, varint

KEYS = ["loss", "grad_norm", "lr", *(f"layer_{n}/rms" for n in range(497))]
PANDAS = """
import pandas, sys
runs = [pandas.read_csv(f, usecols=["step", "loss", "grad_norm", "lr"]) for f in sys.argv[1:]]
"""
DISTINCT_ROWS = 100  # of the scalars that are not compared, so that writing is quick


def rows(steps, drift, spell):
    """Each step, with its compared values and the others as `spell` writes them."""
    generator = np.random.default_rng(0)
    others = [spell(KEYS[3:], row) for row in generator.random((DISTINCT_ROWS, 497)).tolist()]
    for step, row in enumerate((generator.random((steps, 3)) * (1 + drift)).tolist(), 1):
        yield step, spell(KEYS[:3], row), others[step % DISTINCT_ROWS]


def write_csv(file, steps, drift):
    file.write(",".join(["step", *KEYS]).encode() + b"\n")
    for step, ours, others in rows(steps, drift, lambda _, row: ",".join(map(repr, row))):
        file.write(f"{step},{ours},{others}\n".encode())


def write_jsonl(file, steps, drift):
    def spell(keys, row):
        return json.dumps(dict(zip(keys, row, strict=True)))[1:-1]

    for step, ours, others in rows(steps, drift, spell):
        file.write(f'{{"step": {step}, {ours}, {others}}}\n'.encode())


def write_events(file, steps, drift):
    """One event for each scalar, as PyTorch's SummaryWriter writes them."""

    def spell(keys, row):
        return [sized(5, sized(1, value)) for value in map(simple, keys, row)]

    for step, ours, others in rows(steps, drift, spell):
        start = b"\x09" + struct.pack("<d", 1.7e9 + step) + b"\x10" + varint(step)
        file.writelines(record(start + summary) for summary in ours)
        if drift:  # the baseline has the same records here, and copying them is quicker
            with Path(file.name).with_stem("baseline").open("rb") as baseline:
                baseline.seek(file.tell())
                file.write(baseline.read(sum(map(len, others)) + len(others) * len(record(start))))
        else:
            file.writelines([record(start + summary) for summary in others])


FORMATS = {
    "csv": (write_csv, "pandas.read_csv of those columns", PANDAS, 1),
    "jsonl": (write_jsonl, "json.loads, keeping no row", BARE_PARSE, 4),
    "tfevents": (write_events, None, None, None),
}


def run(folder, kind, steps):
    write, peer_name, peer_code, target = FORMATS[kind]
    files = [folder / f"baseline.{kind}", folder / f"candidate.{kind}"]
    for path, drift in zip(files, (0, 1e-5), strict=True):
        with path.open("wb") as file:
            write(file, steps, drift)
    reports = ("--json", folder / "report.json", "--html", folder / "report.html")
    repeats = 2 if peer_code else 1
    passing = measure(PARITY, "compare", *files, "--rtol", 1e-4, repeats=repeats)
    failing = measure(PARITY, "compare", *files, *reports, exit_code=1, repeats=repeats)
    show(f"{kind}, {len(KEYS)} scalars of {steps:,} steps a side", passing)
    show("  failing, with reports", failing)
    show("  failing over passing", failing.seconds / passing.seconds, at_most=2)
    show("  peak MiB", max(passing.mib, failing.mib), at_most=200)
    if peer_code:
        peer = measure(PYTHON, "-c", peer_code, *files, repeats=repeats)
        show(f"  {peer_name}", peer)
        show("  times faster", peer.seconds / passing.seconds, at_least=target)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--format", choices=FORMATS, action="append")
    arguments = parser.parse_args()
    for kind in arguments.format or FORMATS:
        with tempfile.TemporaryDirectory() as scratch:
            run(Path(scratch), kind, arguments.steps)


if __name__ == "__main__":
    main()
