"""Reading a TensorBoard file of a million scalars, against TensorBoard's EventAccumulator."""

import argparse
import math
import tempfile
from pathlib import Path

from benchmarks.harness import PARITY, PYTHON, measure, show
from parity_cli.readers.curves import read_curves
from parity_cli.readers.stores.locate import locate
from tests.formats.encoding import event, record, simple, sized

TAGS = ("train/loss", "train/grad_norm", "lr", "perf/tokens_per_second")
# A size of 0 keeps every point; the default keeps 10,000.
PEER = """
import sys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
events = EventAccumulator(sys.argv[1], size_guidance={"scalars": 0}).Reload()
assert sum(len(events.Scalars(tag)) for tag in events.Tags()["scalars"]) == int(sys.argv[2])
"""


def write_events(path, steps):
    """One event for each scalar, as PyTorch's SummaryWriter writes them."""
    with path.open("wb") as file:
        file.write(record(b"\x09" + bytes(8) + sized(3, b"brain.Event:2")))
        for step in range(1, steps + 1):
            file.writelines(event(step, simple(tag, 2 + math.sin(step))) for tag in TAGS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scalars", type=int, default=1_000_000)
    arguments = parser.parse_args()
    steps = arguments.scalars // len(TAGS)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "events.out.tfevents.1")
        write_events(path, steps)
        assert [len(c.steps) for c in read_curves(locate(path)).curves.values()] == [steps] * 4
        ours = measure(PARITY, "inspect", path)
        show(f"parity inspect, {steps * len(TAGS):,} scalars", ours)
        peer = measure(PYTHON, "-c", PEER, path, steps * len(TAGS), repeats=1)
    show("EventAccumulator", peer)
    show("times faster", peer.seconds / ours.seconds, at_least=10)
    show("times less CPU", peer.cpu_seconds / ours.cpu_seconds)


if __name__ == "__main__":
    main()
