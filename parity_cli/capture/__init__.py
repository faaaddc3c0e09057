"""Recording evidence from PyTorch. The only package that imports torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from parity_cli.capture.public import *  # noqa: F403


def __getattr__(name: str) -> Any:
    # On first use, so that attaching costs a launcher or a data-loader worker nothing.
    if name == "__all__" or not name.startswith("_"):
        public = import_module("parity_cli.capture.public")
        if name == "__all__" or name in public.__all__:
            return getattr(public, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__getattr__("__all__"))
