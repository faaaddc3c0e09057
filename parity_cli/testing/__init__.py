"""Goldens, taps, gates and comparisons in memory, for NumPy arrays and torch tensors alike.

The baseline always comes first. Nothing here imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from parity_cli.testing.public import *  # noqa: F403


def __getattr__(name: str) -> Any:
    # On first use, so that the pytest plugin costs other projects' test runs nothing.
    if name == "__all__" or not name.startswith("_"):
        public = import_module("parity_cli.testing.public")
        if name == "__all__" or name in public.__all__:
            return getattr(public, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__getattr__("__all__"))
