"""The files that people save without parity: curves, first-step tensors and final weights."""

import json
from collections import defaultdict
from functools import partial

import numpy as np
import torch
from safetensors.torch import save_file

METRICS, FIRST_STEP, WEIGHTS = "metrics.jsonl", "step1.npz", "model.safetensors"


class PlainFiles:
    """Everything is stored as float32, whatever the precision of the run."""

    def __init__(self, folder, trainer):
        self.folder, self.trainer, self.model = folder, trainer, trainer.model
        self.rows = []
        self.taps = defaultdict(dict)  # name -> micro-batch -> tensor
        self.micro_batch = 0

    def __enter__(self):
        self.hooks = [
            module.register_forward_hook(partial(self._tap_output, name))
            for name, module in self.model.named_modules()
            if name and not isinstance(module, torch.nn.Sequential)
        ]
        self.folder.mkdir(parents=True, exist_ok=True)
        return self

    def __exit__(self, *_):
        (self.folder / METRICS).write_text("".join(json.dumps(row) + "\n" for row in self.rows))
        weights = {name: value.clone() for name, value in self.model.state_dict().items()}
        save_file({name: w.contiguous() for name, w in weights.items()}, self.folder / WEIGHTS)

    def _tap(self, name, tensor):
        self.taps[name][self.micro_batch] = tensor.detach().float().clone()

    def _tap_output(self, name, _module, _inputs, output):
        self._tap(f"act/{name}", output)
        if output.requires_grad:
            output.register_hook(partial(self._tap, f"act_grad/{name}"))

    def batch(self, _batch):
        self.micro_batch += 1

    def before_clip(self):
        if self.rows:
            return
        for hook in self.hooks:
            hook.remove()
        for name, parameter in self.model.named_parameters():
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            self._tap(f"grad/{name}", gradient)
        joined = {name: torch.cat([*parts.values()]).numpy() for name, parts in self.taps.items()}
        np.savez(self.folder / FIRST_STEP, **joined)

    def step(self, loss):
        self.rows.append(
            {
                "step": self.trainer.step,
                "loss": float(loss),
                "grad_norm": self.trainer.gradient_norm,
                "lr": self.trainer.optimizer.param_groups[0]["lr"],
            }
        )
