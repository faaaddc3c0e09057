"""What transformers does to the names of a model that it loads and saves again."""

import re

from parity_cli.checks.tensors.evidence import SetPair
from parity_cli.checks.tensors.transforms import Leaves
from parity_cli.model.names import lacked_by, unshared
from parity_cli.model.tensors import StoredTensor
from parity_cli.terms.naming import Names

_BASE_MODEL = ("transformer.", "bert.", "roberta.")
# Buffers that it now computes, and their axes: a real bias has one, and a causal mask four.
_RETIRED = (
    (re.compile(r"\.(attn|attention)\.bias$"), 4),
    (re.compile(r"\.(attn|attention)\.masked_bias$"), 0),
    (re.compile(r"(^|\.)embeddings\.position_ids$"), 2),
    (re.compile(r"\.rotary_emb\.inv_freq$"), 1),
)


def retired_buffers(sets: SetPair, baseline: Leaves, candidate: Leaves) -> list[str]:
    """Of two model folders, where one has none of that kind. A single lost one still counts."""
    if not (lone := set(unshared(baseline, candidate))):
        return []
    names: list[str] = []
    for pattern, axes in _RETIRED:
        ours, theirs = (
            [
                name
                for name, leaf in side.items()
                if pattern.search(name)
                and isinstance(leaf, StoredTensor)
                and len(leaf.shape) == axes
            ]
            for side in (baseline, candidate)
        )
        names += [] if ours and theirs else [name for name in (*ours, *theirs) if name in lone]
    return names if names and _are_models(sets) else []


def with_base_model_prefix(sets: SetPair, own: Names, other: Names) -> tuple[Names, list[str]]:
    """Some models on the hub store their trunk alone, without the attribute that holds it."""
    lone = set(lacked_by(other, own))
    for prefix in _BASE_MODEL if 2 * len(lone) >= len(own) else ():  # a tied head has no prefix
        found = sum(prefix + name in other for name in lone)
        is_trunk = 2 * found > len(lone) and not any(name.startswith(prefix) for name in own)
        if is_trunk and _are_models(sets):
            note = f"names were paired with and without the base model's {prefix!r}"
            return {prefix * (name in lone) + name: stored for name, stored in own.items()}, [note]
    return own, []


def _are_models(sets: SetPair) -> bool:
    folders = (side.folder for side in (sets.baseline, sets.candidate))
    return all(at is not None and (at / "config.json").is_file() for at in folders)
