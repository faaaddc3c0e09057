"""The ranks of a run, and the few messages that they exchange."""

from typing import Any, TypeVar

import torch.distributed as dist

from parity_cli.model.errors import UsageError

Message = TypeVar("Message")


def _members(group: Any) -> list[int]:
    """Of a process group or a device mesh."""
    if isinstance(group, range):
        return list(group)
    if hasattr(group, "mesh"):
        return sorted(group.mesh.flatten().tolist())
    if not isinstance(group, dist.ProcessGroup):
        raise UsageError(f"expected a process group or device mesh of this rank, not {group!r}")
    return dist.get_process_group_ranks(group)


class Ranks:
    """Ranks are counted within the run, which need not be the whole world."""

    def __init__(self, group: Any, data_group: Any, context_group: Any = None) -> None:
        self.rank, self.size = 0, 1
        self.data_ranks: tuple[int, ...] = (0,)  # those that hold distinct samples, this one too
        self.context_ranks: tuple[int, ...] = (0,)  # those that hold parts of the same samples
        self._group, self._owns_group = group, False
        if not (dist.is_available() and dist.is_initialized()):
            return
        members = list(range(dist.get_world_size())) if group is None else _members(group)
        data_members = members if data_group is None else _members(data_group)
        if dist.get_rank() not in data_members or not set(data_members) <= set(members):
            raise UsageError("data_group must hold this rank, and only ranks of the run")
        self.rank, self.size = members.index(dist.get_rank()), len(members)
        self.data_ranks = tuple(map(members.index, data_members))
        self._first = members[0]
        if group is None and self.size > 1 and "gloo" not in dist.get_backend_config():
            # Small messages in main memory stay clear of the accelerator's streams.
            self._group, self._owns_group = dist.new_group(backend="gloo"), True
        self.context_ranks = (self.rank,)
        if context_group is not None:
            parts = _members(context_group)
            if dist.get_rank() not in parts or not set(parts) <= set(members):
                raise UsageError("context_group must hold this rank, and only ranks of the run")
            self.context_ranks = tuple(map(members.index, parts))
            places = self.from_first(self.gather(self.context_ranks.index(self.rank)))
            self.data_ranks = tuple(r for r in self.data_ranks if places[r] == places[self.rank])

    def gather(self, message: Message) -> list[Message]:
        """Every rank's message on the first rank, and nothing on the others."""
        if self.size == 1:
            return [message]
        messages: list[Any] | None = [None] * self.size if self.rank == 0 else None
        dist.gather_object(message, messages, dst=self._first, group=self._group)
        return messages or []

    def from_first(self, message: Message) -> Message:
        box = [message]
        if self.size > 1:
            dist.broadcast_object_list(box, src=self._first, group=self._group)
        return box[0]

    @property
    def connected(self) -> bool:
        """False once the loop has destroyed its process group."""
        return self.size == 1 or dist.is_initialized()

    def close(self) -> None:
        if self._owns_group and self.connected:
            dist.destroy_process_group(self._group)
