"""A small GPT, and a stream of batches that it can learn from."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.nn import functional


@dataclass(frozen=True)
class Settings:
    """What decides the mathematics. How the work is spread over ranks is not here."""

    vocabulary: int = 101
    context: int = 16
    width: int = 32
    head_width: int = 8
    layers: int = 2
    batch_size: int = 12
    learning_rate: float = 1e-3
    max_grad_norm: float = 0.5
    seed: int = 0


class Attention(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.head_width = settings.head_width
        # A key's bias cannot change attention, so its gradient would be pure rounding noise.
        self.query, self.key, self.value = (
            nn.Linear(settings.width, settings.width, bias=False) for _ in range(3)
        )
        self.out = nn.Linear(settings.width, settings.width)
        self.attend = partial(functional.scaled_dot_product_attention, is_causal=True)

    def forward(self, hidden):
        heads = (
            projection(hidden).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        mixed = self.attend(*heads)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.attention_norm = nn.LayerNorm(settings.width)
        self.attention = Attention(settings)
        self.mlp_norm = nn.LayerNorm(settings.width)
        self.up = nn.Linear(settings.width, 4 * settings.width)
        self.gelu = nn.GELU()
        self.down = nn.Linear(4 * settings.width, settings.width)

    def forward(self, hidden):
        hidden = hidden + self.attention(self.attention_norm(hidden))
        return hidden + self.down(self.gelu(self.up(self.mlp_norm(hidden))))


class GPT(nn.Module):
    """A pipeline stage is a GPT with some parts removed, so names stay the same."""

    def __init__(self, settings):
        super().__init__()
        self.tokens = nn.Embedding(settings.vocabulary, settings.width)
        self.positions = nn.Embedding(settings.context, settings.width)
        self.blocks = nn.ModuleDict({str(i): Block(settings) for i in range(settings.layers)})
        self.norm = nn.LayerNorm(settings.width)
        self.head = nn.Linear(settings.width, settings.vocabulary, bias=False)

    def forward(self, hidden):
        if self.tokens is not None:
            places = torch.arange(hidden.shape[1], device=hidden.device)
            hidden = self.tokens(hidden) + self.positions(places)
        for block in self.blocks.values():
            hidden = block(hidden)
        return hidden if self.head is None else self.head(self.norm(hidden))


def make_model(settings):
    torch.manual_seed(settings.seed)
    return GPT(settings)


def loss_of(logits, targets):
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def global_batch(settings, step):
    """Sequences that count up in strides of 1 to 3."""
    generator = torch.Generator().manual_seed(settings.seed * 1_000_003 + step)
    first = torch.randint(settings.vocabulary, (settings.batch_size, 1), generator=generator)
    stride = torch.randint(1, 4, (settings.batch_size, 1), generator=generator)
    text = (first + stride * torch.arange(settings.context + 1)) % settings.vocabulary
    return {"inputs": text[:, :-1], "targets": text[:, 1:]}
