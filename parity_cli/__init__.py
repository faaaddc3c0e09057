"""diff for training runs: do two runs agree, where do they first part, and why?

>>> report = parity_cli.compare("runs/a", "runs/b")  # doctest: +SKIP
>>> report.verdict, report.first_divergence  # doctest: +SKIP
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from parity_cli.model.version import VERSION

__version__ = VERSION

if TYPE_CHECKING:
    from parity_cli.api.public import *  # noqa: F403
    from parity_cli.launch.recording import record as record
    from parity_cli.launch.trial import run as run

_LAUNCHERS = {"record": "parity_cli.launch.recording", "run": "parity_cli.launch.trial"}


def __getattr__(name: str) -> Any:
    # On first use, so that the pytest plugin costs other projects' test runs nothing.
    if name in _LAUNCHERS:
        return getattr(import_module(_LAUNCHERS[name]), name)
    if name == "__all__":
        return [*import_module("parity_cli.api.public").__all__, *_LAUNCHERS]
    if not name.startswith("_"):
        public = import_module("parity_cli.api.public")
        if name in (*public.__all__, "map"):  # * must not hide the builtin
            return getattr(public, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), "__version__"]
