"""Ways to spread the GPT over ranks."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

from examples.gpt import loss_of


@dataclass
class Layout:
    model: nn.Module
    data_group: object = None  # the ranks that hold distinct samples
    pipeline_group: object = None

    def own_part(self, batch):
        if self.data_group is None:
            return batch
        ranks, rank = self.data_group.size(), self.data_group.rank()
        return {name: tensor.chunk(ranks)[rank] for name, tensor in batch.items()}

    def gradient_norm(self):
        """Of the whole model: `clip_grad_norm_` can neither mix layouts nor see other stages."""
        norms = [p.grad.norm() for p in self.model.parameters() if p.grad is not None]
        whole = [norm.full_tensor() if hasattr(norm, "full_tensor") else norm for norm in norms]
        squares = torch.stack(whole).square().sum()
        if self.pipeline_group is not None:
            dist.all_reduce(squares, group=self.pipeline_group)
        return squares.sqrt()

    def schedule(self, micro_batches):
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        group = self.pipeline_group
        stage = PipelineStage(self.model, group.rank(), 2, torch.device("cpu"), group=group)
        return Schedule1F1B(stage, micro_batches, loss_fn=loss_of)


def ddp(model, mesh):
    group = mesh["data"].get_group()
    return Layout(nn.parallel.DistributedDataParallel(model, process_group=group), group)


def fsdp(model, mesh, **options):
    """On a mesh of two dimensions, this is HSDP."""
    from torch.distributed.fsdp import fully_shard

    for module in (*model.blocks.values(), model):
        fully_shard(module, mesh=mesh, **options)


def sharded(model, mesh):
    fsdp(model, mesh["data"])
    return Layout(model, mesh["data"].get_group())


def tensor_parallel(model, mesh):
    from torch.distributed.tensor import parallel

    columns = ("attention.query", "attention.key", "attention.value", "up")
    for block in model.blocks.values():
        plan = {name: parallel.ColwiseParallel() for name in columns}
        plan |= {name: parallel.RowwiseParallel() for name in ("attention.out", "down")}
        parallel.parallelize_module(block, mesh["model"], plan)
    return (
        sharded(model, mesh) if mesh["data"].size() > 1 else Layout(model, mesh["data"].get_group())
    )


def pipeline(model, mesh):
    """Two stages."""
    names = list(model.blocks)
    if mesh["model"].get_local_rank() == 0:
        model.norm = model.head = None
        others = names[len(names) // 2 :]
    else:
        model.tokens = model.positions = None
        others = names[: len(names) // 2]
    for name in others:
        del model.blocks[name]
    return Layout(model, mesh["data"].get_group(), mesh["model"].get_group())


# Each layout, and the number of ranks that share one copy of the model's samples.
LAYOUTS = {
    "ddp": (ddp, 1),
    "fsdp": (sharded, 1),
    "tp": (tensor_parallel, 2),
    "pipeline": (pipeline, 2),
}
