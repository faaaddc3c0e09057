"""PLACEHOLDER: its owner replaces this file."""

from typing import Any


def print_inspection(found: dict[str, Any], *, verbose: bool = False) -> None:
    print(found)
