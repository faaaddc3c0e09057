"""The dotted names of modules and tensors."""

import re
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from operator import eq, itemgetter
from typing import Any

from parity_cli.model.lazy_regex import lazy_regex

# The attributes under which torch's wrappers keep the module that they wrap. DDP's is `module`.
WRAPPER_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")

# In a tensor file, these prefixes tell a module's output, its gradient and a parameter's gradient.
ACT, ACT_GRAD, GRAD = "act/", "act_grad/", "grad/"
MODEL_OUTPUT = "(output)"  # the model's own path is empty

_WRAPPER = lazy_regex(rf"(?:^|(?<=[./]))(?:module|{'|'.join(WRAPPER_ATTRIBUTES)})\.")
_CONTAINERS = lazy_regex(r"((state_dict|base_model|model|transformer|bert|roberta|params)\.)*")
_INDEX = re.compile(rb"(?<![^./_])0{1,9}(?![^./_])")  # in a name whose digits are all zeroed
_ZEROED = bytes.maketrans(b"123456789", b"000000000")


def unwrapped(name: str) -> str:
    return _WRAPPER.sub("", name) if "module." in name or "_mod." in name else name


def without_containers(name: str) -> str:
    """The name that a weight keeps, whichever head or training state holds its model."""
    return _CONTAINERS.sub("", unwrapped(name), count=1)


def wrappers_in(name: str) -> list[str]:
    return _WRAPPER.findall(name)


def first_occurrence(name: str) -> str:
    """A name that is recorded again becomes `name#2`, `name#3`, and so on."""
    return re.sub(r"#[0-9]+\Z", "", name)


@lru_cache(maxsize=4096)
def _indices(zeroed: bytes) -> tuple[slice | None, Callable[[str], Any]]:
    """A name's first index, and what cuts out all else. Names alike but for digits share both."""
    edges = [0, *(edge for found in _INDEX.finditer(zeroed) for edge in found.span()), None]
    first = slice(*edges[1:3]) if len(edges) > 2 else None
    return first, itemgetter(*map(slice, edges[::2], edges[1::2]))


def pattern_of(name: str) -> str:
    """`layers.3.experts.7.weight` is one of `layers.*.experts.*.weight`."""
    first, between = _indices(name.encode("ascii", "replace").translate(_ZEROED))
    return "*".join(between(name)) if first else name


def layer_of(name: str) -> tuple[str, int] | None:
    """The stack that a name lies in and its place there: `("model.layers", 3)`."""
    first, _ = _indices(name.encode("ascii", "replace").translate(_ZEROED))
    return first and _layer(name[: first.start], name[first])


@lru_cache(maxsize=4096)
def _layer(before: str, index: str) -> tuple[str, int]:
    return before.rstrip("./_").rpartition("/")[2], int(index)


def in_natural_order(name: str) -> tuple[str | int, ...]:
    """A sort key under which `version_2` precedes `version_10`."""
    runs = re.split(r"([0-9]{1,18})", name)
    return tuple(int(run) if at % 2 else run for at, run in enumerate(runs))


def listed_alike(first: Collection[str], second: Collection[str]) -> bool:
    """The same names in the same order, as is usual. It is much quicker than looking each up."""
    return len(first) == len(second) and all(map(eq, first, second))


def lacked_by(other: Collection[str], names: Collection[str]) -> list[str]:
    return [] if listed_alike(names, other) else [name for name in names if name not in other]


def unshared(first: Collection[str], second: Collection[str]) -> list[str]:
    lone = lacked_by(second, first)
    return lone + lacked_by(first, second) if lone or len(first) != len(second) else []


def as_names(given: str | Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)
