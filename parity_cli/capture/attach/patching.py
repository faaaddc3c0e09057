"""Standing between a script and a function that it calls."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

Run = Callable[..., Any]


def wrap(owner: object, name: str, wrapper: Run, *, traceable: bool = True) -> None:
    """From now on `wrapper` is called instead, with the function as its first argument."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    # Unlike torch.compiler.disable, this imports the compiler only when it is called.
    replace(owner, name, wrapped if traceable else torch._disable_dynamo(wrapped))


def replace(owner: object, name: str, function: Any) -> None:
    """TorchScript still compiles the original."""
    original = getattr(owner, name)
    function.__prepare_scriptable__ = lambda: original
    setattr(owner, name, function)
