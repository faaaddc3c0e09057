"""Faults and harmless rewrites of Hugging Face's Llama and GPT-2, planted in place."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import MethodType

import torch
from torch import nn
from torch.nn import functional as F
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb


def twin(model):
    """A copy that shares the weights' memory."""
    shared = {id(p): nn.Parameter(p.detach()) for p in model.parameters()}
    return copy.deepcopy(model, shared)


def rewrite(module, forward, **settings):
    module.forward = MethodType(partial(forward, **settings), module)


def _attention(self, hidden_states, position_embeddings=None, *, ahead=0, window=None, **others):
    """Of either architecture, with plain operators. `turn` changes RoPE's frequencies."""
    length, is_llama = hidden_states.shape[1], hasattr(self, "o_proj")
    if not is_llama:
        parts = self.c_attn(hidden_states).chunk(3, -1)
    elif hasattr(self, "qkv"):
        parts = self.qkv(hidden_states).split(self.widths, -1)
    else:
        parts = [dense(hidden_states) for dense in (self.q_proj, self.k_proj, self.v_proj)]
    q, k, v = (part.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for part in parts)
    if is_llama:
        cos, sin = position_embeddings
        if speeds := others.get("speeds"):
            angles = torch.outer(torch.arange(length).float(), speeds()).repeat(1, 2)[None]
            cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
    if (cache := others.get("cache", others.get("past_key_values"))) is not None:
        k, v = cache.update(k, v, self.layer_idx)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    seen = torch.ones(length, length, dtype=torch.bool).tril(ahead).triu(-(window or length))
    scores = (q @ k.mT * self.scaling).masked_fill(~seen, -torch.inf)
    weights = scores.softmax(-1, dtype=None if others.get("narrow") else torch.float32)
    mixed = (weights.to(v.dtype) @ v).transpose(1, 2).flatten(2)
    return (self.o_proj if is_llama else self.c_proj)(mixed), None


def _norm(self, x, *, detached=False, narrow=False):
    wide = x if narrow else x.float()
    if isinstance(self, nn.LayerNorm):
        wide, eps, bias = wide - wide.mean(-1, True), self.eps, self.bias
    else:
        eps, bias = self.variance_epsilon, 0
    scale = (wide.square().mean(-1, True) + eps).rsqrt()
    return (wide * (scale.detach() if detached else scale)).to(x.dtype) * self.weight + bias


def _fused_norm(self, x):
    return F.rms_norm(x, self.weight.shape, self.weight, self.variance_epsilon)


def _split_k(self, x, *, parts, narrow=False):
    weight = self.weight.T if isinstance(self, nn.Linear) else self.weight
    pieces = zip(x.chunk(parts, -1), weight.chunk(parts), strict=True)
    total = sum(a @ b if narrow else a.float() @ b.float() for a, b in pieces)
    return (total if self.bias is None else total + self.bias).to(x.dtype)


def _truncating(self, x):
    exact = F.linear(x.float(), self.weight.float())
    if x.dtype != torch.bfloat16:
        return exact
    cut = (exact.detach().view(torch.int32) & -65536).view(torch.float32)
    return (exact + (cut - exact.detach())).to(x.dtype)


def _fused_pointwise(self, x):
    gate, up = self.gate_proj(x).float(), self.up_proj(x).float()
    return self.down_proj((gate * up * gate.sigmoid()).to(x.dtype))


def _flipped(self, x):
    return type(self).forward(self, x.flip(0)).flip(0)


def _heavier_residual(self, hidden_states, *args, **kwargs):
    return type(self).forward(self, hidden_states, *args, **kwargs) + 0.002 * hidden_states


def _steeper(self, x):
    result = type(self).forward(self, x)
    return result + 0.005 * (result - result.detach())


def _fuse_qkv(attention):
    weights = [attention._modules.pop(f"{name}_proj").weight for name in "qkv"]
    attention.qkv, attention.widths = nn.Linear(1, 1, bias=False), [len(w) for w in weights]
    attention.qkv.weight = nn.Parameter(torch.cat(weights).detach())
    rewrite(attention, _attention)


def _other_speeds(attention, base=1.0, rounded=False):
    theta, size = attention.config.rope_parameters["rope_theta"] * base, attention.head_dim
    speeds = 1 / theta ** (torch.arange(0, size, 2).float() / size)
    speeds = speeds.bfloat16().float() if rounded else speeds
    rewrite(attention, _attention, speeds=lambda: speeds)


