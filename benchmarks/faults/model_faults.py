"""Faults of the model: its forward pass, its backward pass and the conversion of its weights."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.faults.training import Trainer
from benchmarks.faults.variants import variant


def change_output(module, change):
    module.register_forward_hook(lambda _module, _inputs, output: change(output))


@variant("forward", step=1, site="norm")
class WrongNormEpsilon(Trainer):
    def prepare(self):
        self.site("norm").eps = 1e-3


@variant("forward", step=1, site="activation")
class WrongActivation(Trainer):
    def prepare(self):
        was_relu = isinstance(self.site("activation"), nn.ReLU)
        self.site("activation").forward = F.gelu if was_relu else F.relu


@variant("forward", step=1, site="attention")
class UnscaledAttention(Trainer):
    def prepare(self):
        self.site("attention").scale = 1.0


@variant("forward", step=1, site="attention")
class LeakingMask(Trainer):
    def prepare(self):
        self.site("attention").lookahead = 1


@variant("forward", step=1, site="convolution")
class WrongPadding(Trainer):
    def prepare(self):
        self.site("convolution").padding_mode = "replicate"


@variant("forward", step=1, site="branch")
class DropoutLeftOn(Trainer):
    def prepare(self):
        change_output(self.site("branch"), lambda output: F.dropout(output, 0.02))


@variant("forward", step=6, site="branch", causes=("scaled",))
class LateScaledBranch(Trainer):
    def prepare(self):
        change_output(self.site("branch"), lambda output: output * (0.5 if self.step >= 6 else 1))


@variant("forward", step=1, site="rotary", causes=("config",))
class WrongRopeTheta(Trainer):
    def prepare(self):
        self.config["rope_theta"] = 500_000.0
        for block in self.model.blocks:
            block.attn.rope_theta = self.config["rope_theta"]


@variant("forward", step=1, site="norm", causes=("config",))
class ChangedNormSetting(Trainer):
    def prepare(self):
        self.config["norm_eps"] = 1e-2
        for module in self.model.modules():
            if hasattr(module, "eps"):
                module.eps = self.config["norm_eps"]


def change_input_gradient(module, change):
    def intercept(_module, inputs):
        alias = inputs[0].view_as(inputs[0])
        alias.register_hook(change)
        return alias

    module.register_forward_pre_hook(intercept)


@variant("backward", step=1, site="activation", causes=("scaled",))
class WrongDerivative(Trainer):
    def prepare(self):
        change_input_gradient(self.site("activation"), lambda gradient: gradient * 0.9)


@variant("backward", step=1, site="square", causes=("zeroed",))
class LostGradient(Trainer):
    def prepare(self):
        self.site("square").weight.register_hook(torch.zeros_like)


@variant("backward", step=1, site="square", causes=("transposed",))
class TransposedGradient(Trainer):
    def prepare(self):
        self.site("square").weight.register_hook(lambda gradient: gradient.transpose(0, 1))


@variant("conversion", step=1, site="square", causes=("transposed",))
class TransposedWeight(Trainer):
    def prepare(self):
        weight = self.site("square").weight
        weight.copy_(weight.transpose(0, 1).clone())


@variant("conversion", step=1, site="square", causes=("permuted",))
class InterleavedRows(Trainer):
    def prepare(self):
        weight = self.site("square").weight
        weight.copy_(torch.cat([weight[0::2], weight[1::2]]))


@variant("conversion", step=1, site="square", causes=("swapped",))
class WrongLayer(Trainer):
    def prepare(self):
        self.site("square").weight.copy_(self.site("twin").weight)


@variant("conversion", step=1, site="branch", causes=("zeroed",))
class LostShard(Trainer):
    def prepare(self):
        self.site("branch").weight.chunk(2)[1].zero_()


@variant("conversion", step=1, site="branch", causes=("localized",))
class CorruptRow(Trainer):
    def prepare(self):
        self.site("branch").weight[3].normal_(std=0.05)


@variant("conversion", step=1, site="square", causes=("cast",))
class NarrowedWeight(Trainer):
    def prepare(self):
        weight = self.site("square").weight
        narrower = {"fp32": torch.bfloat16, "bf16": torch.float8_e5m2}[self.setting.precision]
        weight.copy_(weight.to(narrower))
