"""Module hooks that change nothing about the model they are put on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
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


@contextmanager
def intercepted(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """`wrapper` is called in place of a method, with that method as its first argument."""
    method, own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, lambda *args, **kwargs: wrapper(method, *args, **kwargs))
    try:
        yield
    finally:
        setattr(owner, name, method) if own else delattr(owner, name)


def capturing_a_graph() -> bool:
    """Nothing runs while a CUDA graph is captured, and what we added would be replayed."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]


def takes_hooks(module: torch.nn.Module) -> bool:
    return not isinstance(module, torch.jit.ScriptModule)
