"""Seeing the calls that a script itself makes to modules and to compiled functions.

Nothing here is in place while such a call runs, so `torch.compile` traces what it always would.
"""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import nn

from parity_cli.capture.attach.patching import Run, wrap

# Is given what is called, a function that makes the call, and its arguments.
Intercept = Callable[[Any, Run, tuple[Any, ...], dict[str, Any]], Any]


class Calls:
    def __init__(self, intercept: Intercept) -> None:
        self._intercept = intercept
        self._plain = nn.Module.__call__
        self._searching = self._inside = False

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            run = partial(self._plain, module)
            return (
                self._call(module, run, args, kwargs)
                if _has_weights(module)
                else run(*args, **kwargs)
            )

        self._seen = call
        wrap(torch, "compile", self._compile)

    def search(self, searching: bool) -> None:
        """Whether the calls of every module are intercepted."""
        self._searching = searching
        self._install()

    def follow(self, module: nn.Module) -> None:
        """Intercept this module's calls. torch leaves the attribute out of copies and pickles."""
        run = module._compiled_call_impl or module._call_impl
        vars(module)["_compiled_call_impl"] = lambda *args, **kwargs: self._call(
            module, run, args, kwargs
        )

    def _install(self) -> None:
        active = self._searching and not self._inside
        if nn.Module.__call__ is not (wanted := self._seen if active else self._plain):
            nn.Module.__call__ = wanted  # type: ignore[method-assign]

    @contextmanager
    def _lifted(self) -> Iterator[None]:
        was_inside, self._inside = self._inside, True
        self._install()
        try:
            yield
        finally:
            self._inside = was_inside
            self._install()

    def _call(self, callee: Any, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling() or self._inside or not _on_main_thread():
            return run(*args, **kwargs)
        with self._lifted():
            return self._intercept(callee, run, args, kwargs)

    def _compile(self, compile: Run, model: Any = None, **options: Any) -> Any:
        if model is None:
            return partial(self._compile, compile, **options)
        with self._lifted():
            compiled = compile(model, **options)
        if not inspect.isfunction(compiled) or compiled is model:
            return compiled

        @wraps(compiled)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return compiled(*args, **kwargs)
            return self._call(model, compiled, args, kwargs)

        return call


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
