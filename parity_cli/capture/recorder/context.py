"""Context parallelism: ranks that hold different positions of the same samples."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
import torch.distributed as dist
from torch import Tensor

from parity_cli.capture.recorder.regions import Spans, chunk, joined
from parity_cli.capture.recorder.shards import is_distributed
from parity_cli.model.errors import UsageError

Order = Literal["contiguous", "zigzag"]
Fields = list[tuple[str, Any]]


@dataclass(frozen=True)
class Context:
    group: Any
    order: Order

    @classmethod
    def of(cls, group: Any, order: Order) -> "Context | None":
        if order not in get_args(Order):
            raise UsageError(f"context_order must be 'contiguous' or 'zigzag', not {order!r}")
        if hasattr(group, "mesh") and group.ndim == 1:
            group = group.get_group()
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise UsageError(
                f"context_group must be a process group or a mesh of one dimension, not {group!r}"
            )
        return None if group is None or group.size() == 1 else cls(group, order)

    def spans(self, length: int, rank: int | None = None) -> Spans:
        """The positions that a rank holds. Zigzag pairs an early stretch with a late one."""
        rank, ranks = self.group.rank() if rank is None else rank, self.group.size()
        if self.order == "contiguous":
            return joined([chunk(range(length), rank, ranks)])
        return joined(chunk(range(length), at, 2 * ranks) for at in (rank, 2 * ranks - 1 - rank))

    def whole_samples(self, fields: Fields) -> Fields:
        """The ranks were given either the same batch, or each its positions, on the second axis."""
        own = {
            name: leaf.detach().to("cpu", copy=True)
            for name, leaf in fields
            if isinstance(leaf, Tensor) and leaf.ndim > 1 and not is_distributed(leaf)
        }
        given: list[Any] = [None] * self.group.size()
        dist.all_gather_object(given, own, group=self.group)
        parts = {
            name: [held[name] for held in given] for name in own if all(name in g for g in given)
        }
        # A mask of ones is cut like the tokens, though its parts are all alike.
        cut = {found[0].shape[1] for found in parts.values() if not _all_equal(found)}
        wholes = {name: self._joined(name, p) for name, p in parts.items() if p[0].shape[1] in cut}
        return [(name, wholes.get(name, own.get(name, leaf))) for name, leaf in fields]

    def _joined(self, name: str, parts: list[Tensor]) -> Tensor:
        if len({(len(part), *part.shape[2:]) for part in parts}) > 1:
            raise UsageError(
                f"the ranks of context_group hold field {name} in the shapes "
                f"{[list(part.shape) for part in parts]}; give batch() the whole samples"
            )
        side_by_side = torch.cat(parts, 1)
        length = side_by_side.shape[1]
        held = [
            at for rank in range(len(parts)) for span in self.spans(length, rank) for at in span
        ]
        return side_by_side[:, torch.tensor(held, device="cpu").argsort()]


def _all_equal(parts: list[Tensor]) -> bool:
    """NaN equals NaN."""
    first = parts[0]
    return all(
        part.shape == first.shape and bool(((part == first) | (part.isnan() & first.isnan())).all())
        for part in parts[1:]
    )
