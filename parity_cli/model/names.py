"""The dotted names of modules and tensors."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache

from parity_cli.model.lazy_regex import lazy_regex

# The attributes under which torch's wrappers keep the module that they wrap. DDP's is `module`.
WRAPPER_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")

# In a tensor file, these prefixes tell a module's output, its gradient and a parameter's gradient.
ACT, ACT_GRAD, GRAD = "act/", "act_grad/", "grad/"
MODEL_OUTPUT = "(output)"  # the model's own path is empty

_WRAPPER = lazy_regex(rf"(?:^|(?<=[./]))(?:module|{'|'.join(WRAPPER_ATTRIBUTES)})\.")
_CONTAINERS = lazy_regex(r"((state_dict|base_model|model|transformer|bert|roberta|params)\.)*")
_INDEX = lazy_regex(r"\d(?<![^./_]\d)\d{0,8}(?![^./_])")  # a leading digit is found fastest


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


@lru_cache(maxsize=1 << 17)  # diagnosis and each report ask again
def pattern_of(name: str) -> str:
    """`layers.3.experts.7.weight` is one of `layers.*.experts.*.weight`."""
    return ".".join(map(_pattern_of_part, name.rsplit(".", 3)))


@lru_cache(maxsize=4096)  # many names share all but their ends
def _pattern_of_part(part: str) -> str:
    return _INDEX.sub("*", part)


def layer_of(name: str) -> tuple[str, int] | None:
    """The stack that a name lies in and its place there: `("model.layers", 3)`."""
    found = _INDEX.search(name)
    return found and _layer(name[: found.start()], found[0])


@lru_cache(maxsize=4096)
def _layer(before: str, index: str) -> tuple[str, int]:
    return before.rstrip("./_").rpartition("/")[2], int(index)


def in_natural_order(name: str) -> tuple[str | int, ...]:
    """A sort key under which `version_2` precedes `version_10`."""
    runs = re.split(r"([0-9]{1,18})", name)
    return tuple(int(run) if at % 2 else run for at, run in enumerate(runs))


def lacked_by(other: Collection[str], names: Collection[str]) -> list[str]:
    """Those of `names` that are not in `other`. Equal lists are much quicker to see."""
    return [] if list(names) == list(other) else [name for name in names if name not in other]


def as_names(given: str | Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)
