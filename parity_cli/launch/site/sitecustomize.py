"""Every Python of a recorded command runs this first, since its folder is on PYTHONPATH.

It may be any Python, with or without parity, so this needs the standard library alone.
"""

from __future__ import annotations

import fcntl
import importlib.machinery
import importlib.util
import json
import os
import random
import sys
from collections.abc import Callable
from typing import Any


class Imports:
    """Calls a function once a module has been imported, and imports nothing itself."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[Callable[[Any], object]]] = {}
        self._finding: set[str] = set()

    def after(self, name: str, function: Callable[[Any], object]) -> None:
        if name in sys.modules:
            function(sys.modules[name])
        else:
            self._waiting.setdefault(name, []).append(function)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._waiting or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._waiting)
        return spec


class _Loader:
    def __init__(self, loader: Any, waiting: dict[str, list[Callable[[Any], object]]]) -> None:
        self._loader, self._waiting = loader, waiting

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for function in self._waiting.pop(module.__spec__.name, ()):
            function(module)


def _attach(plan: dict[str, Any], imports: Imports) -> None:
    own = os.path.join(plan["mailbox"], str(os.getpid()))
    if not os.path.isdir(plan["mailbox"]):  # it has outlived the command
        return
    # While the lock is held, the launcher knows that this process id is still ours.
    fcntl.flock(os.open(own + ".alive", os.O_CREAT | os.O_WRONLY), fcntl.LOCK_SH)
    try:
        attach = importlib.import_module("parity_cli.capture.attach").attach
    except (ImportError, SyntaxError) as error:
        seen = {
            "problem": f"runs in {sys.executable}, which cannot import parity ({error})",
            "next_step": "install this version of parity there, with Python 3.11 or newer: "
            f"{sys.executable} -m pip install parity-cli",
        }
        with open(own + ".tmp", "w") as file:
            json.dump(seen, file)
        os.replace(own + ".tmp", own + ".json")
        raise SystemExit(3) from None
    attach(plan, imports.after)


def _prepare(plan: dict[str, Any]) -> None:
    imports = Imports()
    sys.meta_path.insert(0, imports)
    imports.after("torch", lambda torch: _attach(plan, imports))
    seed = plan["seed"]
    if seed is not None:
        random.seed(seed)
        imports.after("numpy.random", lambda generator: generator.seed(seed))
        # Where `default_rng()` takes its entropy from, if it is given no seed.
        imports.after(
            "numpy.random", lambda m: setattr(m.bit_generator, "randbits", lambda _: seed)
        )
        imports.after("torch", lambda torch: torch.manual_seed(seed))


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if "PARITY_ATTACH" in os.environ:
    _prepare(json.loads(os.environ["PARITY_ATTACH"]))
_run_the_one_that_this_hides()
