"""The training loop. A variant is a subclass that changes one small part of it."""

from copy import deepcopy

import torch
from torch.nn import functional as F

from benchmarks.faults.models import ARCHITECTURES, IGNORED

ROUNDING = {"fp32": 2.0**-23, "bf16": 2.0**-8}
RESUME_STEP = 7
WARMUP_STEPS = 4


class Trainer:
    """The baseline: AdamW with warm-up and decay, and clipping."""

    micro_batches = 1
    max_norm = 0.5
    peak_learning_rate = 3e-3
    adamw = {"betas": (0.9, 0.95), "eps": 1e-8, "foreach": False}
    weight_decay = 0.1
    resumes = False
    control = None  # its number, where the run is a control

    def __init__(self, setting):
        self.setting = setting
        self.architecture = ARCHITECTURES[setting.architecture]
        self.config = {"architecture": setting.architecture, "seed": setting.seed}
        self.config |= {"norm_eps": 1e-5, "rope_theta": 10_000.0}
        self.step = 0
        torch.manual_seed(setting.seed)
        self.model = self.architecture.build()
        with torch.no_grad():
            self.prepare()
        self.optimizer = torch.optim.AdamW(self.parameter_groups(), **self.adamw)

    def site(self, role):
        return self.model.get_submodule(self.architecture.sites[role])

    def prepare(self):
        """Change the model before training."""

    def parameter_groups(self):
        parameters = list(self.model.parameters())
        return [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": self.weight_decay},
            {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0},
        ]

    def batch(self, index):
        return self.architecture.batch(self.setting.seed, index)

    def learning_rate(self, step):
        decay = 1 - 0.9 * step / self.setting.steps
        return self.peak_learning_rate * min(step / WARMUP_STEPS, 1) * decay

    def summed_loss(self, logits, targets):
        return F.cross_entropy(logits, targets, reduction="sum")

    def loss(self, logits, targets, labelled):
        """This micro-batch's share of the mean over all `labelled` targets of the step."""
        return self.summed_loss(logits, targets) / labelled

    def backward(self, loss):
        loss.backward()

    def reduce(self):
        """Change the gradients between the backward pass and clipping."""

    def clip(self):
        return torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.max_norm)

    def update(self):
        self.optimizer.step()

    def clear_gradients(self):
        self.optimizer.zero_grad()

    def restore(self, weights, optimizer_state):
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(optimizer_state)

    def train(self, observer):
        """`observer` is parity's Recorder, or anything with the same methods."""
        with observer:
            while self.step < self.setting.steps:
                self.step += 1
                if self.resumes and self.step == RESUME_STEP:
                    self.restore(*deepcopy((self.model.state_dict(), self.optimizer.state_dict())))
                self._train_step(observer)

    def _train_step(self, observer):
        rate = self.learning_rate(self.step)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        loss = self._accumulate(observer)
        self.reduce()
        observer.before_clip()
        self.gradient_norm = float(self.clip())
        self.update()
        observer.step(loss=loss)
        self.clear_gradients()

    def _accumulate(self, observer):
        batch = self.batch(self.step)
        labelled = (batch[1] != IGNORED).sum()
        total = 0
        for inputs, targets in zip(*(t.chunk(self.micro_batches) for t in batch), strict=True):
            observer.batch({"inputs": inputs, "targets": targets})
            with torch.autocast("cpu", enabled=self.setting.precision == "bf16"):
                logits = self.model(inputs)
            loss = self.loss(logits.float().flatten(0, -2), targets.flatten(), labelled)
            self.backward(loss)
            total += loss.detach()
        return total

    @torch.no_grad()
    def perturb(self, seed):
        """Move every weight by a rounding error, as a control run does."""
        generator = torch.Generator().manual_seed(seed)
        for weight in self.model.parameters():
            shift = torch.rand(weight.shape, generator=generator, dtype=torch.float64) * 2 - 1
            weight.copy_(weight * (1 + shift * ROUNDING[self.setting.precision]))
