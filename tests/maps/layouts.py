"""Conversions of a Llama's weights, written as the real converters write them."""

import json
import re

import numpy as np
from safetensors.numpy import save_file

HEADS, KV_HEADS = 4, 2


def llama(layers=3, hidden=32, inner=48, seed=0, bias=False):
    random = np.random.default_rng(seed)
    kv = hidden // HEADS * KV_HEADS
    each = {
        "self_attn.q_proj.weight": (hidden, hidden),
        "self_attn.k_proj.weight": (kv, hidden),
        "self_attn.v_proj.weight": (kv, hidden),
        "self_attn.o_proj.weight": (hidden, hidden),
        "mlp.gate_proj.weight": (inner, hidden),
        "mlp.up_proj.weight": (inner, hidden),
        "mlp.down_proj.weight": (hidden, inner),
    }
    if bias:
        each |= {f"self_attn.{p}_proj.bias": (kv if p != "q" else hidden,) for p in "qkv"}
    shapes = {"model.embed_tokens.weight": (50, hidden), "lm_head.weight": (50, hidden)}
    shapes |= {f"model.layers.{n}.{name}": s for n in range(layers) for name, s in each.items()}
    weights = {name: random.normal(0, 0.02, shape).astype("f4") for name, shape in shapes.items()}
    norms = ("input_layernorm", "post_attention_layernorm")
    names = [f"model.layers.{n}.{norm}.weight" for n in range(layers) for norm in norms]
    return weights | {name: np.ones(hidden, "f4") for name in (*names, "model.norm.weight")}


def save(folder, weights, **config):
    folder.mkdir(exist_ok=True)
    contiguous = {name: np.ascontiguousarray(weight) for name, weight in weights.items()}
    save_file(contiguous, folder / "model.safetensors")
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def renamed(weights, *pairs):
    for old, new in pairs:
        weights = {re.sub(old, new, name): weight for name, weight in weights.items()}
    return weights


def exchanged(weights, first, second):
    """Every name that holds one of the two texts gets the other's tensor."""
    other = {
        n: n.replace(first, second) if first in n else n.replace(second, first) for n in weights
    }
    return {name: weights[other[name]] for name in weights}


def interleaved(weight, heads):
    return weight.reshape(heads, 2, -1, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)


def with_rope(weights, heads=HEADS, kv_heads=KV_HEADS):
    counts = {"q_proj": heads, "k_proj": kv_heads}
    return {
        name: interleaved(weight, count) if (count := counts.get(name.split(".")[-2])) else weight
        for name, weight in weights.items()
    }


def fused(weights, parts, whole, groups=1):
    weights = dict(weights)
    for name in [name for name in weights if parts[0] in name]:
        held = [weights.pop(name.replace(parts[0], part)) for part in parts]
        rest = held[0].shape[1:]
        joined = np.concatenate([part.reshape(groups, -1, *rest) for part in held], axis=1)
        weights[name.replace(parts[0], whole)] = joined.reshape(-1, *rest)
    return weights


def meta(weights, heads=HEADS, kv_heads=KV_HEADS):
    return renamed(
        with_rope(weights, heads, kv_heads),
        (r"^model\.", ""),
        ("embed_tokens", "tok_embeddings"),
        ("lm_head", "output"),
        (r"self_attn\.(.)_proj", r"attention.w\1"),
        ("mlp.gate_proj", "feed_forward.w1"),
        ("mlp.down_proj", "feed_forward.w2"),
        ("mlp.up_proj", "feed_forward.w3"),
        ("input_layernorm", "attention_norm"),
        ("post_attention_layernorm", "ffn_norm"),
    )


def phi(weights, qkv="qkv", mlp=("gate", "up")):
    weights = fused(weights, [f"{p}_proj" for p in qkv], "qkv_proj")
    return fused(weights, [f"{p}_proj" for p in mlp], "gate_up_proj")


def megatron(weights, groups=KV_HEADS, qkv="qkv", mlp=("gate", "up")):
    weights = fused(weights, [f"{p}_proj" for p in qkv], "linear_qkv", groups)
    return renamed(
        fused(weights, [f"{p}_proj" for p in mlp], "linear_fc1"),
        ("model.embed_tokens", "embedding.word_embeddings"),
        ("lm_head", "output_layer"),
        ("model.norm", "decoder.final_layernorm"),
        (r"^model\.", "decoder."),
        ("self_attn", "self_attention"),
        ("o_proj", "linear_proj"),
        ("down_proj", "linear_fc2"),
        ("post_attention_layernorm", "pre_mlp_layernorm"),
    )


def unknown(weights):
    """Names that no layout knows."""
    return renamed(
        weights,
        (r"^model\.layers", "trunk.blocks"),
        (r"^model\.", "trunk."),
        ("lm_head", "readout"),
        ("self_attn", "mixer"),
        (r"\.mlp\.", ".ff."),
        ("_proj", "_map"),
        ("input_layernorm", "pre"),
        ("post_attention_layernorm", "mid"),
    )
