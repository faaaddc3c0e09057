"""A DeepSpeed checkpoint: the model's files, and with ZeRO the optimizer's, one for each rank."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from parity_cli.model.errors import EvidenceError
from parity_cli.model.saved_state import TRAINING_COPY
from parity_cli.model.source import Location
from parity_cli.model.tensors import StoredTensor, TensorSet
from parity_cli.readers import limits
from parity_cli.readers.tensors.contents import Contents
from parity_cli.readers.tensors.frameworks import zero
from parity_cli.readers.tensors.frameworks.ranks import (
    Leaves,
    RankFile,
    add_copy,
    add_per_rank,
    add_unjoined,
    below,
    joined,
    lost_rank,
    require_ranks,
    unflatten,
)
from parity_cli.readers.tensors.pieces import as_shape, damaged, element_count
from parity_cli.readers.tensors.ranges import attempt_each
from parity_cli.readers.tensors.shards import placeholder

Opened = TypeVar("Opened")

_FILE = re.compile(
    r"(?:(?:bf16_)?zero_pp_rank_(\d{1,9})_)?mp_rank_(\d{1,9})_(model|optim)_states\.pt"
)
_EXPERTS = re.compile(r"(layer_\d+_)?expert_\d+_mp_rank_.*|expp_rank_.*")
_DESCRIPTIONS = ("checkpoint_parallel_dimensions", "universal_checkpoint_info")
_COUNTERS = re.compile(r"global_(steps|samples)|skipped_steps|lr_scheduler(\..*)?")
# Each rank updates these from its own batches.
_STATISTICS = re.compile(r".*\.running_(mean|var)")


def gather(_: Location, entries: Sequence[str]) -> dict[str, list[str]]:
    """Experts are cut over other groups of ranks, so such files stay apart and pair by name."""
    own = list(filter(_FILE.fullmatch, entries))
    return {".": own} if own and not any(map(_EXPERTS.fullmatch, entries)) else {}


class _Model:
    """One `*_model_states.pt`."""

    def __init__(self, file: Location) -> None:
        saved, self.file = RankFile(file), file
        self.config = saved.take("ds_config")
        self.version = saved.take("ds_version")
        self.args = saved.take("args")
        self.dp, self.mp = (saved.take(f"{axis}_world_size", int) or 1 for axis in ("dp", "mp"))
        limits.RANKS.enforce(max(self.dp, self.mp), file)
        self.buffers = set(saved.take("buffer_names", list[str]) or ())
        self.tied = saved.take("shared_params", dict[str, str]) or {}
        groups = saved.take("param_shapes", list[dict[str, Any]]) or []
        self.shapes = [self._checked(shapes) for shapes in groups]
        self.frozen = self._checked(saved.take("frozen_param_shapes", dict[str, Any]) or {})
        for key in _DESCRIPTIONS:
            saved.drop(key)
        self.rest = saved.leaves()
        self.module = below(self.rest, "module.")
        self.fragments = below(self.rest, "frozen_param_fragments.")

    def _checked(self, sizes: dict[str, Any]) -> zero.Shapes:
        shapes = {name: as_shape(shape, self.file) for name, shape in sizes.items()}
        for shape in shapes.values():
            element_count(shape, self.file)
        return shapes


def read_group(folder: Location, names: Sequence[str], _: object) -> TensorSet:
    files: dict[int, dict[str, dict[int, Location]]] = defaultdict(lambda: defaultdict(dict))
    for found in filter(None, map(_FILE.fullmatch, names)):
        ranks, rank = files[int(found[2])][found[3]], int(found[1] or 0)
        if rank in ranks:
            problem = f"holds both {ranks[rank].name} and {found[0]}"
            advice = "remove what an earlier save left there"
            raise EvidenceError(folder, problem, advice, code="ambiguous")
        ranks[rank] = folder / found[0]
    parts = {mp: _read_model_rank(folder, files[mp]) for mp in sorted(files)}
    first = next(iter(parts.values()))
    size = first.state.layout["model-parallel size"]
    require_ranks(folder, "model-parallel files", parts, size)
    return (first if size == 1 else _side_by_side(parts)).finish("DeepSpeed")


def _side_by_side(parts: dict[int, Contents]) -> Contents:
    """The files do not say along which axes the model was cut."""
    whole = Contents(parts[0].location)
    state = whole.state
    state.settings, state.layout = parts[0].state.settings, parts[0].state.layout
    state.weights, state.cut_by = set(), {"model-parallel size": len(parts)}
    for rank, part in parts.items():
        prefix = f"mp_rank_{rank:02d}/"
        for name, leaf in {**part.tensors, **part.values, **part.unreadable}.items():
            per_rank = name in part.state.per_rank
            (add_per_rank if per_rank else add_unjoined)(whole, prefix + name, leaf)
        state.weights.update(prefix + name for name in part.state.weights or ())
        state.replicas += [r._replace(name=prefix + r.name) for r in part.state.replicas]
        whole.problems += part.problems
    return whole


def _open_all(
    kind: Callable[[Location], Opened], files: dict[int, Location], folder: Location
) -> list[Opened]:
    opened = []
    for result in attempt_each(kind, [files[rank] for rank in sorted(files)], folder):
        if isinstance(result, EvidenceError):
            raise result
        opened.append(result)
    return opened


def _read_model_rank(folder: Location, files: dict[str, dict[int, Location]]) -> Contents:
    if not files["model"]:
        raise lost_rank(folder, "has optimizer files without their *_model_states.pt")
    models = _open_all(_Model, files["model"], folder)
    partitions = _open_all(zero.Partition, files["optim"], folder)
    first, contents = models[0], Contents(folder)
    by_parameter = first.file.name.startswith("zero_pp_rank_")
    if partitions:
        require_ranks(folder, "optimizer file", files["optim"], partitions[0].count)
    elif first.shapes:
        problem = "lacks the *_optim_states.pt files, which hold the master weights"
        advice = f"copy them; before ZeRO-3, {first.file.name} can be compared alone"
        raise EvidenceError(folder, problem, advice, code="missing_rank")
    if by_parameter:
        size = partitions[0].count if partitions else first.dp
        require_ranks(folder, "model file", files["model"], size)
    masters = zero.add_partitions(contents, partitions, first.shapes) if partitions else {}
    _add_weights(contents, models, masters, by_parameter)
    _add_client_state(contents, models)
    state = contents.state
    stage = partitions[0].stage if partitions else 0
    state.layout = {"ZeRO stage": stage, "ranks": first.dp, "model-parallel size": first.mp}
    state.cut_by = state.layout
    state.settings = {"ds_config": first.config, "deepspeed_version": first.version}
    state.settings |= {"data_parallel_size": first.dp} | (
        {"args": first.args} if first.args else {}
    )
    return contents


def _add_weights(
    contents: Contents, models: list[_Model], masters: Leaves, by_parameter: bool
) -> None:
    first = models[0]
    whole = masters | {name: _frozen(models, name, by_parameter) for name in first.frozen}
    contents.aliases = {n: kept for n, kept in first.tied.items() if kept in whole | first.module}
    names = [name for name in first.module | whole if name in whole or name not in contents.aliases]
    contents.state.weights = set(names)
    for name in names:
        held = first.module.get(name)
        is_hollow = by_parameter and getattr(held, "shape", None) == (0,)
        if name in whole:
            contents.add(name, whole[name])
            if name in masters and held is not None and not by_parameter:
                contents.add(name + TRAINING_COPY, held)
        elif is_hollow and name not in first.buffers:
            contents.add(name, placeholder(first.file, name))
        else:
            for rank, model in enumerate(models):
                leaf = model.module.get(name, damaged(model.file, f"lacks {name!r}"))
                if rank and _STATISTICS.fullmatch(f".{name}"):
                    add_per_rank(contents, f"{name} (rank {rank})", leaf)
                else:
                    add_copy(contents, name, leaf, model.file)


def _frozen(models: list[_Model], name: str, by_parameter: bool) -> object:
    """A frozen parameter is in no flat buffer, but saved beside the model."""
    file, shape = models[0].file, models[0].frozen[name]
    try:
        if not by_parameter:
            return models[0].fragments.get(name) or models[0].module[name]
        flat: StoredTensor = joined([model.fragments.get(name) for model in models], 0, name, file)
    except EvidenceError as error:
        return error
    except KeyError:
        return damaged(file, f"lacks the frozen {name!r}")
    if flat.shape != (zero.share(shape, len(models)) * len(models),):
        return damaged(file, f"the parts of {name!r} do not fill its shape {list(shape)}")
    return unflatten(flat, 0, shape)


def _add_client_state(contents: Contents, models: list[_Model]) -> None:
    """Counters are the same on every rank. What the script added may be each rank's own."""
    for rank, model in enumerate(models):
        for name, leaf in model.rest.items():
            if name in ("optimizer", "module", "frozen_param_fragments") and leaf is None:
                continue
            if rank and not _COUNTERS.fullmatch(name):
                add_per_rank(contents, f"{name} (rank {rank})", leaf)
            elif name in (contents.state.weights or ()):
                add_copy(contents, f"{name} (client state)", leaf, model.file)
            else:
                add_copy(contents, name, leaf, model.file)
