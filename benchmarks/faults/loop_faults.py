"""Faults of the training loop: data, loss, reduction, clipping, optimizer and resume."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.faults.models import IGNORED
from benchmarks.faults.training import RESUME_STEP, Trainer
from benchmarks.faults.variants import variant


@variant("data", step=5)
class SkippedBatch(Trainer):
    def batch(self, index):
        return super().batch(index + (index >= 5))


@variant("data", step=9, causes=("data_repeat",))
class RepeatedEpoch(Trainer):
    def batch(self, index):
        return super().batch((index - 1) % 8 + 1)


@variant("data", step=4)
class MisalignedLabels(Trainer):
    def batch(self, index):
        inputs, targets = super().batch(index)
        return inputs, targets.roll(1, -1) if index == 4 else targets


@variant("loss", step=1, causes=("scaled",))
class UndividedLoss(Trainer):
    micro_batches = 2

    def loss(self, logits, targets, labelled):
        return super().loss(logits, targets, labelled) * self.micro_batches


@variant("loss", step=1, causes=("mean_of_means",))
class MeanOfMeans(Trainer):
    micro_batches = 2

    def loss(self, logits, targets, labelled):
        own = (targets != IGNORED).sum()
        return super().loss(logits, targets, own) / self.micro_batches


@variant("loss", step=1)
class SmoothedLabels(Trainer):
    def summed_loss(self, logits, targets):
        return F.cross_entropy(logits, targets, reduction="sum", label_smoothing=0.05)


@variant("loss", step=1, causes=("offset",))
class DoubledPartition(Trainer):
    """The softmax's denominator is summed over two ranks that each hold all of it."""

    def loss(self, logits, targets, labelled):
        return super().loss(logits, targets, labelled) + math.log(2)


@variant("backward", step=6)
class StaleGradients(Trainer):
    def clear_gradients(self):
        if self.step != 5:
            super().clear_gradients()


@variant("reduction", step=1, causes=("scaled",))
class SummedGradients(Trainer):
    def reduce(self):
        for parameter in self.model.parameters():
            parameter.grad *= 2


@variant("reduction", step=1, site="norm")
class UnreducedGradient(Trainer):
    """One weight keeps the gradient of its own half of the batch."""

    micro_batches = 2

    def backward(self, loss):
        weight = self.site("norm").weight
        own = None if weight.grad is None else weight.grad * self.micro_batches
        loss.backward()
        if own is not None:
            weight.grad = own


@variant("reduction", step=1, needs="tied", causes=("replica_drift",))
class UntiedHead(Trainer):
    def prepare(self):
        self.site("tied").weight = nn.Parameter(self.site("tied").weight.clone())


@variant("reduction", step=1, causes=("cast",), precisions=("fp32",))
class NarrowedReduction(Trainer):
    def reduce(self):
        for parameter in self.model.parameters():
            parameter.grad.copy_(parameter.grad.bfloat16())


@variant("clip", step=1, causes=("scaled",))
class NoClipping(Trainer):
    max_norm = math.inf


@variant("clip", step=1, causes=("scaled",))
class NormOverReplicas(Trainer):
    def clip(self):
        gradients = [parameter.grad for parameter in self.model.parameters()]
        norm = torch.nn.utils.get_total_norm(gradients) * math.sqrt(2)
        torch.nn.utils.clip_grads_with_norm_(self.model.parameters(), self.max_norm, norm)
        return norm


@variant("clip", step=1, causes=("scaled",))
class ClippedOneByOne(Trainer):
    def clip(self):
        norms = [torch.nn.utils.clip_grad_norm_(p, self.max_norm) for p in self.model.parameters()]
        return torch.stack(norms).norm()


@variant("optimizer", step=1, causes=("config",))
class WrongBeta(Trainer):
    adamw = Trainer.adamw | {"betas": (0.9, 0.999)}


@variant("optimizer", step=1, causes=("config",))
class WrongAdamEpsilon(Trainer):
    adamw = Trainer.adamw | {"eps": 1e-5}


@variant("optimizer", step=1, causes=("config",))
class NoWeightDecay(Trainer):
    weight_decay = 0.0


@variant("optimizer", step=1, causes=("config",))
class DecayedNorms(Trainer):
    def parameter_groups(self):
        return [group | {"weight_decay": self.weight_decay} for group in super().parameter_groups()]


@variant("optimizer", step=1, causes=("step_shift",))
class EarlySchedule(Trainer):
    def learning_rate(self, step):
        return super().learning_rate(step + 1)


@variant("optimizer", step=1, site="branch", causes=("frozen",))
class FrozenWeight(Trainer):
    def parameter_groups(self):
        groups = super().parameter_groups()
        frozen = self.site("branch").weight
        return [g | {"params": [p for p in g["params"] if p is not frozen]} for g in groups]

    def clear_gradients(self):
        self.model.zero_grad()


@variant("optimizer", step=8, site="branch", causes=("localized",))
class FlippedBit(Trainer):
    def update(self):
        super().update()
        if self.step == 8:
            weights = self.site("branch").weight.data.view(-1)
            weights.view(torch.int32)[weights.argmax()] ^= -(2**31)


@variant("resume", step=RESUME_STEP, causes=("state_lost", "zeroed"))
class LostMoments(Trainer):
    resumes = True

    def restore(self, weights, optimizer_state):
        super().restore(weights, optimizer_state | {"state": {}})


@variant("resume", step=RESUME_STEP, causes=("step_shift", "state_lost"))
class RestartedSchedule(Trainer):
    def learning_rate(self, step):
        return super().learning_rate(step if step < RESUME_STEP else step - RESUME_STEP + 1)


@variant("resume", step=RESUME_STEP, causes=("data_repeat",))
class RestartedLoader(Trainer):
    def batch(self, index):
        return super().batch(index if index < RESUME_STEP else index - RESUME_STEP + 1)


@variant("resume", step=RESUME_STEP, causes=("cast",), precisions=("fp32",))
class NarrowedCheckpoint(Trainer):
    resumes = True

    def restore(self, weights, optimizer_state):
        super().restore({name: w.bfloat16() for name, w in weights.items()}, optimizer_state)
