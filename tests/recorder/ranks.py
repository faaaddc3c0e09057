"""Every multi-process scenario in one launch: `python -m tests.recorder.ranks DIR`."""

import os
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.fsdp
import torch.distributed.pipelining
import torch.distributed.tensor.parallel
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from examples import layouts, train
from examples.gpt import make_model
from parity_cli.capture import Recorder
from parity_cli.capture.recorder.shards import Held
from tests.recorder.layouts import context_parallel, fsdp1, sequence_parallel
from tests.recorder.runs import SETTINGS, STEPS

WORLD = 4
TARGET = "blocks.1.up.weight"


def target(model):
    return next(p for name, p in model.named_parameters() if name.endswith(TARGET))


def hsdp(model, mesh):
    layouts.fsdp(model, mesh)
    return layouts.Layout(model, dist.group.WORLD)


def checkpointed_fsdp(model, mesh):
    for name, block in model.blocks.items():
        model.blocks[name] = checkpoint_wrapper(block)
    return layouts.sharded(model, mesh)


def by_hand(model, mesh):
    return layouts.Layout(model, mesh["data"].get_group())


def reduce_by_hand(mesh, *, forget=None, average=True):
    def after_backward(model, step):
        for name, parameter in model.named_parameters():
            if name != forget or step < 2:
                dist.all_reduce(parameter.grad, group=mesh["data"].get_group())
                parameter.grad /= mesh["data"].size() if average else 1

    return after_backward


def swap_shards(mesh):
    def after_backward(model, step):
        if step == 2:
            gradient = target(model).grad
            other = gradient.full_tensor().chunk(2)[1 - mesh["data"].get_local_rank()]
            gradient.to_local().copy_(other)

    return after_backward


def plain_shards(model, mesh):
    """The first MLP cut by hand; its partial sums are never joined, which is of no account."""
    block, rank = model.blocks["0"], mesh["model"].get_local_rank()
    block.up.weight.data = block.up.weight.data.chunk(2)[rank].clone()
    block.up.bias.data = torch.zeros(len(block.up.weight))
    block.down.weight.data = block.down.weight.data.chunk(2, dim=1)[rank].clone()
    return by_hand(model, mesh)


def sharded_too(spread, model, mesh):
    return layouts.sharded(spread(model, mesh).model, mesh)


def flip_in_fsdp1(mesh):
    def after_backward(model, step):
        gradient = model.blocks["1"].up.weight.grad
        if step == 2 and gradient is not None:
            gradient.neg_()

    return after_backward


def replace_target(mesh):
    """The optimizer goes on with the old parameter and its gradient."""

    def after_backward(model, step):
        if step == STEPS:
            layer = model.blocks["1"].up
            successor = torch.nn.Parameter(layer.weight.detach().clone())
            successor.grad, layer.weight = layer.weight.grad, successor

    return after_backward


def check_placements(mesh):
    """Each element of the tensor is its own index."""
    whole = torch.arange(12 * 7).view(12, 7)
    strided = partial(_StridedShard, split_factor=2)
    for placements in (
        [Replicate(), strided(0)],
        [_StridedShard(1, split_factor=3), Shard(0)],
        [strided(0), Shard(0)],
        [Shard(1), Shard(1)],
    ):
        held = Held.of(distribute_tensor(whole, mesh, placements, src_data_rank=None))
        assert held.region.indices().tolist() == held.values.flatten().tolist(), placements


