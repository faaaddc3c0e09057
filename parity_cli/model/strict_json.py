"""JSON that every parser accepts: non-finite numbers become "nan", "inf" and "-inf"."""

import json
import math
from typing import Any

import msgspec

_AS_THEY_ARE = frozenset({str, int, bool, type(None)})


def _plain(value: object) -> object:
    to_list = getattr(value, "tolist", None)  # NumPy scalars and arrays
    return to_list() if to_list else str(value)


def _strict(value: Any) -> Any:
    """Changes tables in place, which `to_builtins` has just made."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, dict):
        for key, item in value.items():
            if (kind := type(item)) not in _AS_THEY_ARE and (kind is not float or item - item):
                value[key] = _strict(item)
    elif isinstance(value, (list, tuple)):
        return [item if type(item) in _AS_THEY_ARE else _strict(item) for item in value]
    return value


def to_strict(value: object) -> Any:
    """Records, arrays and containers as plain JSON values."""
    return _strict(msgspec.to_builtins(value, enc_hook=_plain, str_keys=True))


def dumps(value: object, *, indent: int = 1) -> bytes:
    """Indented JSON with a final newline."""
    return indented(to_strict(value), indent)


def indented(strict: object, indent: int = 1) -> bytes:
    """`dumps` of values and records in which every Python float is finite."""
    try:
        compact = msgspec.json.encode(strict, enc_hook=to_strict)
    except UnicodeEncodeError:  # a name that is not Unicode
        return json.dumps(to_strict(strict), indent=indent).encode() + b"\n"
    return msgspec.json.format(compact, indent=indent) + b"\n"
