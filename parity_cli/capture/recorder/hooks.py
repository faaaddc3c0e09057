"""Module hooks that change nothing about the model they are put on."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def uncompiled(function: Function) -> Function:
    """After a graph break, `torch.compile` would otherwise go on into our code."""
    return cast(Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


class Observer:
    """A hook that compiled code leaves out, and that a copy of the model does not inherit.

    Observing inside a compiled region takes `break_graphs`, which changes what gets fused, and
    with that the numbers.
    """

    def __init__(
        self, observe: Callable[..., None] | None = None, *, break_graphs: bool = False
    ) -> None:
        self._break_graphs = break_graphs
        self._observe = None if observe is None else uncompiled(observe)

    def __call__(self, *arguments: Any) -> None:
        if (self._break_graphs or not torch.compiler.is_compiling()) and self._observe is not None:
            self._observe(*arguments)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Observer, ()


def takes_hooks(module: torch.nn.Module) -> bool:
    return not isinstance(module, torch.jit.ScriptModule)
