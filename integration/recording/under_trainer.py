"""The Hugging Face Trainer on ranks: `python -m integration.recording.under_trainer DIR`."""

import os
import sys

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed  # noqa: F401
import torch
import torch.distributed as dist
import transformers
from accelerate import ParallelismConfig
from accelerate.state import AcceleratorState
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from integration.recording.launch import STEPS, launch
from parity_cli.capture.huggingface import RecorderCallback

SAMPLES = 4


def train(path, *, tp=False, **arguments):
    AcceleratorState._reset_state(reset_partial_state=True)
    text = torch.randint(32, (STEPS * SAMPLES, 10), generator=torch.Generator().manual_seed(0))
    settings = TrainingArguments(
        path.with_suffix(".output"),
        per_device_train_batch_size=SAMPLES if tp else SAMPLES // dist.get_world_size(),
        max_steps=STEPS,
        learning_rate=1e-3,
        adam_epsilon=1e-6,
        max_grad_norm=0.1,
        optim="adamw_torch",
        save_strategy="no",
        use_cpu="deepspeed" not in arguments,
        report_to=[],
        disable_tqdm=True,
        **arguments,
    )
    spread = (
        {"distributed_config": transformers.distributed.DistributedConfig(tp_size=2)} if tp else {}
    )
    model = LlamaForCausalLM.from_pretrained(path.with_name("model"), **spread)
    trainer = Trainer(model, settings, train_dataset=[{"input_ids": t, "labels": t} for t in text])
    trainer.add_callback(RecorderCallback(trainer, path))
    trainer.train()
    return trainer


def main(folder):
    if dist.get_world_size() == 2:
        ParallelismConfig._validate_accelerator = lambda *_: None  # it wants accelerators
        train(folder / "tp", tp=True)
        return
    train(folder / "one")
    # Accelerate starts DeepSpeed on several ranks only where it finds accelerators.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile for minutes
    auto = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_clipping"], "auto")
    zero = {"zero_optimization": {"stage": 2, "reduce_bucket_size": 5000}}
    assert train(folder / "zero2", deepspeed=auto | zero).is_deepspeed_enabled


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    config = LlamaConfig(vocab_size=32, num_attention_heads=2, **sizes)
    LlamaForCausalLM(config).save_pretrained(f"{sys.argv[1]}/model")
    launch(main, 1, 2)
