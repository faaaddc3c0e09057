"""Comparing two 200 MB console logs that are 99% chatter, against a regex given with --pattern."""

import argparse
import math
import random
import tempfile
from pathlib import Path

from benchmarks.harness import PARITY, measure, show
from parity_cli.readers.curves import read_curves
from parity_cli.readers.stores.locate import locate

RECORD = "[rank0]:{clock} - root - INFO - step: {step}  loss: {loss:.5f}  grad_norm: {norm:.4f}\n"
PATTERN = r"step: (?P<step>\d+)  loss: (?P<loss>\S+)  grad_norm: (?P<grad_norm>\S+)"
CHATTER = (
    "node{0}:41{0}:42{0} [{0}] NCCL INFO Channel 0{0}/0 : {0}[{1}] -> 1[2000] via P2P/IPC/read\n",
    "[rank{0}]:{2} - data - DEBUG - prefetched shard-{1:05}.tar for step {1} in 0.{1} s\n",
    "[rank{0}]:{2} - allocator - WARNING - released {1} MiB of cached blocks, already idle\n",
    "[rank{0}]:{2} - timers - INFO - time (ms) | forward: {1}.21 | backward: {1}.70\n",
    "  warnings.warn(f'the value of `interval` will be ignored in a later version',"
    " stacklevel={0})\n",
)


def write_log(path, megabytes):
    """Returns the number of steps."""
    draw, step = random.Random(0).randrange, 0
    with path.open("w") as file:
        while file.tell() < megabytes * 1e6:
            step += 1
            clock = f"2031-03-04 {step // 3600 % 24:02}:{step // 60 % 60:02}:{step % 60:02},000"
            lines = [form.format(draw(8), draw(9999), clock) for form in CHATTER]
            file.write("".join(lines * 20))
            loss, norm = 3 + math.sin(step), 2 + math.cos(step)
            file.write(RECORD.format(clock=clock, step=step, loss=loss, norm=norm))
    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--peer", help="another parity program, to time instead of --pattern")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        first, second = Path(folder, "a.log"), Path(folder, "b.log")
        steps = write_log(first, arguments.megabytes)
        second.hardlink_to(first)
        assert len(read_curves(locate(first)).curves["loss"].steps) == steps
        command = ("compare-curves", first, second)
        ours = measure(PARITY, *command, repeats=1)
        told = (
            (arguments.peer, *command)
            if arguments.peer
            else (PARITY, *command, "--pattern", PATTERN)
        )
        peer = measure(*told, repeats=1)
    show(f"parity compare-curves, {steps:,} steps in {arguments.megabytes} MB", ours)
    show(arguments.peer or "with --pattern", peer)
    show("CPU time, as a share of that", ours.cpu_seconds / peer.cpu_seconds, at_most=1)
    show("peak MiB", ours.mib, at_most=100)


if __name__ == "__main__":
    main()
