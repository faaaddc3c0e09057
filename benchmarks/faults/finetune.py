"""An ordinary script that fine-tunes SmolLM2-135M, with one change. Faults are in layer 7."""

import sys

import torch
from transformers import AutoTokenizer, LlamaForCausalLM

MODEL = "HuggingFaceTB/SmolLM2-135M"
TEXT = (
    "A river carries sand from the hills to the sea. Where the water slows, the sand settles, and "
    "over many years it builds a delta. Farmers have always lived on such land, because each flood "
    "leaves fresh soil behind. The same floods make it dangerous, so people raise walls along the "
    "banks, and then the land begins to sink, since no new sand can reach it any more."
)


def main(change):
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    attention = "sdpa" if change in ("none", "accumulation") else "eager"
    model = LlamaForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation=attention
    ).train()
    layer = model.model.layers[7]
    if change == "attention_scale":
        layer.self_attn.scaling *= 1.01
    if change == "residual_scale":
        layer.mlp.register_forward_hook(lambda module, inputs, output: output * 1.002)
    if change == "gradient_scale":
        layer.mlp.up_proj.weight.register_hook(lambda gradient: gradient * 1.005)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    parts = tokens[0, :64].view(2, 32).chunk(2 if change == "accumulation" else 1)
    for _ in range(3):
        for part in parts:
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(part, labels=part, use_cache=False).loss
            (loss / len(parts)).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main(sys.argv[1])
