"""A checksum of values and their positions, to which the shards of a tensor add up.

The functions use operators alone, so they take int64 arrays of NumPy and of torch alike.
"""

from typing import Any

MODULUS = 1 << 64
_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - MODULUS
_FIRST_FACTOR = 0xBF58476D1CE4E5B9 - MODULUS
_SECOND_FACTOR = 0x94D049BB133111EB - MODULUS


def _shifted(words: Any, bits: int) -> Any:
    """A logical shift, which torch lacks."""
    return (words >> bits) & ((1 << (64 - bits)) - 1)


def mix(words: Any, index: Any) -> Any:
    """splitmix64 of `words + (index + 1) * golden ratio`.

    A tensor's checksum is the sum of `mix(float64 bits, flat index)` modulo 2**64.
    """
    words = words + (index + 1) * _GOLDEN_RATIO
    words = (words ^ _shifted(words, 30)) * _FIRST_FACTOR
    words = (words ^ _shifted(words, 27)) * _SECOND_FACTOR
    return words ^ _shifted(words, 31)
