"""The identity of a step's inputs, whatever the number of ranks and micro-batches."""

import hashlib
import math
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parity_cli.capture.recorder.context import Context
from parity_cli.capture.recorder.shards import is_distributed, local
from parity_cli.model.errors import UsageError
from parity_cli.model.trees import branches

_PLAIN = (str, bytes, int, float)


@dataclass
class Inputs:
    """What one rank was fed in one step."""

    rows: list[str] = field(default_factory=list)  # model:<field>:<index>:<digest>
    samples: list[int] = field(default_factory=list)  # a key for each, from all of its fields
    sample_fields: set[tuple[str, ...]] = field(default_factory=set)  # of each micro-batch
    tokens: int = 0
    micro_batches: int = 0
    _parts: list["Inputs"] = field(default_factory=list)  # one for each micro-batch

    def without(self, numbers: Container[int]) -> "Inputs":
        kept = Inputs()
        for number, part in enumerate(self._parts):
            if number not in numbers:
                kept._join(part)
        return kept

    def _join(self, part: "Inputs") -> None:
        self.rows += part.rows
        self.samples += part.samples
        self.sample_fields |= part.sample_fields
        self.tokens += part.tokens
        self.micro_batches += 1
        self._parts.append(part)

    def add(self, batch: object, context: Context | None = None) -> tuple[list[int], set[int]]:
        """Returns the keys of the batch's samples, and the lengths of its sequences."""
        leaves = list(_fields(batch))
        if not leaves:
            raise UsageError(f"found no tensor in the batch, a {type(batch).__name__}")
        leaves = leaves if context is None else context.whole_samples(leaves)
        digests = {name: _row_digests(leaf) for name, leaf in leaves}
        rows = [f"model:{name}:{row}" for name, own in digests.items() for row in own]
        size = _sample_count([leaf for name, leaf in leaves if name.endswith(":0")])
        names = tuple(name for name in sorted(digests) if len(digests[name]) == size)
        columns = [digests[name] for name in names]
        keys = [key_of("".join(sample)) for sample in zip(*columns, strict=True)]
        sequences = [leaf for _, leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim > 1]
        tokens = next((t.numel() for t in sequences if _holds_token_ids(t)), 0)
        self._join(Inputs(rows, keys, {names}, tokens))
        return keys, {tensor.shape[1] for tensor in sequences}


def key_of(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])


def _sample_count(leaves: list[Tensor | Sequence[object]]) -> int:
    """The length that most fields have. A shared mask or a lone number has another."""
    votes = Counter(len(leaf) for leaf in leaves if getattr(leaf, "ndim", 1))
    return max(votes, key=lambda length: (votes[length], length > 1), default=1)


def _holds_token_ids(tensor: Tensor) -> bool:
    return tensor.ndim == 2 and tensor.dtype in (torch.int32, torch.int64)


def leaves_of(value: Any) -> Iterator[Tensor | Sequence[object]]:
    """Tensors, and lists with a plain value for each sample. Lone values are settings."""
    if isinstance(value, np.ndarray):
        yield torch.from_numpy(value.copy()) if value.dtype.kind in "biufc" else value.tolist()
    elif isinstance(value, Tensor):
        yield from value.unbind() if value.is_nested else [value]
    elif isinstance(value, list | tuple) and value and all(map(_is_plain, value)):
        yield value
    else:
        for _, item in _parts(value) or ():
            yield from leaves_of(item)


def _is_plain(value: object) -> bool:
    """A number or a text, or a list of them, such as one sample's token ids."""
    return all(map(_is_plain, value)) if isinstance(value, list) else isinstance(value, _PLAIN)


def _parts(value: object) -> list[tuple[str, Any]] | None:
    """A container's items, or the arrays among the attributes of the loop's own kind of batch."""
    if (items := branches(value)) is not None or isinstance(value, Tensor | np.ndarray):
        return items
    attributes = getattr(value, "__dict__", {}).items()
    return [(name, held) for name, held in attributes if isinstance(held, Tensor | np.ndarray)]


def _fields(batch: object) -> Iterator[tuple[str, Tensor | Sequence[object]]]:
    items = _parts(batch)
    if items is None or all(isinstance(item, _PLAIN) for _, item in items):
        items = [("0", batch)]
    for name, item in items:
        for index, leaf in enumerate(leaves_of(item)):
            yield f"{name}:{index}", leaf


def _row_digests(leaf: Any) -> list[str]:
    if not isinstance(leaf, Tensor):
        return [hashlib.sha256(repr(item).encode()).hexdigest() for item in leaf]
    tensor = local(leaf.full_tensor() if is_distributed(leaf) else leaf)  # type: ignore[attr-defined]
    count = len(tensor) if tensor.ndim else 1
    width = tensor.numel() // max(count, 1)
    header = f"{(width,)}:{tensor.dtype}".encode()
    flat = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor).view(-1)
    rows = flat.view(torch.uint8).numpy().reshape(count, width * tensor.element_size())
    return [hashlib.sha256(header + row.tobytes()).hexdigest() for row in rows]


def _shared_once(rows: Counter[str], samples: int) -> Iterator[str]:
    """A field that every micro-batch repeats, such as a causal mask, counts once."""
    fields: dict[str, dict[str, int]] = {}
    for row, times in rows.items():
        fields.setdefault(row.rpartition(":")[0], {})[row] = times
    for counts in fields.values():
        repeats = 1 if sum(counts.values()) == samples else math.gcd(*counts.values())
        for row, times in counts.items():
            yield from [row] * (times // repeats)


def input_identity(data_groups: Sequence[Sequence[Inputs]]) -> dict[str, Any]:
    """Ranks of one data group hold distinct samples; other groups repeat them, or some fields."""
    rows: Counter[str] = Counter()
    for group in data_groups:
        rows |= Counter(row for inputs in group for row in inputs.rows)
    fullest = max(data_groups, key=lambda group: sum(len(inputs.rows) for inputs in group))
    samples = [key for inputs in fullest for key in inputs.samples]
    counted = sorted(_shared_once(rows, len(samples)))
    digest = hashlib.sha256("".join(counted).encode()).hexdigest()
    fields = groupby(counted, key=lambda row: row.removeprefix("model:").rsplit(":", 2)[0])
    forms = {names for inputs in fullest for names in inputs.sample_fields}
    return {
        "global_sha256": digest if rows else None,
        "sample_fields": list(forms.pop()) if len(forms) == 1 else None,
        "samples_sha256": hashlib.sha256(repr(sorted(samples)).encode()).hexdigest(),
        "fields": {name: f"{key_of(''.join(own)):016x}" for name, own in fields},
        "rank_count": len(fullest),
        "micro_steps": max(inputs.micro_batches for inputs in fullest),
        "samples": len(samples),
        "distinct_samples": len(set(samples)),
        "distinct_rank_batches": len({tuple(sorted(inputs.samples)) for inputs in fullest}),
        "tokens": sum(inputs.tokens for inputs in fullest),
    }
