"""Loading what `MODULE:FACTORY` names."""

import os
import sys
from collections.abc import Mapping
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from parity_cli.capture.export import private
from parity_cli.model.errors import EvidenceError, UsageError

_KEYS = ("model", "args", "kwargs", "dynamic_shapes")
_SYNONYMS = {"inputs": "args", "example_inputs": "args"}
_RETURNS = (
    "(model, args), (model, args, dynamic_shapes), (model, args, kwargs), "
    f"(model, args, kwargs, dynamic_shapes), or a dict with the keys {', '.join(_KEYS)}"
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
    if isinstance(made, Mapping):
        named = {_SYNONYMS.get(key, str(key)): value for key, value in made.items()}
        if "model" in named and len(named) == len(made) and set(named) <= set(_KEYS):
            return named
    if isinstance(made, tuple | list) and 2 <= len(made) <= len(_KEYS):
        skips_kwargs = len(made) == 3 and not _are_keyword_arguments(made[2])
        keys = ("model", "args", "dynamic_shapes") if skips_kwargs else _KEYS
        return dict(zip(keys, made, strict=False))
    raise UsageError(f"{reference} must return {_RETURNS}; not this {type(made).__name__}.")


def _are_keyword_arguments(given: Any) -> bool:
    """Dynamic shapes hold no tensors, and give each name a container or None."""
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        return False
    return any(isinstance(value, int | float | str) for value in given.values()) or any(
        map(torch.is_tensor, private.flatten(dict(given))[0])
    )
