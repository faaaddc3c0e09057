"""Nested containers of values, such as batches, model outputs and state dicts."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any


def branches(value: object) -> list[tuple[str, Any]] | None:
    """The named items of a container, or None for anything else."""
    if isinstance(value, Mapping):
        return [(str(key), item) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [(str(index), item) for index, item in enumerate(value)]
    if is_dataclass(value):
        return [(field.name, getattr(value, field.name, None)) for field in fields(value)]
    if isinstance(value, SimpleNamespace):
        return list(vars(value).items())
    return None
