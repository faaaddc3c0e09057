"""A model that samples tokens with a cache, and scores them again in sound and faulty ways."""

import copy

import torch


def tiny_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=256, num_hidden_layers=2, initializer_range=0.1, **sizes)
    )
    model.lm_head.weight.data *= 3  # as sure of its tokens as a trained model
    return model.eval()


def chosen(logits, tokens):
    return logits.float().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def nucleus(logits, mass):
    ordered, order = logits.float().softmax(-1).sort(-1, descending=True)
    dropped = (ordered.cumsum(-1) - ordered > mass).scatter(
        -1, order, ordered.cumsum(-1) - ordered > mass
    )
    return logits.masked_fill(dropped, -torch.inf)


class Rollout:
    @torch.no_grad()
    def __init__(self, model, sequences, length, prompts=None):
        torch.manual_seed(1)
        self.model = model
        self.prompts = torch.randint(200, (sequences, 4)) if prompts is None else prompts
        cache, fed, steps, tokens = None, self.prompts, [], []
        for _ in range(length):
            output = model(fed, past_key_values=cache, use_cache=True)
            cache, logits = output.past_key_values, output.logits[:, -1]
            fed = torch.multinomial(nucleus(logits, 0.9).softmax(-1), 1)
            steps.append(chosen(logits, fed[:, 0]))
            tokens.append(fed)
        self.tokens = torch.cat(tokens, 1)
        self.cached = torch.stack(steps, 1)
        self.logits = self.full_pass(model)
        self.scored = self.score(self.logits)
        self.logits_16 = self.full_pass(copy.deepcopy(model).bfloat16()).float()

    @torch.no_grad()
    def full_pass(self, model, **arguments):
        inputs = torch.cat([self.prompts, self.tokens], 1)
        return model(inputs, **arguments).logits[:, self.prompts.shape[1] - 1 : -1]

    def score(self, logits):
        return chosen(logits, self.tokens)

    def stale(self, rows):
        """Those sequences were scored by slightly other weights."""
        torch.manual_seed(2)
        older = copy.deepcopy(self.model)
        for weight in older.parameters():
            weight.data *= 1 + 0.1 * torch.randn_like(weight)
        values = self.score(self.logits_16)
        values[rows] = self.score(self.full_pass(older))[rows]
        return values

    def windowed(self, width):
        """Each token sees only so many before it."""
        at = torch.arange(self.prompts.shape[1] + self.tokens.shape[1])
        hidden = (at[None] > at[:, None]) | (at[None] <= at[:, None] - width)
        mask = (
            torch.zeros(hidden.shape).masked_fill(hidden, -1e9).expand(len(self.tokens), 1, -1, -1)
        )
        return self.score(self.full_pass(self.model, attention_mask=mask))

    def faults(self):
        """Cause -> values. All but one sit on bfloat16 rounding."""
        return {
            "shifted": self.score(self.logits_16).roll(1, 1),
            "temperature": self.score(self.logits_16 / 0.8),
            "renormalised": self.score(nucleus(self.logits_16, 0.92)),
            "few_sequences": self.stale([3]),
            "grows_with_position": self.windowed(self.tokens.shape[1] // 2),
        }
