"""Gathering what a reader finds into a TensorSet."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from parity_cli.model.errors import EvidenceError
from parity_cli.model.saved_state import SavedState
from parity_cli.model.source import Location
from parity_cli.model.steps import STEP_IN_NAME
from parity_cli.model.tensors import StoredTensor, TensorSet
from parity_cli.readers import limits

# The name of a tensor that is a whole file, so that two such files pair.
LONE_NAME = "tensor"


def step_in_name(path: str) -> int | None:
    """The step that a file's name tells, or else that of the nearest folder above it."""
    named = filter(None, map(STEP_IN_NAME.search, reversed(path.split("/"))))
    return next((int(found[1]) for found in named), None)


@dataclass
class Contents:
    """The names of one file or checkpoint. None is ever dropped or overwritten."""

    location: Location
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)
    unreadable: dict[str, EvidenceError] = field(default_factory=dict)
    problems: list[EvidenceError] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    state: SavedState = field(default_factory=SavedState)

    def __contains__(self, name: str) -> bool:
        return name in self.tensors or name in self.values or name in self.unreadable

    def add(self, name: str, entry: object) -> None:
        """Add a tensor, a plain value, or the error that stands for either."""
        if not name.isascii():
            name = name.encode(errors="backslashreplace").decode()
        if name in self:
            self.tensors.pop(name, None)
            self.values.pop(name, None)
            entry = EvidenceError(
                self.location,
                f"two entries are named {name!r}",
                "save the file with one entry for each name",
                code="ambiguous",
            )
        if isinstance(entry, StoredTensor):
            self.tensors[name] = entry
        elif isinstance(entry, EvidenceError):
            self.unreadable[name] = entry.with_traceback(None)
        else:
            self.values[name] = entry
        count = len(self.tensors) + len(self.values) + len(self.unreadable)
        limits.TENSOR_COUNT.enforce(count, self.location)

    def add_all(self, entries: Mapping[str, Any]) -> None:
        """Tensors under new, plain names are added at once."""
        held = (self.tensors, self.values, self.unreadable)
        if (
            set(map(type, entries.values())) == {StoredTensor}
            and "".join(entries).isascii()
            and all(entries.keys().isdisjoint(names.keys()) for names in held if names)
        ):
            self.tensors.update(entries)
            limits.TENSOR_COUNT.enforce(sum(map(len, held)), self.location)
            return
        for name, entry in entries.items():
            self.add(name, entry)

    @contextmanager
    def guarding(self, name: str) -> Iterator[None]:
        """Damage found inside costs this name alone."""
        try:
            yield
        except EvidenceError as error:
            self.add(name, error)

    def include(self, part: TensorSet) -> None:
        for entries in filter(None, (part.tensors, part.values, part.unreadable)):
            self.add_all(entries)
        self.problems += part.problems
        self.aliases |= part.aliases
        self.metadata |= part.metadata
        self.notes += part.notes

    def finish(self, format: str, *, ordered: bool = False) -> TensorSet:
        return TensorSet(
            label=str(self.location),
            format=format,
            tensors=self.tensors,
            values=self.values,
            unreadable=self.unreadable,
            problems=self.problems,
            aliases={name: kept for name, kept in self.aliases.items() if name not in self},
            ordered=ordered,
            step=self._step(),
            metadata=self.metadata,
            notes=list(dict.fromkeys(self.notes)),
            state=self.state,
        )

    def _step(self) -> int | None:
        for key in ("step", "global_step"):
            stated = self.metadata.get(key)
            if isinstance(stated, int | str) and re.fullmatch("[0-9]{1,15}", str(stated)):
                return int(stated)
        return step_in_name(self.location.name)
