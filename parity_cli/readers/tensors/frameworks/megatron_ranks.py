"""Megatron's `mp_rank_*` folders: each tensor-, pipeline- and expert-parallel rank's own state."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from typing import Any

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.model.tensors import StoredTensor, TensorSet
from parity_cli.numerics import views
from parity_cli.numerics.loading import reshape
from parity_cli.readers import limits
from parity_cli.readers.tensors.contents import Contents
from parity_cli.readers.tensors.formats import is_tensor_file
from parity_cli.readers.tensors.frameworks import megatron_buffers as buffers
from parity_cli.readers.tensors.frameworks.megatron import RANK_FILE, RANK_FOLDER
from parity_cli.readers.tensors.frameworks.megatron_model import (
    EMBEDDING,
    EXPERT,
    MASTER,
    MODEL,
    OUTPUT,
    Held,
    Model,
    Rank,
)
from parity_cli.readers.tensors.frameworks.ranks import (
    Leaves,
    RankFile,
    add_copy,
    add_unjoined,
    lost_rank,
    unstack,
)
from parity_cli.readers.tensors.pieces import Shape
from parity_cli.readers.tensors.ranges import attempt_each

Local = tuple[int, str]  # a virtual stage, and a name in it
Tensors = dict[tuple[str, Local], object]  # by kind and parameter

_PARAMETER = re.compile(r"model(\d{0,4})\.(.+)")
_LAYER = re.compile(r"((?:^|\.)(?:decoder|encoder)\.layers\.)(\d{1,9})(?=\.)")
_EXPERT_NUMBER = re.compile(r"(\.local_experts\.|\.experts\.linear_fc\d\.(?:weight|bias))(\d{1,9})")
_GROUPED = re.compile(r"(.*\.experts\.)weight([12])")
_OPTIMIZER = r"optimizer\.(?:(\d{1,4})\.)?"
_STATE = re.compile(rf"{_OPTIMIZER}(?:optimizer\.)?state\.(\d{{1,9}})\.(.+)")
_MASTER = re.compile(rf"{_OPTIMIZER}fp32_from_fp16_params\.(\d{{1,9}})\.(\d{{1,9}})")
_FLAT_FILE = "distrib_optim.pt"
_FLAT = re.compile(r"(?:(\d{1,4})\.)?0\.\(.*\)\.(\w+)")


class _Saved:
    """One rank's folder."""

    def __init__(self, folder: Location) -> None:
        self.file = folder / RANK_FILE
        if not self.file.is_file():
            raise lost_rank(folder, f"has no {RANK_FILE}")
        saved = RankFile(self.file)
        self.args: dict[str, Any] = saved.take("args", dict[str, Any]) or {}
        self.rest = saved.leaves()
        self.parameters: dict[Local, object] = {}
        for name in list(self.rest):
            if (found := _PARAMETER.fullmatch(name)) and "._extra_state" not in name:
                self.parameters[int(found[1] or 0), found[2]] = self.rest.pop(name)
        further = (f for f in folder.children() if f.name not in (RANK_FILE, _FLAT_FILE))
        self.further = {
            f"{file.name}/{name}": leaf
            for file in filter(is_tensor_file, further)
            for name, leaf in RankFile(file).leaves().items()
        }
        flat = folder / _FLAT_FILE
        self.flat = RankFile(flat).leaves() if flat.is_file() else None

    def shapes(self, chain: int | None) -> dict[Local, Shape]:
        """The parameters of one optimizer. Experts have the second, where there are two."""
        return {
            local: leaf.shape
            for local, leaf in self.parameters.items()
            if isinstance(leaf, StoredTensor) and not buffers.NOT_A_PARAMETER.match(local[1])
            if chain is None or bool(EXPERT.search(local[1])) == bool(chain)
        }


