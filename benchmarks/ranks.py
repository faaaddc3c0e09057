"""Distributed checkpoints of many ranks, each written by torch's own writer in one process."""

import multiprocessing
import tempfile
import warnings
from pathlib import Path

import torch
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from benchmarks.checkpoints import DCP_LOAD
from benchmarks.harness import PARITY, PYTHON, measure, show


class Rows(DefaultSavePlanner):
    """Gives each rank its share of the rows."""

    def __init__(self, state, ranks):
        self.state, self.ranks = state, ranks

    def plan(self, rank):
        items = []
        for name, tensor in self.state.items():
            rows, columns = len(tensor) // self.ranks, tensor.shape[1]
            chunk = ChunkStorageMetadata(torch.Size([rank * rows, 0]), torch.Size([rows, columns]))
            data = TensorWriteData(chunk, TensorProperties(tensor.dtype), tensor.shape)
            index = MetadataIndex(name, chunk.offsets)
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)

    def resolve_data(self, item):
        chunk = item.tensor_data.chunk
        return self.state[item.index.fqn].narrow(0, chunk.offsets[0], chunk.sizes[0]).clone()


def weights(count, rows):
    torch.manual_seed(0)
    return {f"layers.{at}.weight": torch.randn(rows, 32).bfloat16() for at in range(count)}


def save(folder, state, ranks):
    planner, writer = Rows(state, ranks), FileSystemWriter(folder, sync_files=False)
    writer.set_up_storage_writer(True)
    plans = [writer.prepare_local_plan(planner.plan(rank)) for rank in range(ranks)]
    plans, metadata = create_default_global_save_plan(plans)
    plans = writer.prepare_global_plan(plans)
    writer.finish(metadata, [writer.write_data(plan, planner).wait() for plan in plans])
    return folder


def save_without_collectives(folder, state, ranks):
    planner = Rows(state, ranks)
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    for rank in range(ranks):
        writer = FileSystemWriter(folder, sync_files=False)
        writer.set_up_storage_writer(True, rank=rank, use_collectives=False)
        plan = writer.prepare_local_plan(planner.plan(rank))
        own = {item.index.fqn: item.tensor_data for item in plan.items}
        listed = {n: TensorStorageMetadata(t.properties, t.size, [t.chunk]) for n, t in own.items()}
        writer.finish(Metadata(listed), [writer.write_data(plan, planner).wait()])
    return folder


def write_all(folder):
    """Side by side, since torch takes far longer to write a chunk than parity to compare it."""
    torch.set_num_threads(1)
    sharded, alone = weights(300, 256), weights(10, 1000)
    jobs = [(save, sharded, 128), (save, sharded, 64)]
    jobs += [(save_without_collectives, alone, ranks) for ranks in (1000, 100)]
    writers = [
        multiprocessing.get_context("fork").Process(
            target=write, args=(Path(folder, f"{ranks}"), state, ranks)
        )
        for write, state, ranks in jobs
    ]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
        assert writer.exitcode == 0


def main():
    with tempfile.TemporaryDirectory() as folder:
        write_all(folder)
        sides = Path(folder, "128"), Path(folder, "64")
        ours = measure(PARITY, "compare-checkpoints", *sides)
        theirs = measure(PYTHON, "-c", DCP_LOAD, *sides, repeats=1)
        show("300 tensors, 128 ranks against 64, parity", ours)
        show("300 tensors, 128 ranks against 64, torch", theirs)
        show("times faster", theirs.seconds / ours.seconds, at_least=6)
        costs = []
        for ranks in (100, 1000):
            side = Path(folder, f"{ranks}")
            costs.append(measure(PARITY, "compare-checkpoints", side, side))
            show(f"saved without collectives by {ranks:,} ranks", costs[-1])
        show("time at ten times the ranks", costs[1].seconds / costs[0].seconds, at_most=10)


if __name__ == "__main__":
    main()
