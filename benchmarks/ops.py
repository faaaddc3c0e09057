"""`record_ops` against DebugMode with norm hashes, and the growth of `compare-ops`."""

import itertools
import math
import random
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import msgspec
import torch
from torch import nn
from torch.utils._debug_mode import DebugMode

from benchmarks.harness import PARITY, measure, show
from parity_cli.capture import record_ops
from parity_cli.model.ops import Entry, Footer, TraceLine

SIZES = (50_000, 500_000)
INSERTED = 0.01


@contextmanager
def debug_mode_with_norms():
    with DebugMode(), DebugMode.log_tensor_hashes("norm"):
        yield


def recording(folder):
    """One AdamW step of two encoder layers of width 128 on a batch of 8×64, on one thread."""
    torch.set_num_threads(1)
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model = nn.TransformerEncoder(layer, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.randn(8, 64, 128)

    def cpu_seconds(context):
        started = time.process_time()
        with context():
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return time.process_time() - started

    contexts = {
        "plain": nullcontext,
        "DebugMode": debug_mode_with_norms,
        "record_ops": lambda: record_ops(folder, model),
    }
    seconds = dict.fromkeys(contexts, math.inf)
    for _, (name, context) in itertools.product(range(20), contexts.items()):  # in turns
        seconds[name] = min(seconds[name], cpu_seconds(context))
    for name in contexts:
        show(f"one step, {name}, ms of CPU", 1000 * seconds[name])
    show("record_ops / DebugMode", seconds["record_ops"] / seconds["DebugMode"], at_most=1)


def write_repeated(source, target, operators, inserted):
    """The recorded step again and again, as micro-batches of one step, with stray copies."""
    header, *lines = msgspec.json.Decoder(TraceLine).decode_lines(source.read_bytes())
    entries = [line for line in lines if isinstance(line, Entry) and line.kind in ("op", "view")]
    generator, index = random.Random(0), itertools.count()
    with target.open("wb") as stream:
        stream.write(msgspec.json.encode(header) + b"\n")
        for entry in itertools.islice(itertools.cycle(entries), operators):
            extra = [generator.choice(entries)] if generator.random() < inserted else []
            for written in (*extra, entry):
                written.index = next(index)
                stream.write(msgspec.json.encode(written) + b"\n")
        stream.write(msgspec.json.encode(Footer(entries=next(index), complete=True)) + b"\n")


def comparing(folder):
    source, baseline, candidate = folder / "ops/rank0.jsonl", folder / "a", folder / "b"
    costs = []
    for operators in SIZES:
        write_repeated(source, baseline, operators, 0)
        write_repeated(source, candidate, operators, INSERTED)
        costs.append(measure(PARITY, "compare-ops", baseline, candidate, exit_code=1, repeats=2))
        show(f"compare-ops, {operators:,} operators", costs[-1])
    growth = costs[1].cpu_seconds / costs[0].cpu_seconds / (SIZES[1] / SIZES[0])
    show("time for each operator, large / small", growth, at_most=1.25)
    show("peak memory, MiB", costs[1].mib, at_most=1024)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        recording(Path(scratch))
        comparing(Path(scratch))
