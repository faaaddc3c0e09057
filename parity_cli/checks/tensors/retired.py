"""Buffers that transformers once saved with the weights, and now computes as it loads."""

import re

from parity_cli.checks.tensors.evidence import SetPair
from parity_cli.checks.tensors.transforms import Leaves
from parity_cli.model.tensors import StoredTensor

# The end of each name, and its number of axes: a real bias has one, and a causal mask four.
_RETIRED = (
    (re.compile(r"\.(attn|attention)\.bias$"), 4),
    (re.compile(r"\.(attn|attention)\.masked_bias$"), 0),
    (re.compile(r"(^|\.)embeddings\.position_ids$"), 2),
    (re.compile(r"\.rotary_emb\.inv_freq$"), 1),
)


def retired_buffers(sets: SetPair, baseline: Leaves, candidate: Leaves) -> list[str]:
    """Of two model folders, where one has none of that kind. A single lost one still counts."""
    lone = sorted(baseline.keys() ^ candidate.keys())
    names: list[str] = []
    for pattern, axes in _RETIRED if lone else ():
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
    folders = (side.folder for side in (sets.baseline, sets.candidate))
    of_models = names and all(at is not None and (at / "config.json").is_file() for at in folders)
    return names if of_models else []
