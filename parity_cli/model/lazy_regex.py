"""Patterns that are compiled on first use. Most runs use few, and compiling all slows the start."""

import re
from typing import Any, AnyStr, cast


class _Pending:
    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        found = vars(self)[name] = getattr(re.compile(*self._arguments), name)
        return found


def lazy_regex(pattern: AnyStr, flags: int = 0) -> re.Pattern[AnyStr]:
    """As `re.compile`. Call its methods, since the functions of `re` do not take it."""
    return cast(re.Pattern[AnyStr], _Pending(pattern, flags))
