"""A Llama written apart from Hugging Face's: other names, fused and transposed weights,
RoPE on complex numbers, and activations with the sequence first."""

import torch
from torch import nn
from torch.nn import functional as F


class Dense(nn.Module):
    def __init__(self, *weights):
        super().__init__()
        self.kernel = nn.Parameter(torch.cat(weights).detach().T.contiguous())

    def forward(self, x):
        return x @ self.kernel


class Norm(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.gain, self.eps = nn.Parameter(source.weight.detach().clone()), source.variance_epsilon

    def forward(self, x):
        wide = x.float()
        return (wide / (wide.square().mean(-1, True) + self.eps).sqrt()).type_as(x) * self.gain


def interleaved(weight, size):
    return weight.unflatten(0, (-1, 2, size // 2)).transpose(1, 2).flatten(0, 2)


class Mixer(nn.Module):
    def __init__(self, source, fused, reorder):
        super().__init__()
        self.size = source.head_dim
        q, k, v = source.q_proj.weight, source.k_proj.weight, source.v_proj.weight
        if reorder:
            q, k = interleaved(q, self.size), interleaved(k, self.size)
        self.widths = [len(q), len(k), len(v)]
        self.into = nn.ModuleList([Dense(q, k, v)] if fused else map(Dense, (q, k, v)))
        self.out = Dense(source.o_proj.weight)

    def forward(self, turns, x):
        parts = torch.cat([dense(x) for dense in self.into], -1).split(self.widths, -1)
        q, k, v = (part.unflatten(-1, (-1, self.size)).permute(1, 2, 0, 3) for part in parts)

        def rotated(heads):
            pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)).contiguous())
            return torch.view_as_real(pairs * turns).flatten(-2).type_as(heads)

        mixed = F.scaled_dot_product_attention(
            rotated(q), rotated(k), v, is_causal=True, enable_gqa=True
        )
        return self.out(mixed.permute(2, 0, 1, 3).flatten(2))


class Feed(nn.Module):
    def __init__(self, source, fused):
        super().__init__()
        gate, up = source.gate_proj.weight, source.up_proj.weight
        self.into = nn.ModuleList([Dense(up, gate)] if fused else map(Dense, (up, gate)))
        self.out = Dense(source.down_proj.weight)

    def forward(self, x):
        up, gate = torch.cat([dense(x) for dense in self.into], -1).chunk(2, -1)
        return self.out(F.silu(gate) * up)


class Block(nn.Module):
    def __init__(self, source, fused, reorder):
        super().__init__()
        self.feed, self.mixer = Feed(source.mlp, fused), Mixer(source.self_attn, fused, reorder)
        self.second = Norm(source.post_attention_layernorm)
        self.first = Norm(source.input_layernorm)

    def forward(self, x, turns):
        x = x + self.mixer(turns, self.first(x))
        return x + self.feed(self.second(x))


class Llama(nn.Module):
    """`reorder=False` forgets to put the rows of Q and K in the order that this RoPE needs."""

    def __init__(self, source, fused=True, reorder=True):
        super().__init__()
        inner = source.model
        self.words = nn.Embedding.from_pretrained(
            inner.embed_tokens.weight.detach().clone(), freeze=False
        )
        self.stack = nn.ModuleList(Block(layer, fused, reorder) for layer in inner.layers)
        self.last = Norm(inner.norm)
        self.logits = nn.Linear(*self.words.weight.shape[::-1], bias=False, device="meta")
        tied = source.lm_head.weight is inner.embed_tokens.weight
        own = nn.Parameter(source.lm_head.weight.detach().clone())
        self.logits.weight = self.words.weight if tied else own
        self.register_buffer("speeds", inner.rotary_emb.inv_freq.clone(), persistent=False)
        self.train(source.training)

    def forward(self, tokens):
        angles = torch.outer(torch.arange(tokens.shape[1]).float(), self.speeds.float())
        turns = torch.polar(torch.ones_like(angles), angles)
        x = self.words(tokens.T)
        for block in self.stack:
            x = block(x, turns)
        return self.logits(self.last(x)).transpose(0, 1)