def read(folder: Location, members: Sequence[str]) -> TensorSet:
    opened = []
    for saved in attempt_each(_Saved, [folder / name for name in members], folder):
        if isinstance(saved, EvidenceError):
            raise saved
        opened.append(saved)
    model = Model(Contents(folder), opened[0].args, "mp_rank")
    ranks = dict(sorted(zip(_ranks(model, members), opened, strict=True), key=lambda r: r[0]))
    _require_all(model, ranks)
    held: dict[tuple[str, str], list[Held]] = defaultdict(list)
    shapes: Leaves = {}
    starts = _first_layers(ranks)
    embeddings = {n for s in opened for _, n in s.parameters if EMBEDDING.fullmatch(n)}
    tied_to = embeddings.pop() if model.is_tied and len(embeddings) == 1 else None
    for rank, saved in ranks.items():
        tensors: Tensors = {(MODEL, local): leaf for local, leaf in saved.parameters.items()}
        tensors |= _indexed_state(model, rank, saved) | _flat_state(model, rank, saved)
        for (kind, (chunk, local)), leaf in tensors.items():
            for name, part in _ungrouped(model, local, leaf).items():
                name = _global_name(model, name, rank, starts[chunk, rank.pp])
                name = tied_to if tied_to and OUTPUT.fullmatch(name) else name
                held[kind, name].append(Held(rank, part, saved.file))
                shapes.setdefault(name, part)
        _left_flat(model, rank, saved.further)
        for name, leaf in saved.rest.items():
            model.add_other(name, leaf, saved.file, rank)
    for (kind, name), parts in held.items():
        model.join(kind, name, parts, shapes)
    return model.finish()


def _ranks(model: Model, folders: Sequence[str]) -> list[Rank]:
    """A folder's name has the pipeline and the expert rank only where there are several."""
    ranks = []
    for found in filter(None, map(RANK_FOLDER.fullmatch, folders)):
        tp, second, third = (int(number or 0) for number in found.groups())
        is_expert = found[3] is None and model.pp == 1 and model.ep > 1
        ranks.append(Rank(tp, 0, second) if is_expert else Rank(tp, second, third))
    if "tensor_model_parallel_size" not in model.args:
        model.tp, model.pp, model.ep = (max(axis) + 1 for axis in zip(*ranks, strict=True))
        model.expert_tp = model.tp
        model.contents.notes.append(
            f"{model.contents.location} has no args that count its ranks, "
            "so the loss of the last ones cannot be told"
        )
    return ranks


def _require_all(model: Model, ranks: dict[Rank, _Saved]) -> None:
    folder, sizes = model.contents.location, (model.tp, model.pp, model.ep)
    limits.RANKS.enforce(max(model.tp, model.expert_tp) * model.pp * model.ep, folder)
    described = "of a job with TP={}, PP={} and EP={}".format(*sizes)
    for rank, saved in ranks.items():
        if any(at >= size for at, size in zip(rank, sizes, strict=True)):
            advice = "remove what an earlier save left there"
            raise EvidenceError(saved.file, f"is no rank {described}", advice, code="ambiguous")
    # Experts may be cut over fewer ranks than the rest, and then not every folder exists.
    dense = {(rank.tp, rank.pp, 0) for rank in ranks}
    experts = {(rank.tp % model.expert_tp, rank.pp, rank.ep) for rank in ranks}
    for present, tp, ep in ((dense, model.tp, 1), (experts, model.expert_tp, model.ep)):
        for owed in product(range(min(tp, model.tp)), range(model.pp), range(ep)):
            if owed not in present:
                place = "tensor rank {}, stage {} and expert rank {}".format(*owed)
                raise lost_rank(folder, f"lacks the mp_rank folder of {place}, {described}")
    if lacking := [saved for saved in ranks.values() if saved.flat is None]:
        has_optimizer = any(name.startswith("optimizer.") for name in lacking[0].rest)
        is_owed = has_optimizer and model.args.get("use_distributed_optimizer")
        if is_owed or len(lacking) < len(ranks):
            model.contents.problems.append(lost_rank(lacking[0].file.parent, f"lacks {_FLAT_FILE}"))


def _first_layers(ranks: dict[Rank, _Saved]) -> dict[tuple[int, int], int]:
    """Each stage numbers its layers from 0. Virtual stages go round the pipeline."""
    counts: dict[tuple[int, int], int] = defaultdict(int)
    for rank, saved in ranks.items():
        for chunk, name in saved.parameters:
            found = _LAYER.search(name)
            counts[chunk, rank.pp] = max(counts[chunk, rank.pp], int(found[2]) + 1 if found else 0)
    stages = sorted(counts)
    return {stage: sum(counts[s] for s in stages[:at]) for at, stage in enumerate(stages)}


