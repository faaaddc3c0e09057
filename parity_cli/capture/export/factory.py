"""Loading what `MODULE:FACTORY` names."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from operator import attrgetter
from pathlib import Path
from types import ModuleType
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
    sys.path[:0] = [folder for folder in folders if folder not in sys.path]
    try:
        loaded = _import_file(Path(module)) if module.endswith(".py") else import_module(module)
        found = attrgetter(name)(loaded)
    except (Exception, SystemExit) as error:
        raise UsageError(f"Cannot import {reference!r}: {type(error).__name__}: {error}") from error
    if not callable(found):
        raise UsageError(f"{reference!r} is not a function.")
    return found


def _import_file(file: Path) -> ModuleType:
    """This very file, though `old/model.py` was imported before `new/model.py`."""
    known = sys.modules.get(file.stem)
    if (path := getattr(known, "__file__", None)) and Path(path).resolve() == file.resolve():
        return sys.modules[file.stem]
    name = file.stem if known is None else f"{file.stem}_{len(sys.modules)}"
    spec = spec_from_file_location(name, file.resolve())
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


@contextmanager
def importing_apart(reference: str) -> Iterator[None]:
    """Forget the modules beside a file afterwards, so that another folder's are not mistaken
    for them. Two checkouts of one project would otherwise be compared with themselves."""
    file = Path(reference.rpartition(":")[0])
    known, search = set(sys.modules), list(sys.path)
    try:
        yield
    finally:
        if file.suffix == ".py":
            sys.path[:] = search
            for name in set(sys.modules) - known:
                top = file.resolve().parent / name.partition(".")[0]
                if top.is_dir() or top.with_suffix(".py").is_file():
                    del sys.modules[name]


def call_factory(reference: str, *, needs_inputs: bool = True) -> dict[str, Any]:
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
    if isinstance(made, torch.nn.Module) and not needs_inputs:
        return {"model": made}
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
