"""Three small architectures with their data. Each names the places where faults are planted."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

BATCH, DEPTH = 8, 3
VOCABULARY, CONTEXT, WIDTH, HEADS = 96, 16, 64, 4
CLASSES, CHANNELS, PIXELS = 10, 16, 8
IGNORED = -100


class Attention(nn.Module):
    def __init__(self, rotary):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, not rotary) for _ in range(4))
        self.rope_theta = 10_000.0 if rotary else None
        self.scale = (WIDTH // HEADS) ** -0.5
        self.lookahead = 0
        self.fused = True

    def forward(self, x):
        q, k, v = (
            project(x).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for project in (self.q, self.k, self.v)
        )
        if self.rope_theta:
            q, k = self._rotate(q), self._rotate(k)
        visible = torch.ones(CONTEXT, CONTEXT, dtype=torch.bool).tril(self.lookahead)
        if self.fused:
            mixed = F.scaled_dot_product_attention(q, k, v, visible, scale=self.scale)
        else:
            scores = (q @ k.mT * self.scale).masked_fill(~visible, -torch.inf)
            mixed = scores.softmax(-1) @ v
        return self.out(mixed.transpose(1, 2).flatten(2))

    def _rotate(self, x):
        half = x.shape[-1] // 2
        angles = torch.arange(CONTEXT)[:, None] * self.rope_theta ** (-torch.arange(half) / half)
        first, second = x.chunk(2, -1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, first * sin + second * cos], -1).to(x.dtype)


class FeedForward(nn.Module):
    def __init__(self, gated):
        super().__init__()
        self.up = nn.Linear(WIDTH, 2 * WIDTH, not gated)
        self.gate = nn.Linear(WIDTH, 2 * WIDTH, False) if gated else None
        self.act = nn.SiLU() if gated else nn.GELU()
        self.down = nn.Linear(2 * WIDTH, WIDTH, not gated)

    def forward(self, x):
        hidden = self.up(x)
        return self.down(hidden * self.act(self.gate(x)) if self.gate else self.act(hidden))


class DecoderBlock(nn.Module):
    def __init__(self, llama):
        super().__init__()
        norm = nn.RMSNorm if llama else nn.LayerNorm
        self.norm1, self.attn = norm(WIDTH, eps=1e-5), Attention(rotary=llama)
        self.norm2, self.mlp = norm(WIDTH, eps=1e-5), FeedForward(gated=llama)

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Decoder(nn.Module):
    """GPT-2's layout, with a tied head, or Llama's."""

    def __init__(self, llama):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = None if llama else nn.Parameter(torch.empty(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(DecoderBlock(llama) for _ in range(DEPTH)))
        self.norm = (nn.RMSNorm if llama else nn.LayerNorm)(WIDTH, eps=1e-5)
        self.head = nn.Linear(WIDTH, VOCABULARY, False)
        if not llama:
            self.head.weight = self.tokens.weight
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, tokens):
        x = self.tokens(tokens)
        if self.positions is not None:
            x = x + self.positions
        return self.head(self.norm(self.blocks(x)))


class ResidualBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.GroupNorm(4, CHANNELS)
        self.conv1 = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1)
        self.act = nn.ReLU()
        self.conv2 = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1)

    def forward(self, x):
        return x + self.conv2(self.act(self.conv1(self.norm(x))))


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, CHANNELS, 3, padding=1)
        self.blocks = nn.Sequential(*(ResidualBlock() for _ in range(DEPTH)))
        self.norm = nn.GroupNorm(4, CHANNELS)
        self.head = nn.Linear(CHANNELS * 4, CLASSES)

    def forward(self, images):
        features = self.norm(self.blocks(self.stem(images)))
        return self.head(F.avg_pool2d(features, PIXELS // 2).flatten(1))


def sentences(seed, index):
    """Walks of a fixed random grammar. Later rows are shorter, as in a length-sorted batch."""
    successors = torch.randint(VOCABULARY, (VOCABULARY, 4), generator=_generator(seed))
    draw = _generator(seed, index)
    tokens = [torch.randint(VOCABULARY, (BATCH,), generator=draw)]
    for _ in range(CONTEXT):
        tokens.append(successors[tokens[-1], torch.randint(4, (BATCH,), generator=draw)])
    text = torch.stack(tokens, 1)
    lengths = torch.randint(CONTEXT // 2, CONTEXT + 1, (BATCH, 1), generator=draw)
    padding = torch.arange(CONTEXT) >= lengths.sort(0, descending=True).values
    return text[:, :-1].contiguous(), text[:, 1:].masked_fill(padding, IGNORED)


def pictures(seed, index):
    """Noisy copies of one pattern for each class. The last row pads the batch."""
    patterns = torch.randn(CLASSES, 3, PIXELS, PIXELS, generator=_generator(seed))
    draw = _generator(seed, index)
    labels = torch.randint(CLASSES, (BATCH,), generator=draw)
    images = patterns[labels] + 4 * torch.randn(BATCH, 3, PIXELS, PIXELS, generator=draw)
    labels[-1] = IGNORED
    return images, labels


def _generator(seed, index=0):
    return torch.Generator().manual_seed(seed * 100_003 + index)


@dataclass(frozen=True)
class Architecture:
    build: Callable[[], nn.Module]
    batch: Callable[[int, int], tuple[torch.Tensor, torch.Tensor]]
    sites: dict[str, str]  # role -> module path. `square` and `twin` have weights of one shape.


_DECODER_SITES = {
    "norm": "blocks.0.norm1",
    "activation": "blocks.1.mlp.act",
    "attention": "blocks.1.attn",
    "square": "blocks.1.attn.v",
    "twin": "blocks.2.attn.v",
    "branch": "blocks.1.mlp.down",
}
_CONVNET_SITES = {
    "norm": "blocks.0.norm",
    "activation": "blocks.1.act",
    "convolution": "blocks.2.conv2",
    "square": "blocks.1.conv1",
    "twin": "blocks.2.conv1",
    "branch": "blocks.1.conv2",
}
ARCHITECTURES = {
    "gpt": Architecture(lambda: Decoder(llama=False), sentences, _DECODER_SITES | {"tied": "head"}),
    "convnet": Architecture(ConvNet, pictures, _CONVNET_SITES),
    "llama": Architecture(
        lambda: Decoder(llama=True), sentences, _DECODER_SITES | {"rotary": "blocks.0.attn"}
    ),
}
