"""JSON that every parser accepts: non-finite numbers become "nan", "inf" and "-inf"."""

import json
import math
from typing import Any

import msgspec
import orjson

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


def indented(plain: object, indent: int = 1) -> bytes:
    """`dumps` of plain values, in which every float is finite."""
    try:
        return msgspec.json.format(orjson.dumps(plain), indent=indent) + b"\n"
    except orjson.JSONEncodeError:  # an integer beyond 64 bits, or a name that is not Unicode
        return json.dumps(plain, indent=indent).encode() + b"\n"
