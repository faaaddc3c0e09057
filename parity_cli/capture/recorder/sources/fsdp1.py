"""FSDP1: each unit's parameters lie in one flat parameter, of which a rank holds a stretch."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from parity_cli.capture.modules import joined, modules_of
from parity_cli.capture.recorder.regions import all_of
from parity_cli.capture.recorder.shards import Held
from parity_cli.capture.recorder.sources.base import ParameterSource, Slot, Watched
from parity_cli.model.errors import UsageError


@dataclass(eq=False)
class _Parameter(Watched):
    """`tensor` is the flat parameter. `main` is too, or under `use_orig_params` a view of it."""

    @property
    def trainable(self) -> bool:
        return self.main is not None and self.main.requires_grad

    def weights(self) -> Held:
        # A forward pass with no backward pass leaves the flat parameter gathered.
        return self.slot.of(getattr(self.tensor, "_local_shard", self.tensor))

    def master(self) -> Held:
        return self.weights()

    def gradient(self) -> Held | None:
        found = None if self.main is None else self.main.grad
        return None if found is None else self.main_slot.of(found)


class FlatParameterSource(ParameterSource):
    def parameters(self) -> list[Watched]:
        modules = modules_of(self.model)
        flat: dict[int, dict[str, Watched]] = {}  # by module and attribute
        for path, module in modules:
            if "_fsdp_wrapped_module" in module._modules and (handle := vars(module)["_handle"]):
                _add_unit(path, handle.flat_param, flat)
        watched: dict[int, Watched] = {}
        for path, module in modules:
            own = flat.get(id(module), {})
            for name, tensor in module._parameters.items():
                if tensor is not None and name != "_flat_param" and name not in own:  # ignored
                    own[name] = watched.get(id(tensor)) or Watched([], tensor, tensor)
            for name, found in own.items():
                key = id(found if isinstance(found, _Parameter) else found.tensor)
                watched.setdefault(key, found).names.append(joined(path, name))
        return list(watched.values())


def _add_unit(path: str, unit: Any, flat: dict[int, dict[str, Watched]]) -> None:
    if any(extension is not None for extension in unit._param_extensions):
        raise UsageError(
            f"FSDP1 has flattened tensor-parallel shards in {path or 'the model'}, and the "
            "Recorder cannot place them; use `fully_shard`"
        )
    parts = zip(unit._param_infos, unit._shapes, unit._shard_param_infos, strict=True)
    for index, (info, shape, shard) in enumerate(parts):
        first = shard.intra_param_start_idx or 0
        region = all_of(tuple(shape)).stretch(first, first + (shard.numel_in_shard or 0))
        slot = Slot(region, shard.offset_in_shard or 0)
        main: Tensor = unit if unit._params is None else unit._params[index]
        found = _Parameter([], unit, main, slot, slot if main is unit else Slot(region, 0))
        flat.setdefault(id(info.module), {})[info.param_name] = found
    for tie in unit._shared_param_infos:
        found_first = flat[id(tie.prim_module)][tie.prim_param_name]
        flat.setdefault(id(tie.module), {})[tie.param_name] = found_first
