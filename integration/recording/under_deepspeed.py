"""`python -m integration.recording.under_deepspeed DIR`"""

import os
import sys

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
import torch.distributed as dist

from examples.gpt import Settings, global_batch, loss_of, make_model
from integration.recording.launch import FAULTY_STEP, STEPS, launch, note_refusal
from parity_cli.capture import Recorder

SETTINGS = Settings(width=24, vocabulary=37, layers=2)
TARGET = "blocks.1.up.weight"
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8}}
BF16 = {"bf16": {"enabled": True}}
OFFLOAD = {"offload_optimizer": {"device": "cpu", "pin_memory": False}}

# name -> ZeRO's settings, other settings, options of `train`
SCENARIOS = {
    # Before any ZeRO-3, which replaces `functional.linear` for good and so reorders reductions.
    "zero2_again": ({"stage": 2}, {}, {"hand": "client"}),
    **{f"zero{stage}": ({"stage": stage}, {}, {}) for stage in range(4)},
    **{f"zero{stage}_fault": ({"stage": stage}, {}, {"fault": True}) for stage in range(4)},
    "zero3_again": ({"stage": 3}, {}, {"hand": "client"}),
    "zero2_round_robin": ({"stage": 2, "round_robin_gradients": True}, {}, {"micro_batches": 2}),
    "zero2_offload": ({"stage": 2, **OFFLOAD}, {}, {}),
    "zero3_offload": ({"stage": 3, **OFFLOAD}, {}, {}),
    "zero3_sub_groups": (
        {"stage": 3, "sub_group_size": 2000, "stage3_param_persistence_threshold": 50},
        {},
        {"micro_batches": 2},
    ),
    **{f"zero{stage}_control": ({"stage": stage}, {}, {"control": 1}) for stage in (2, 3)},
    **{f"zero{stage}_bf16": ({"stage": stage}, BF16, {}) for stage in (0, 2, 3)},
    "zero1_bf16": ({"stage": 1}, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}, {}),
    **{f"zero{stage}_fp16": ({"stage": stage}, FP16, {}) for stage in (2, 3)},
    # Without ZeRO, this release divides the gradients by a scale that it never gave the loss.
    "zero0_fp16": ({"stage": 0}, {"fp16": {"enabled": True, "loss_scale": 1}}, {}),
    "zero2_overflow": ({"stage": 2}, FP16, {"overflow": True}),
}


def model_and_optimizer():
    """With tied and frozen parameters, and two groups."""
    model = make_model(SETTINGS)
    model.head.weight = model.tokens.weight
    model.tokens.weight.data *= 0.1
    model.blocks["0"].up.weight.requires_grad_(False)
    trainable = [tensor for tensor in model.parameters() if tensor.requires_grad]
    groups = [
        {"params": [tensor for tensor in trainable if tensor.ndim > 1]},
        {"params": [tensor for tensor in trainable if tensor.ndim == 1], "weight_decay": 0.0},
    ]
    return model, torch.optim.AdamW(groups, SETTINGS.learning_rate, eps=1e-6, weight_decay=0.1)


def train_alone(path, **options):
    model, optimizer = model_and_optimizer()
    with Recorder(path, model, optimizer, **options) as rec:
        for step in range(1, STEPS + 1):
            rec.batch(batch := global_batch(SETTINGS, step))
            loss = loss_of(model(batch["inputs"]), batch["targets"])
            loss.backward()
            rec.before_clip()
            torch.nn.utils.clip_grad_norm_(model.parameters(), SETTINGS.max_grad_norm)
            optimizer.step()
            rec.step(loss=loss)
            optimizer.zero_grad()


def make_engine(model, optimizer, zero, settings, micro_batches=1):
    small = {"reduce_bucket_size": 5000, "stage3_param_persistence_threshold": 0}
    config = {
        "train_batch_size": SETTINGS.batch_size,
        "gradient_accumulation_steps": micro_batches,
        "gradient_clipping": SETTINGS.max_grad_norm,
        "zero_optimization": small | zero,
        "zero_force_ds_cpu_optimizer": False,
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config | settings)[0]


def train(
    path, zero, settings, *, micro_batches=1, fault=False, overflow=False, hand="engine", **options
):
    model, optimizer = model_and_optimizer()
    step = 0
    if fault:
        model.get_parameter(TARGET).register_hook(lambda g: g * 2 if step == FAULTY_STEP else g)
    engine = make_engine(model, optimizer, zero, settings, micro_batches)
    given = (engine, engine.optimizer) if hand == "engine" else (model, optimizer)
    with Recorder(path, *given, **options) as rec:
        for step in range(1, STEPS + 1):
            total = 0
            for index in range(micro_batches):
                batch = {
                    name: field.chunk(dist.get_world_size())[dist.get_rank()].chunk(micro_batches)[
                        index
                    ]
                    for name, field in global_batch(SETTINGS, step).items()
                }
                rec.batch(batch)
                loss = loss_of(engine(batch["inputs"]), batch["targets"])
                engine.backward(loss * (1e6 if overflow and step == FAULTY_STEP else 1))
                engine.step()
                total += loss.item() / micro_batches
            rec.step(loss=total)


def without_the_engines_optimizer(path):
    model, optimizer = model_and_optimizer()
    make_engine(model, optimizer, {"stage": 3}, {})
    Recorder(path, model, torch.optim.SGD(model.parameters()))


def on_one_rank_alone(path):
    engine = make_engine(*model_and_optimizer(), {"stage": 2}, {})
    Recorder(path, engine, engine.optimizer, group=dist.new_subgroups(1)[0])


def main(folder):
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile for minutes
    deepspeed.init_distributed("gloo")
    for name, (zero, settings, options) in SCENARIOS.items():
        train(folder / name, zero, settings, **options)
    for attempt in (without_the_engines_optimizer, on_one_rank_alone):
        path = folder / attempt.__name__
        note_refusal(path, lambda attempt=attempt, path=path: attempt(path))


if __name__ == "__main__":
    launch(main, 3)
    train_alone(f"{sys.argv[1]}/one")
    train_alone(f"{sys.argv[1]}/one_control", control=1)
