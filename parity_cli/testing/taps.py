"""Taps: copies of the values that pass named points, in execution order."""

import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from parity_cli.model.names import as_names
from parity_cli.terms.rules import matches
from parity_cli.testing.goldens import save_goldens
from parity_cli.testing.hooks import watching
from parity_cli.testing.leaves import flatten, host_copy

Value = TypeVar("Value")


class TapRegistry(Mapping[str, Any]):
    """A mapping from names to read-only NumPy arrays. A repeated name becomes `name#2`."""

    # It is one recorder, whatever it holds: `taps or NULL_TAPS` must not drop an empty one.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        return True

    def __init__(
        self,
        enabled: bool = True,
        include: str | Iterable[str] = ("*",),
        exclude: str | Iterable[str] = (),
    ) -> None:
        self.enabled = enabled
        self.include, self.exclude = as_names(include), as_names(exclude)
        self._taps: dict[str, Any] = {}
        self._uses: Counter[str] = Counter()
        self._scopes: list[str] = []

    def wants(self, full_name: str) -> bool:
        return (
            self.enabled
            and any(matches(full_name, glob) for glob in self.include)
            and not any(matches(full_name, glob) for glob in self.exclude)
        )

    def tap(self, name: str, value: Value) -> Value:
        """Copy `value` to the host and return it. A container's items become `name.key`."""
        if self.enabled:
            self.record(self.scoped(name), value)
        return value

    def record(self, full_name: str, value: object, occurrence: int | None = None) -> None:
        """`tap`, whatever the scope. `occurrence` says which use of the name this is."""
        if not self.wants(full_name):
            return
        torch = sys.modules.get("torch")
        if torch is not None and _is_capturing_a_graph(torch):
            # Raised in traced code, the error would only send the compiler back to eager mode.
            torch.compiler.disable(_refuse)(full_name)
        for name, leaf in flatten(value, full_name).items():
            copy = host_copy(leaf, name)
            self._taps[self._unused(name, occurrence)] = copy

    def _unused(self, name: str, occurrence: int | None) -> str:
        self._uses[name] += 1
        number = occurrence or self._uses[name]
        while (numbered := name if number == 1 else f"{name}#{number}") in self._taps:
            number += 1
        return numbered

    def uses(self, full_name: str) -> int:
        """How often the name was recorded."""
        return self._uses[full_name]

    def scoped(self, name: str) -> str:
        return ".".join([*self._scopes, str(name)])

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Prefix `name.` to what is tapped inside."""
        self._scopes.append(str(name))
        try:
            yield
        finally:
            self._scopes.pop()

    def watch(self, model: Any) -> AbstractContextManager["TapRegistry"]:
        """Tap every module of a torch model while the block runs.

        Outputs become `act/<module>`, and their gradients `act_grad/<module>`. If a backward
        pass ran, the parameters' gradients become `grad/<parameter>` as the block ends.
        """
        return watching(self, model)

    def names(self) -> list[str]:
        return list(self._taps)

    def to_dict(self) -> dict[str, Any]:
        return dict(self._taps)

    def clear(self) -> None:
        self._taps.clear()
        self._uses.clear()

    def save(
        self,
        path: str | os.PathLike[str],
        meta: Mapping[str, Any] | None = None,
        compress: bool = False,
    ) -> Path:
        return save_goldens(path, self, meta, compress)

    def __getitem__(self, name: str) -> Any:
        return self._taps[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._taps)

    def __len__(self) -> int:
        return len(self._taps)


NULL_TAPS = TapRegistry(enabled=False)


def _is_capturing_a_graph(torch: Any) -> bool:
    if torch.compiler.is_compiling():
        return True
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _refuse(name: str) -> None:
    raise RuntimeError(
        f"{name!r} cannot be tapped while a graph is being captured: it has no value yet. "
        "Run the model eagerly, or disable the taps."
    )
