"""Train the small GPT and record it.

python -m examples.train runs/one
torchrun --nproc-per-node 2 -m examples.train runs/fsdp --layout fsdp
parity compare runs/one runs/fsdp --policy examples/fp32.toml
"""

import argparse

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from examples.gpt import Settings, global_batch, loss_of, make_model
from examples.layouts import LAYOUTS, Layout
from parity_cli.capture import Recorder


def accumulate(model, batch, micro_batches, recorder):
    total = 0.0
    parts = (batch[name].chunk(micro_batches) for name in ("inputs", "targets"))
    for inputs, targets in zip(*parts, strict=True):
        recorder.batch({"inputs": inputs, "targets": targets})
        loss = loss_of(model(inputs), targets) / micro_batches
        loss.backward()
        total += loss.detach()
    return total


def run_schedule(schedule, layout, batch, recorder):
    recorder.batch(batch)
    if layout.pipeline_group.rank() == 0:
        schedule.step(batch["inputs"])
        return None  # only the last stage has a loss
    losses = []
    schedule.step(target=batch["targets"], losses=losses)
    return torch.stack(losses).mean()


def train(path, layout, settings, *, steps, micro_batches=1, after_backward=None, **options):
    model = layout.model
    optimizer = torch.optim.AdamW(model.parameters(), settings.learning_rate, eps=1e-6)
    schedule = layout.schedule(max(micro_batches, 2)) if layout.pipeline_group else None
    options = {"config": settings, "data_group": layout.data_group} | options
    with Recorder(path, model, optimizer, **options) as recorder:
        for step in range(1, steps + 1):
            batch = layout.own_part(global_batch(settings, step))
            if schedule is None:
                loss = accumulate(model, batch, micro_batches, recorder)
            else:
                loss = run_schedule(schedule, layout, batch, recorder)
            if after_backward is not None:
                after_backward(model, step)
            recorder.before_clip()
            shrink = min(1.0, settings.max_grad_norm / layout.gradient_norm().item())
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.grad *= shrink
            optimizer.step()
            recorder.step(loss=loss)
            optimizer.zero_grad()


def flip_a_sign(model, step):
    """A fault that no norm shows."""
    for name, parameter in model.named_parameters():
        if step >= 2 and name.endswith("blocks.1.up.weight"):
            parameter.grad.neg_()


def main():
    parser = argparse.ArgumentParser(description="Train a small GPT and record it.")
    parser.add_argument("path", help="the directory to record into")
    parser.add_argument("--layout", choices=LAYOUTS, help="needs torchrun")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--micro-batches", type=int, default=1)
    parser.add_argument("--flip-a-sign", action="store_true", help="plant a fault at step 2")
    arguments = parser.parse_args()

    settings = Settings()
    layout = Layout(make_model(settings))
    if arguments.layout:
        dist.init_process_group("gloo")
        spread, sharers = LAYOUTS[arguments.layout]
        shape = (dist.get_world_size() // sharers, sharers)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "model"))
        layout = spread(layout.model, mesh)
    train(
        arguments.path,
        layout,
        settings,
        steps=arguments.steps,
        micro_batches=arguments.micro_batches,
        after_backward=flip_a_sign if arguments.flip_a_sign else None,
    )
    if arguments.layout:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
