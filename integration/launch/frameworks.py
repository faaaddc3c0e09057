"""A tiny Llama in bfloat16 under each framework's usual loop. It knows nothing of parity."""

import argparse
import os
import sys
import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("loop")
parser.add_argument("--attention", default="sdpa")
parser.add_argument("--micro", type=int, default=1)
parser.add_argument("--scale", type=float, default=1.0)
args = parser.parse_args()

sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 50}
config = LlamaConfig(**sizes, num_hidden_layers=2, initializer_range=0.2, use_cache=False)
config._attn_implementation = args.attention
model = LlamaForCausalLM(config)
model.model.layers[1].self_attn.scaling *= args.scale
samples = [{"input_ids": text, "labels": text} for text in torch.randint(50, (40, 8))]
loader = torch.utils.data.DataLoader(samples, 4 // args.micro)


def adam(module):
    return torch.optim.AdamW(module.parameters(), 1e-3)


def trainer():
    from transformers import Trainer, TrainingArguments

    settings = TrainingArguments(
        "output",
        per_device_train_batch_size=4 // args.micro,
        gradient_accumulation_steps=args.micro,
        eval_strategy="steps",
        eval_steps=1,
        bf16=True,
        use_cpu=True,
        report_to=[],
    )
    Trainer(model, settings, train_dataset=samples, eval_dataset=samples[:2]).train()


def lightning():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, attention):
            super().__init__()
            self.save_hyperparameters()
            self.net = model

        def training_step(self, batch):
            return self.net(**batch).loss

        validation_step = training_step

        def configure_optimizers(self):
            return adam(self)

    lightning.Trainer(
        accelerator="cpu",
        precision="bf16-mixed",
        accumulate_grad_batches=args.micro,
        gradient_clip_val=0.5,
        max_epochs=1,
        logger=False,
    ).fit(Task(args.attention), loader, loader)


def accelerate():
    from accelerate import Accelerator

    runner = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=args.micro)
    prepared, optimizer, batches = runner.prepare(model, adam(model), loader)
    for batch in batches:
        with runner.accumulate(prepared):
            runner.backward(prepared(**batch).loss)
            if runner.sync_gradients:
                runner.clip_grad_norm_(prepared.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()


def deepspeed():
    import deepspeed

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile for minutes
    store = torch.distributed.FileStore(f"{tempfile.mkdtemp(dir='.')}/store", 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    settings = {
        "train_batch_size": 4,
        "gradient_accumulation_steps": args.micro,
        "gradient_clipping": 0.5,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 5000},
    }
    engine = deepspeed.initialize(model=model, optimizer=adam(model), config=settings)[0]
    for batch in loader:
        engine.backward(engine(**batch).loss)
        engine.step()


globals()[args.loop]()
