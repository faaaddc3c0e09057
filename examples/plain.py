"""An ordinary training script, which knows nothing of parity.

parity run "python -m examples.plain" "python -m examples.plain --attention eager"
"""

import argparse
from functools import partial

import torch

from examples.gpt import Settings, global_batch, loss_of, make_model


def eager_attention(query, key, value, scale):
    scores = query @ key.mT * scale
    future = torch.ones_like(scores, dtype=torch.bool).triu(1)
    return scores.masked_fill(future, -torch.inf).softmax(-1) @ value


def main():
    parser = argparse.ArgumentParser(description="Train a small GPT in bfloat16.")
    parser.add_argument("--attention", choices=("fused", "eager"), default="fused")
    parser.add_argument("--bug", action="store_true", help="scale one layer's eager scores by 1.01")
    arguments = parser.parse_args()

    settings = Settings()
    model = make_model(settings)
    if arguments.attention == "eager":
        for name, block in model.blocks.items():
            scale = settings.head_width**-0.5 * (1.01 if arguments.bug and name == "1" else 1)
            block.attention.attend = partial(eager_attention, scale=scale)
    optimizer = torch.optim.AdamW(model.parameters(), settings.learning_rate)
    for step in range(1, 101):
        batch = global_batch(settings, step)
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model(batch["inputs"]), batch["targets"])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}  loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