# name -> (data, model) sizes, layout, options of `train`, a maker of `after_backward`
SCENARIOS = {
    "ddp": ((2, 1), layouts.ddp, {}, None),
    "ddp_accumulated": ((2, 1), layouts.ddp, {"micro_batches": 3}, None),
    "fsdp2": ((2, 1), layouts.sharded, {}, None),
    "fsdp3": ((3, 1), layouts.sharded, {}, None),
    "fsdp_checkpointed": ((2, 1), checkpointed_fsdp, {}, None),
    "hsdp": ((2, 2), hsdp, {}, None),
    "tp": ((1, 2), layouts.tensor_parallel, {}, None),
    "fsdp_tp": ((2, 2), layouts.tensor_parallel, {}, None),
    "pipeline": ((1, 2), layouts.pipeline, {"micro_batches": 3}, None),
    "by_hand": ((2, 1), by_hand, {}, reduce_by_hand),
    "sign_flip": ((3, 1), layouts.sharded, {}, lambda mesh: train.flip_a_sign),
    "pipeline_flip": ((1, 2), layouts.pipeline, {}, lambda mesh: train.flip_a_sign),
    "swapped_shards": ((2, 1), layouts.sharded, {}, swap_shards),
    "no_all_reduce": ((2, 1), by_hand, {}, lambda mesh: reduce_by_hand(mesh, forget=TARGET)),
    "summed": ((2, 1), by_hand, {}, lambda mesh: reduce_by_hand(mesh, average=False)),
    "control": ((2, 2), layouts.tensor_parallel, {"control": 1, "steps": 1}, None),
    "plain_shards": ((1, 2), plain_shards, {"steps": 1}, None),
    "fsdp1": ((3, 1), fsdp1, {}, None),
    "fsdp1_original": ((3, 1), partial(fsdp1, use_orig_params=True), {}, None),
    "fsdp1_flip": ((3, 1), partial(fsdp1, use_orig_params=True), {}, flip_in_fsdp1),
    "fsdp1_control": ((2, 1), fsdp1, {"control": 1, "steps": 1}, None),
    "fsdp_replaced": ((2, 1), layouts.sharded, {}, replace_target),
    "sequence": ((2, 2), lambda *given: sharded_too(sequence_parallel, *given), {}, None),
    "sequence_fault": ((1, 2), partial(sequence_parallel, residual=1.01), {"steps": 1}, None),
}
CONTEXTS = {
    "context": {},
    "context_zigzag_parts": {"order": "zigzag", "whole": False},
    "context_fault": {"remote_gradients": False},
}


def run_scenario(path, sizes, spread, options, make_hook):
    members = torch.arange(sizes[0] * sizes[1])
    mesh = DeviceMesh("cpu", members.view(sizes), mesh_dim_names=("data", "model"))
    group = dist.new_group(members.tolist())
    if dist.get_rank() in members:
        layout = spread(make_model(SETTINGS), mesh)
        hook = make_hook and make_hook(mesh)
        train.train(
            path, layout, SETTINGS, after_backward=hook, group=group, **{"steps": STEPS} | options
        )


def same_weights_on_and_off(folder):
    """Also that a refusal to overwrite reaches every rank, and that layouts are recorded."""
    mesh = DeviceMesh("cpu", torch.arange(WORLD).view(WORLD, 1), mesh_dim_names=("data", "model"))
    models = []
    for recorded in (False, True):
        model = layouts.sharded(make_model(SETTINGS), mesh).model
        optimizer = torch.optim.AdamW(model.parameters())
        inputs = torch.full((2, SETTINGS.context), dist.get_rank())
        with torch.no_grad():
            model(inputs)  # leaves the root's parameters gathered
        recorder = Recorder(folder / "world", model, optimizer) if recorded else None
        for _ in range(2):
            model.unshard()  # as a loop does that prefetches
            if recorder:
                recorder.batch(inputs)
                assert not hasattr(model.head.weight, "placements")
            loss = model(inputs).square().mean()
            loss.backward()
            optimizer.step()
            if recorder:
                recorder.step(loss=loss, rank_number=dist.get_rank())
            optimizer.zero_grad()
        models.append([p.to_local() for p in model.parameters()])
    recorder.before_save("ckpt/global_step_2")
    recorder.after_load("ckpt/global_step_2")
    recorder.close()
    identical = all(map(torch.equal, *models))
    try:
        Recorder(folder / "world", model, optimizer)
    except FileExistsError:
        (folder / f"rank{dist.get_rank()}.txt").write_text(f"refused, identical={identical}")


def main(rank, folder):
    store = dist.FileStore(str(folder / "store"), WORLD)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=WORLD, timeout=timedelta(minutes=5)
    )
    for name, scenario in SCENARIOS.items():
        run_scenario(folder / name, *scenario)
    mesh = DeviceMesh("cpu", torch.arange(WORLD).view(2, 2), mesh_dim_names=("data", "model"))
    for name, options in CONTEXTS.items():
        context_parallel(folder / name, mesh, **options)
    check_placements(mesh)
    same_weights_on_and_off(folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    # Forking after the imports pays for them once.
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]),), WORLD, start_method="fork")
