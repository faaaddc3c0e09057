"""More ways to spread the example GPT: FSDP1, sequence parallelism and context parallelism."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, parallel
from torch.nn import functional

from examples.gpt import Block, global_batch, loss_of, make_model
from examples.layouts import Layout
from parity_cli.capture import Recorder
from tests.recorder.runs import SETTINGS, STEPS


@dataclass
class FlatLayout(Layout):
    def gradient_norm(self):
        return self.model.clip_grad_norm_(float("inf"))


def fsdp1(model, mesh, **options):
    group, cpu = mesh["data"].get_group(), torch.device("cpu")
    policy = ModuleWrapPolicy([Block])
    model = FullyShardedDataParallel(
        model, group, auto_wrap_policy=policy, device_id=cpu, **options
    )
    with torch.no_grad():
        model(torch.zeros(1, 1, dtype=torch.int64))  # leaves the root's parameters gathered
    return FlatLayout(model, group)


def sequence_parallel(model, mesh, *, residual=1.0):
    """As in torchtitan: between blocks, a rank has a stretch of positions as a plain tensor."""
    gather = partial(parallel.ColwiseParallel, input_layouts=Shard(1))
    scatter = partial(parallel.RowwiseParallel, output_layouts=Shard(1))
    for block in model.blocks.values():
        plan = {name: parallel.SequenceParallel() for name in ("attention_norm", "mlp_norm")}
        plan |= {f"attention.{name}": gather() for name in ("query", "key", "value")}
        plan |= {"up": gather(), "attention.out": scatter(), "down": scatter()}
        parallel.parallelize_module(block, mesh["model"], plan)
    cut = parallel.PrepareModuleInput(
        input_layouts=Replicate(), desired_input_layouts=Shard(1), use_local_output=True
    )
    join = parallel.PrepareModuleInput(
        input_layouts=Shard(1), desired_input_layouts=Replicate(), use_local_output=True
    )
    parallel.parallelize_module(model, mesh["model"], {"blocks.0": cut, "norm": join})
    if mesh["model"].get_local_rank() == 1:
        model.blocks["1"].register_forward_hook(lambda module, args, output: output * residual)
    return Layout(model, mesh["data"].get_group())


def context_parallel(path, mesh, *, order="contiguous", whole=True, remote_gradients=True):
    """Each rank has half of the positions. It gathers keys and values, and DDP spans all ranks."""
    context, data = mesh["model"], mesh["data"]
    quarters = torch.arange(SETTINGS.context).view(4, -1)
    held = quarters[[0, 1, 2, 3] if order == "contiguous" else [0, 3, 1, 2]].flatten()
    own = held.chunk(2)[context.get_local_rank()]

    def attend(self, hidden):
        query, *others = (
            projection(hidden).unflatten(-1, (-1, self.head_width)).transpose(1, 2).contiguous()
            for projection in (self.query, self.key, self.value)
        )
        gradient = [Partial() if remote_gradients else Replicate()]
        key, value = (
            DTensor.from_local(part, context, [Shard(2)]).full_tensor(grad_placements=gradient)
            for part in others
        )
        mixed = functional.scaled_dot_product_attention(query, key, value, own[:, None] >= held)
        return self.out(mixed.transpose(1, 2).flatten(2))

    model = make_model(SETTINGS)
    model.positions.register_forward_pre_hook(lambda *_: own)
    for block in model.blocks.values():
        block.attention.forward = partial(attend, block.attention)
    model = torch.nn.parallel.DistributedDataParallel(model, process_group=dist.group.WORLD)
    optimizer = torch.optim.AdamW(model.parameters(), SETTINGS.learning_rate, eps=1e-6)
    options = {"config": SETTINGS, "context_group": context, "context_order": order}
    with Recorder(path, model, optimizer, **options) as rec:
        for step in range(1, STEPS + 1):
            batch = Layout(model, data.get_group()).own_part(global_batch(SETTINGS, step))
            part = {name: field[:, own] for name, field in batch.items()}
            rec.batch(batch if whole else part)
            loss = loss_of(model(part["inputs"]), part["targets"])
            loss.backward()
            rec.before_clip()
            shrink = min(1.0, SETTINGS.max_grad_norm / Layout(model).gradient_norm().item())
            for parameter in model.parameters():
                parameter.grad *= shrink
            optimizer.step()
            rec.step(loss=loss)
            optimizer.zero_grad()