def _times(name, factor):
    return lambda module: setattr(module, name, getattr(module, name) * factor)


def _by(forward, **settings):
    return lambda module: rewrite(module, forward, **settings)


@dataclass(frozen=True)
class Change:
    module: str  # `*` is the layer
    apply: Callable[[nn.Module], object]
    cause: str | None = None

    def plant(self, model, layer):
        path = self.module.replace("*", str(layer))
        self.apply(model.get_submodule(path))
        return path

    def everywhere(self, model):
        for layer in range(model.config.num_hidden_layers):
            self.plant(model, layer)


def _shared_faults(block, attention, norm, epsilon):
    attention, norm = f"{block}.{attention}", f"{block}.{norm}"
    return {
        "scale+1%": Change(attention, _times("scaling", 1.01), "scaled"),
        "scale+0.3%": Change(attention, _times("scaling", 1.003), "scaled"),
        "epsilon": Change(norm.replace("*", "0"), _times(epsilon, 0.1), "epsilon"),
        "mask-leak": Change(attention, _by(_attention, ahead=1), "mask"),
        "mask-window": Change(attention, _by(_attention, window=12), "mask"),
        "residual": Change(block, _by(_heavier_residual), "scaled"),
        "detached-norm": Change(norm, _by(_norm, detached=True), "backward_only"),
        "gradient": Change(f"{block}.mlp", _by(_steeper), "backward_only"),
    }


_LAYER, _BLOCK = "model.layers.*", "transformer.h.*"
_ATTENTION, _NORM, _DOWN = (
    f"{_LAYER}.{x}" for x in ("self_attn", "input_layernorm", "mlp.down_proj")
)

LLAMA_FAULTS = {
    **_shared_faults(_LAYER, "self_attn", "input_layernorm", "variance_epsilon"),
    "theta/10": Change(_ATTENTION, partial(_other_speeds, base=0.1), "rope"),
    "theta+1%": Change(_ATTENTION, partial(_other_speeds, base=1.01), "rope"),
    "rounded-frequencies": Change(_ATTENTION, partial(_other_speeds, rounded=True), "rope"),
}
LLAMA_REWRITES = {
    "plain-attention": Change(_ATTENTION, _by(_attention)),
    "fused-qkv": Change(_ATTENTION, _fuse_qkv),
    "split-k-2": Change(_DOWN, _by(_split_k, parts=2)),
    "split-k-8": Change(f"{_ATTENTION}.o_proj", _by(_split_k, parts=8)),
    "fused-norm": Change(_NORM, _by(_fused_norm)),
    "fused-pointwise": Change(f"{_LAYER}.mlp", _by(_fused_pointwise)),
    "batch-order": Change(f"{_LAYER}.mlp", _by(_flipped)),
}
LLAMA_IMPRECISIONS = {
    "narrow-softmax": Change(_ATTENTION, _by(_attention, narrow=True)),
    "narrow-norm": Change(_NORM, _by(_norm, narrow=True)),
    "narrow-accumulation": Change(_DOWN, _by(_split_k, parts=96, narrow=True)),
    "truncation": Change(_DOWN, _by(_truncating)),
}
GPT2_FAULTS = {
    **_shared_faults(_BLOCK, "attn", "ln_1", "eps"),
    "gelu-erf": Change(f"{_BLOCK}.mlp.act", _by(lambda _, x: F.gelu(x)), "activation"),
}
GPT2_REWRITES = {
    "plain-attention": Change(f"{_BLOCK}.attn", _by(_attention)),
    "split-k-2": Change(f"{_BLOCK}.mlp.c_proj", _by(_split_k, parts=2)),
    "split-k-8": Change(f"{_BLOCK}.attn.c_proj", _by(_split_k, parts=8)),
    "plain-norm": Change(f"{_BLOCK}.ln_2", _by(_norm)),
    "fused-gelu": Change(f"{_BLOCK}.mlp.act", _by(lambda _, x: F.gelu(x, approximate="tanh"))),
    "batch-order": Change(f"{_BLOCK}.mlp", _by(_flipped)),
}


def rewritten(model, changes):
    candidate = twin(model)
    for change in changes:
        change.everywhere(candidate)
    return candidate
