"""Loading what `MODULE:FACTORY` names."""

import os
import sys
from collections.abc import Mapping
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

from parity_cli.model.errors import EvidenceError, UsageError

_KEYS = ("model", "args", "kwargs", "dynamic_shapes")
_RETURNS = (
    "(model, args), (model, args, dynamic_shapes), (model, args, kwargs, dynamic_shapes), "
    f"or a dict with the keys {', '.join(_KEYS)}"
)


def import_function(reference: str) -> Any:
    """The module is a dotted name, looked up from the working directory first, or a file."""
    module, _, name = reference.rpartition(":")
    if not module or not name:
        raise UsageError(f"{reference!r} is not MODULE:FUNCTION, such as models.gpt:example.")
    folders = [os.getcwd()]
    if module.endswith(".py"):
        if not os.path.isfile(module):
            raise UsageError(f"The file {module!r} does not exist. Check the path.")
        folders.insert(0, os.path.dirname(os.path.abspath(module)))
        module = Path(module).stem
    sys.path[:0] = [folder for folder in folders if folder not in sys.path]
    try:
        found = attrgetter(name)(import_module(module))
    except (Exception, SystemExit) as error:
        raise UsageError(f"Cannot import {reference!r}: {type(error).__name__}: {error}") from error
    if not callable(found):
        raise UsageError(f"{reference!r} is not a function.")
    return found


def call_factory(reference: str) -> dict[str, Any]:
    """The first arguments of `check_export`."""
    factory = import_function(reference)
    try:
        made = factory()
    except (Exception, SystemExit) as error:
        raise EvidenceError(
            reference,
            f"the factory raised {type(error).__name__}: {error}",
            "make it run when called with no arguments",
            code="factory_failed",
        ) from error
    if isinstance(made, Mapping) and "model" in made and set(made) <= set(_KEYS):
        return dict(made)
    if isinstance(made, tuple | list) and 2 <= len(made) <= len(_KEYS):
        keys = _KEYS if len(made) == len(_KEYS) else ("model", "args", "dynamic_shapes")
        return dict(zip(keys, made, strict=False))
    raise UsageError(f"{reference} must return {_RETURNS}; not this {type(made).__name__}.")
