"""A model's modules and tensors, under names that no wrapper changes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from parity_cli.model.errors import UsageError
from parity_cli.model.names import WRAPPER_ATTRIBUTES
from parity_cli.model.trees import branches

Model = nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module]
# The classes of torch, DeepSpeed and Megatron that keep what they wrap in `module`.
_WRAPPERS = {
    "DistributedDataParallel",
    "DataParallel",
    "DeepSpeedEngine",
    "_BaseDataParallel",
    "Float16Module",
}


def joined(*parts: str) -> str:
    return ".".join(filter(None, parts))


def roots_of(model: Model) -> list[tuple[str, nn.Module]]:
    """The modules that the loop calls, each with the prefix of its names."""
    roots: list[tuple[str, Any]]
    if isinstance(model, Mapping):
        roots = list(model.items())
    else:
        roots = [("", part) for part in (model if isinstance(model, Sequence) else [model])]
    if not roots or not all(isinstance(root, nn.Module) for _, root in roots):
        raise UsageError("model must be a torch module, or a list or dict of them")
    return roots


def lineage(instance: object) -> set[str]:
    """The names of its classes, which tell what it is without importing their library."""
    return {kind.__name__ for kind in type(instance).__mro__}


def is_megatrons(instance: object) -> bool:
    return any(kind.__module__.startswith("megatron.core.") for kind in type(instance).__mro__)


def walk(module: nn.Module, path: str, first: int = 0) -> Iterator[tuple[str, nn.Module]]:
    """Every module, parents first. A wrapper and what it wraps have the same path.

    Megatron numbers each rank's layers and experts from 0. They get the whole model's numbers.
    """
    yield path, module
    for name, child in module._modules.items():
        if child is None:
            continue
        if name in WRAPPER_ATTRIBUTES or (name == "module" and lineage(module) & _WRAPPERS):
            name = ""
        elif name.isdecimal() and "layer_number" in vars(child) and is_megatrons(child):
            name = str(vars(child)["layer_number"] - 1)
        elif first:
            name = str(first + int(name))
        group = vars(module).get("ep_group") if name == "local_experts" else None
        earlier = 0 if group is None else group.rank() * len(child._modules)
        yield from walk(child, joined(path, name), earlier)


def modules_of(model: Model) -> list[tuple[str, nn.Module]]:
    return [found for prefix, root in roots_of(model) for found in walk(root, prefix)]


def compiled_paths(model: Model) -> list[str]:
    return [
        path
        for path, module in modules_of(model)
        if "_orig_mod" in module._modules or getattr(module, "_compiled_call_impl", None)
    ]


def parameters_of(model: Model) -> dict[str, Tensor]:
    """A tied parameter appears under each of its names."""
    modules = modules_of(model)
    for _, module in modules:
        if hasattr(module, "_get_fsdp_state"):
            module.reshard()  # type: ignore[operator]  # a forward pass may have left it gathered
    found: dict[str, Tensor] = {}
    for path, module in modules:
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if isinstance(parameter, nn.UninitializedParameter):
                raise UsageError(
                    f"{joined(path, name)} is lazy and has no shape yet; "
                    "run one forward pass before the Recorder is created"
                )
            if found.setdefault(joined(path, name), parameter) is not parameter:
                raise UsageError(
                    f"two parameters are named {joined(path, name)!r}; "
                    "pass the modules as a dict, whose keys become prefixes"
                )
    return found


def buffers_of(model: Model) -> dict[str, Tensor]:
    """The buffers that a checkpoint would hold."""
    return {
        joined(path, name): buffer
        for path, module in modules_of(model)
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    }


def tensors_in(value: object, path: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    else:
        for name, item in branches(value) or ():
            yield from tensors_in(item, joined(path, name))
