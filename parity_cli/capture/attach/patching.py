"""Standing between a script and a function that it calls."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch._compile import _disable_dynamo

Run = Callable[..., Any]


def wrap(owner: object, name: str, wrapper: Run, *, traceable: bool = True) -> None:
    """From now on `wrapper` is called instead, with the function as its first argument."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    replace(owner, name, wrapped if traceable else untraced(wrapped))


def untraced(function: Run) -> Run:
    """Unlike torch.compiler.disable, it imports the compiler only when it is called."""
    return _disable_dynamo(function)


def replace(owner: object, name: str, function: Any) -> None:
    """TorchScript still compiles the original."""
    original = getattr(owner, name)
    function.__prepare_scriptable__ = lambda: original
    setattr(owner, name, function)
