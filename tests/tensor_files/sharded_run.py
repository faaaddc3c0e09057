"""One rank of a real gloo run that saves checkpoints: RANK WORLD_SIZE FOLDER."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._pytree import tree_map_only


def new_model():
    """Sizes that 2 and 3 ranks split unevenly, down to an empty share."""
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.ReLU(), torch.nn.Linear(7, 2))


def save_sharded(folder, mesh):
    fsdp = fully_shard(new_model(), mesh=mesh)
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    for kind, model in {"fsdp": fsdp, "tp": parallelize_module(new_model(), mesh, plan)}.items():
        dcp.save(model.state_dict(), checkpoint_id=folder / kind)
    dcp.save(fsdp.state_dict(), checkpoint_id=folder / "separately", use_collectives=False)
    torch.save(fsdp.state_dict(), folder / f"rank{dist.get_rank()}.pt")

    optimizer = torch.optim.AdamW(fsdp.parameters())
    fsdp(torch.randn(4, 5)).sum().backward()
    optimizer.step()
    state = {"model": fsdp.state_dict(), "optimizer": optimizer.state_dict(), "step": 1}
    dcp.save(state, checkpoint_id=folder / "trained")
    whole = tree_map_only(DTensor, DTensor.full_tensor, state)
    if dist.get_rank() == 0:
        torch.save(whole, folder / "trained.pt")
        torch.save(dict(new_model().state_dict()), folder / "whole.pt")


if __name__ == "__main__":
    rank, ranks, folder = int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=ranks)
    save_sharded(folder, init_device_mesh("cpu", (ranks,)))
    dist.barrier()
    os._exit(0)  # tearing gloo down can hang, and everything is on disk
