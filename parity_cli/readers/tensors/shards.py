"""One rank's file, read alone, and the empty placeholders that it may hold for parameters."""

from msgspec.structs import replace

from parity_cli.model.errors import EvidenceError
from parity_cli.model.lazy_regex import lazy_regex
from parity_cli.model.source import Location
from parity_cli.model.tensors import TensorSet

_RANK_FILE = lazy_regex(r"shard-\d+-model-|zero_pp_rank_|mp_rank_|model_world_size_|__\d+_\d+")


def placeholder(file: object, name: str) -> EvidenceError:
    return EvidenceError(
        file,
        f"{name!r} is an empty placeholder, as ZeRO-3 and FSDP leave for a sharded parameter",
        "give the folder of the whole checkpoint, or gather the weights before saving",
        code="placeholder",
    )


def as_lone_file(content: TensorSet, file: Location) -> TensorSet:
    is_deepspeed = "ds_version" in content.values
    buffers = {f"module.{v}" for k, v in content.values.items() if k.startswith("buffer_names.")}
    hollow = {
        name: placeholder(file, name)
        for name, tensor in content.tensors.items()
        if tensor.shape == (0,)
        and (name.endswith(".weight") or (is_deepspeed and name.startswith("module.")))
        and name not in buffers
    }
    in_rank_folder = file.parent.name.startswith("mp_rank_")
    content.state.is_shard |= in_rank_folder or _RANK_FILE.search(file.name) is not None
    if content.state.is_shard:
        content.notes.append(f"{file} may be one rank's part of a checkpoint, and was read alone")
    if not hollow:
        return content
    tensors = {name: tensor for name, tensor in content.tensors.items() if name not in hollow}
    return replace(content, tensors=tensors, unreadable=content.unreadable | hollow)
