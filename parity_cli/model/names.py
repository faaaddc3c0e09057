"""The dotted names of modules and tensors."""

import re
from collections.abc import Iterable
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
    return _INDEX.sub("*", name)


def layer_of(name: str) -> tuple[str, int] | None:
    """The stack that a name lies in and its place there: `("model.layers", 3)`."""
    found = _INDEX.search(name)
    if found is None:
        return None
    return name[: found.start()].rstrip("./_").rpartition("/")[2], int(found[0])


def in_natural_order(name: str) -> tuple[str | int, ...]:
    """A sort key under which `version_2` precedes `version_10`."""
    runs = re.split(r"([0-9]{1,18})", name)
    return tuple(int(run) if at % 2 else run for at, run in enumerate(runs))


def as_names(given: str | Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)
