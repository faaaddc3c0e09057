"""Which modules are the model, what it was given, and which ranks hold distinct samples."""

import gc
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from types import FrameType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from parity_cli.capture.recorder.shards import is_distributed
from parity_cli.model.names import WRAPPER_ATTRIBUTES

_LIBRARIES = ("torch", "parity_cli", "accelerate", "deepspeed")
_KINKS = re.compile("Relu|Threshold|Hard|Clamp|Abs|Max|Min|Am(ax|in)|Topk|CompiledFunction")


def held_by(*optimizers: Optimizer) -> set[int]:
    return {id(p) for each in optimizers for group in each.param_groups for p in group["params"]}


def owned_by(module: nn.Module) -> set[int]:
    """A sharded module shows its gathered parameters for as long as a pass has left them so."""
    groups = (_fsdp_group(part) for part in module.modules())
    shards = (each.sharded_param for group in groups if group for each in group.fsdp_params)
    return {id(parameter) for parameter in (*module.parameters(), *shards)}


def _fsdp_group(module: Any) -> Any:
    return (
        module._get_fsdp_state()._fsdp_param_group if hasattr(module, "_get_fsdp_state") else None
    )


def unwrapped(module: nn.Module) -> Iterator[nn.Module]:
    """The module, and each one that it merely wraps."""
    yield module
    for name, child in module.named_children():
        if name in (*WRAPPER_ATTRIBUTES, "module") and len(module._modules) == 1:
            yield from unwrapped(child)


def class_name(module: nn.Module) -> str:
    return type([*unwrapped(module)][-1]).__name__.removeprefix("FSDP")


def living_modules() -> list[nn.Module]:
    gc.collect()
    # isinstance would ask each object for its class, which wakes lazy modules and proxies.
    found = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
    return [module for module in found if "_modules" in vars(module)]


def outermost(modules: Sequence[nn.Module]) -> list[nn.Module]:
    inner = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in inner]


def owners_of(trained: set[int], called: nn.Module | None) -> list[nn.Module]:
    """As few modules as hold the trained parameters, the one that was called first."""
    if called is not None and trained <= owned_by(called):
        return [called]
    owned = {root: owned_by(root) & trained for root in outermost(living_modules())}
    if called is not None:
        owned = {called: owned_by(called) & trained} | owned
    chosen: list[nn.Module] = []
    covered: set[int] = set()
    for root in sorted(owned, key=lambda root: -len(owned[root])):
        if owned[root] - covered:
            chosen.append(root)
            covered |= owned[root]
    return sorted(chosen, key=lambda root: called not in [*root.modules()])


def _script_variables() -> Iterator[tuple[str, object]]:
    """Those of the outermost frame first."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            frames.insert(0, frame)
        frame = frame.f_back
    for frame in frames:
        for name, value in list(frame.f_locals.items()):
            if name == "self":
                yield from list(getattr(value, "__dict__", {}).items())
            else:
                yield name, value


def named_modules() -> dict[str, nn.Module]:
    """The modules that the script's variables hold."""
    found: dict[str, Any] = {}
    for name, value in _script_variables():
        if issubclass(type(value), nn.Module):
            found.setdefault(name, value)
    return found


def names_of(modules: Iterable[nn.Module]) -> dict[str, nn.Module]:
    """Each under the name of its variable, or else of its class."""
    variables = named_modules()
    names: dict[str, nn.Module] = {}
    for module in modules:
        held = (name for name, value in variables.items() if value in unwrapped(module))
        name = next(held, class_name(module))
        names[f"{name}{len(names) + 1}" if name in names else name] = module
    return names


def modules_called(name: str) -> list[nn.Module]:
    if (variable := named_modules().get(name)) is not None:
        return [variable]
    return outermost([module for module in living_modules() if class_name(module) == name])


def reached_by(function: Any, arguments: Iterable[object]) -> list[nn.Module]:
    """The modules that a function is handed, is a method of, or names."""
    values = [*arguments, owner := getattr(function, "__self__", None)]
    values += getattr(owner, "__dict__", {}).values() if not isinstance(owner, nn.Module) else ()
    with suppress(TypeError, ValueError):
        outer = inspect.getclosurevars(function)
        values += [*outer.nonlocals.values(), *outer.globals.values()]
    return [value for value in values if isinstance(value, nn.Module)]


def named_inputs(callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Under the names of the parameters, so that passing by position or by name is the same."""
    function = [*unwrapped(callee)][-1].forward if isinstance(callee, nn.Module) else callee
    names = []
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(function).parameters.values()
        names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    names += map(str, range(len(names), len(args)))
    return dict(zip(names, args, strict=False)) | kwargs


def has_kinks(losses: Iterable[torch.Tensor]) -> bool:
    """Whether a rounding may send some gradient another way. Compiled code does not tell."""
    left: list[Any] = [loss.grad_fn for loss in losses]
    seen = {None}
    while left:
        if (node := left.pop()) not in seen:
            if _KINKS.search(node.name()):
                return True
            seen.add(node)
            left += [earlier for earlier, _ in node.next_functions]
    return False


def data_group(roots: Iterable[nn.Module]) -> tuple[Any, str]:
    """The Recorder's `data_group`, and how it was found."""
    if not (dist.is_available() and dist.is_initialized()):
        return None, "one process"
    world = dist.get_world_size()
    modules = [module for root in roots for module in root.modules()]
    for module in modules:
        if isinstance(module, nn.parallel.DistributedDataParallel):
            return module.process_group, f"{module.process_group.size()} of {world} ranks, by DDP"
        if group := _fsdp_group(module):
            mesh = group.mesh_info.mesh
            return mesh, f"{mesh.size()} of {world} ranks, by FSDP2"
    sharded: Any = next((p for m in modules for p in m.parameters() if is_distributed(p)), None)
    if sharded is None:
        return None, f"all {world} ranks, by assumption"
    places: list[Any] = [None] * world
    dist.all_gather_object(places, own := sharded.device_mesh.get_coordinate())
    ranks = [rank for rank, place in enumerate(places) if place == own]
    how = f"{len(ranks)} of {world} ranks, beside tensor parallelism"
    return SimpleNamespace(mesh=torch.tensor(ranks, device="cpu")), how
