"""Run on two gloo ranks: `python -m tests.ops.ranks FOLDER RANK` records every scenario."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from parity_cli.capture import record_ops
from tests.ops.models import Net, batch, record_step


def reduced_by_hand(run, rank, *, operation=dist.ReduceOp.SUM, twist=lambda x: x * 2):
    model = Net(twist)
    with record_ops(run, model):
        model(batch(rank)).sin().sum().backward()
        pending = [dist.all_reduce(p.grad, operation, async_op=True) for p in model.parameters()]
        for work in pending:
            work.wait()
        dist.barrier()


def exchange(run, rank):
    with record_ops(run):
        received = torch.empty(8, 8)
        for work in [dist.irecv(received, 1 - rank), dist.isend(batch(rank), 1 - rank)]:
            work.wait()
        dist.all_gather([torch.empty(8, 8) for _ in range(2)], received * 2)


def sharded(mesh):
    model = Net()
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(mesh):
    model = Net().blocks
    for block in model:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def main(folder, rank):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for side in "ab":
        reduced_by_hand(folder / f"sum-{side}", rank)
        exchange(folder / f"exchange-{side}", rank)
        replicated = torch.nn.parallel.DistributedDataParallel(Net())
        record_step(folder / f"ddp-{side}", replicated, data=batch(rank), steps=2)
        record_step(folder / f"fsdp-{side}", sharded(mesh), data=batch(rank), steps=2)
        record_step(folder / f"tp-{side}", tensor_parallel(mesh))
    reduced_by_hand(folder / "max", rank, operation=dist.ReduceOp.MAX)
    reduced_by_hand(folder / "one-rank", rank, twist=lambda x: x * (2 + rank))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
