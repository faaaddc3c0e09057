"""When two settings are the same."""

import re
from typing import Any, Final

from parity_cli.model.configs import Config
from parity_cli.terms.config_keys import belongs

ABSENT: Final = object()
# YAML 1.1 takes these for strings, and tools that read it pass them on as such.
_EXPONENT = re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+")


def differing(baseline: Config, candidate: Config) -> dict[str, tuple[Any, Any]]:
    """The keys whose values differ, with both values. One of them may be ABSENT."""
    pairs = {
        key: (baseline.values.get(key, ABSENT), candidate.values.get(key, ABSENT))
        for key in baseline.values | candidate.values
    }
    return {key: pair for key, pair in pairs.items() if not same(key, *pair)}


def same(key: str, ours: Any, theirs: Any) -> bool:
    if not (isinstance(ours, list) and isinstance(theirs, list)):
        return _same_scalar(ours, theirs)
    if len(ours) != len(theirs):
        return False
    return all(map(_same_scalar, ours, theirs)) or (
        belongs(key, "unordered") and sorted(map(repr, ours)) == sorted(map(repr, theirs))
    )


def _same_scalar(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, bool) or isinstance(theirs, bool):
        return ours is theirs
    if ours == theirs or (ours != ours and theirs != theirs):
        return True
    if isinstance(ours, str) == isinstance(theirs, str):
        return False
    text, number = (ours, theirs) if isinstance(ours, str) else (theirs, ours)
    return bool(_EXPONENT.fullmatch(text)) and float(text) == number