def _global_name(model: Model, name: str, rank: Rank, first_layer: int) -> str:
    first_expert = rank.ep * (model.size("num_experts") // model.ep)
    name = _LAYER.sub(lambda found: f"{found[1]}{int(found[2]) + first_layer}", name, 1)
    return _EXPERT_NUMBER.sub(lambda found: f"{found[1]}{int(found[2]) + first_expert}", name, 1)


def _ungrouped(model: Model, name: str, leaf: object) -> Leaves:
    """GroupedMLP keeps all of a rank's experts in two matrices, transposed."""
    found, hidden = _GROUPED.fullmatch(name), model.size("hidden_size")
    experts = max(model.size("num_experts") // model.ep, 1)
    if not (found and isinstance(leaf, StoredTensor)) or leaf.elements % (experts * hidden):
        return {name: leaf}
    limits.STACKED_TENSORS.enforce(experts, model.contents.location)
    width = leaf.elements // (experts * hidden)
    stack = reshape(leaf, (experts, hidden, width) if found[2] == "1" else (experts, width, hidden))
    parts = enumerate(unstack(views.permute(stack, (0, 2, 1))))
    return {f"{found[1]}local_experts.{at}.linear_fc{found[2]}.weight": part for at, part in parts}


def _indexed_state(model: Model, rank: Rank, saved: _Saved) -> Tensors:
    """A plain optimizer numbers its parameters group by group, each in the model's order."""
    chains: dict[int | None, dict[int, Leaves]] = defaultdict(lambda: defaultdict(dict))
    masters: dict[int | None, dict[tuple[int, int], object]] = defaultdict(dict)
    taken: Leaves = {}
    for name, leaf in list(saved.rest.items()):
        if found := _STATE.fullmatch(name) or _MASTER.fullmatch(name):
            chain = None if found[1] is None else int(found[1])
            del saved.rest[name]
            if found[3] == "step":
                add_copy(model.contents, "optimizer.state.common_step", leaf, saved.file)
                continue
            taken[name] = leaf
            if found.re is _STATE:
                chains[chain][int(found[2])][found[3]] = leaf
            else:
                masters[chain][int(found[2]), int(found[3])] = leaf
    for chain, places in masters.items():
        for index, place in enumerate(sorted(places)):
            chains[chain][index][MASTER] = places[place]
    tensors: Tensors = {}
    for chain, states in chains.items():
        pending = saved.shapes(chain)
        for index in sorted(states):
            forms = {getattr(leaf, "shape", None) for leaf in states[index].values()}
            if local := next((n for n, shape in pending.items() if {shape} == forms), None):
                del pending[local]
                tensors |= {(kind, local): leaf for kind, leaf in states[index].items()}
        if pending:  # a frozen parameter could take another's state
            return _left_flat(model, rank, taken)
    return tensors if len(tensors) == len(taken) else _left_flat(model, rank, taken)


def _flat_state(model: Model, rank: Rank, saved: _Saved) -> Tensors:
    described = ("buckets_coalesced", "numel_unpadded")
    flats = {
        name: leaf for name, leaf in (saved.flat or {}).items() if not name.endswith(described)
    }
    tensors: Tensors = {}
    for name, leaf in flats.items():
        found, parameters = _FLAT.fullmatch(name), None
        if found and isinstance(leaf, StoredTensor):
            shapes = saved.shapes(None if found[1] is None else int(found[1]))
            by_name = {own: shape for (chunk, own), shape in shapes.items() if not chunk}
            parameters = buffers.cut_buckets([leaf], by_name, chunked=False)
        if not found or parameters is None:
            return _left_flat(model, rank, {f"optimizer.buffer.{n}": t for n, t in flats.items()})
        tensors |= {(found[2], (0, own)): tensor for own, tensor in parameters.items()}
    return tensors


def _left_flat(model: Model, rank: Rank, leaves: Leaves) -> Tensors:
    for name, leaf in leaves.items():
        add_unjoined(model.contents, f"{name} ({rank})", leaf)
    return {}
