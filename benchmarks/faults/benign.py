"""Changes that leave the mathematics alone and only move rounding errors."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from benchmarks.faults.models import IGNORED
from benchmarks.faults.setting import CONTROLS
from benchmarks.faults.training import Trainer
from benchmarks.faults.variants import variant


def replace_forward(model, kinds, forward):
    for module in model.modules():
        if isinstance(module, kinds):
            module.forward = partial(forward, module)


@variant()
class Rerun(Trainer):
    pass


@variant()
class CleanResume(Trainer):
    resumes = True


@variant()
class TwoMicroBatches(Trainer):
    micro_batches = 2


@variant()
class EightMicroBatches(Trainer):
    micro_batches = 8


@variant()
class FusedOptimizer(Trainer):
    adamw = Trainer.adamw | {"foreach": None, "fused": True}


@variant()
class ForeachOptimizer(Trainer):
    adamw = Trainer.adamw | {"foreach": True}


@variant()
class RoundedWeights(Trainer):
    """A control that calibration has not seen."""

    control = CONTROLS + 1


@variant()
class Recomputation(Trainer):
    def prepare(self):
        for block in self.model.blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)


@variant(needs="attention")
class UnfusedAttention(Trainer):
    def prepare(self):
        for block in self.model.blocks:
            block.attn.fused = False


@variant(needs="convolution")
class UnfoldedConvolution(Trainer):
    def prepare(self):
        def convolve(layer, x):
            patches = F.unfold(x, 3, padding=1).mT
            return F.linear(patches, layer.weight.flatten(1), layer.bias).mT.unflatten(
                2, x.shape[2:]
            )

        replace_forward(self.model, nn.Conv2d, convolve)


@variant()
class SplitProducts(Trainer):
    """Each layer sums two partial products, as under row-wise tensor parallelism."""

    def prepare(self):
        def split(layer, x):
            linear = isinstance(layer, nn.Linear)
            apply = F.linear if linear else partial(F.conv2d, padding=1)
            inputs, weights = x.chunk(2, -1 if linear else 1), layer.weight.chunk(2, 1)
            return apply(inputs[0], weights[0], layer.bias) + apply(inputs[1], weights[1])

        replace_forward(self.model, (nn.Linear, nn.Conv2d), split)


@variant()
class UnfusedNorms(Trainer):
    def prepare(self):
        def normalise(layer, x):
            grouped = isinstance(layer, nn.GroupNorm)
            rows = x.float().reshape(len(x), layer.num_groups, -1) if grouped else x.float()
            if not isinstance(layer, nn.RMSNorm):
                rows = rows - rows.mean(-1, keepdim=True)
            unit = (rows / (rows.square().mean(-1, keepdim=True) + layer.eps).sqrt()).view(x.shape)
            shape = (-1, 1, 1) if grouped else (-1,)
            scaled = unit * layer.weight.view(shape)
            return scaled if isinstance(layer, nn.RMSNorm) else scaled + layer.bias.view(shape)

        replace_forward(self.model, (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm), normalise)


@variant()
class UnfusedLoss(Trainer):
    def summed_loss(self, logits, targets):
        chosen = logits.gather(1, targets.clamp(min=0)[:, None])[:, 0]
        return ((logits.logsumexp(1) - chosen) * (targets != IGNORED)).sum()


@variant()
class PreciseHead(Trainer):
    """The last layer computes in float64, and rounds its result as before."""

    def prepare(self):
        def project(layer, x):
            bias = None if layer.bias is None else layer.bias.double()
            precise = F.linear(x.double(), layer.weight.double(), bias)
            return precise.to(torch.bfloat16 if torch.is_autocast_enabled("cpu") else x.dtype)

        replace_forward(self.model.head, nn.Linear, project)


@variant()
class FlatClipping(Trainer):
    """The norm of one flat buffer, not the norm of the tensors' norms."""

    def clip(self):
        gradients = [parameter.grad for parameter in self.model.parameters()]
        norm = torch.cat([gradient.flatten() for gradient in gradients]).square().sum().sqrt()
        torch.nn.utils.clip_grads_with_norm_(self.model.parameters(), self.max_norm, norm)
        return norm


@variant()
class SeveralChanges(SplitProducts, UnfusedNorms, UnfusedLoss, FusedOptimizer):
    micro_batches = 4

    def prepare(self):
        SplitProducts.prepare(self)
        UnfusedNorms.prepare(self)
