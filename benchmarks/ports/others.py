"""A convolutional network with its norms folded in, and a mixture of experts with a tie."""

import copy

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


def folded(resnet):
    """Hugging Face's ResNet as it is deployed: no batch norm, and channels last."""
    port = copy.deepcopy(resnet)
    for module in list(port.modules()):
        if isinstance(getattr(module, "normalization", None), nn.BatchNorm2d):
            module.convolution = fuse_conv_bn_eval(module.convolution, module.normalization)
            module.normalization = nn.Identity()
    return port.to(memory_format=torch.channels_last)


class Experts(nn.Module):
    """Each token goes to its two best experts. Two rows of the router differ by one rounding."""

    def __init__(self, width=32, experts=6):
        super().__init__()
        router = torch.randn(experts, width) / 4
        router[3] = router[1] * (1 + 2**-23)
        self.router = nn.Parameter(router)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width))
            for _ in range(experts)
        )

    def route(self, tokens):
        weights, chosen = (tokens @ self.router.T).softmax(-1).topk(2)
        return weights / weights.sum(-1, keepdim=True), chosen

    def forward(self, x):
        tokens = x.flatten(0, -2)
        (weights, chosen), mixed = self.route(tokens), torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == number)
            mixed = mixed.index_add(0, rows, expert(tokens[rows]) * weights[rows, slots, None])
        return mixed.view_as(x)


class SortingExperts(Experts):
    """The same function, with scores that round otherwise and are sorted."""

    def route(self, tokens):
        scores = (tokens[:, None] * self.router).flip(-1).sum(-1)
        scores, chosen = scores.sort(descending=True, stable=True)
        return scores[:, :2].softmax(-1), chosen[:, :2]


class UnnormalisedExperts(Experts):
    def route(self, tokens):
        return (tokens @ self.router.T).softmax(-1).topk(2)


def mixture(*kinds):
    torch.manual_seed(0)
    layers = (layer for kind in kinds for layer in (nn.LayerNorm(32), kind()))
    return nn.Sequential(nn.Linear(32, 32), *layers)
