"""Megatron's `torch_dist`: a distributed checkpoint of stacked layers, beside `common.pt`."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.model.tensors import StoredTensor, TensorSet
from parity_cli.numerics.views import with_axis
from parity_cli.readers import limits
from parity_cli.readers.tensors import dcp
from parity_cli.readers.tensors.contents import Contents
from parity_cli.readers.tensors.frameworks import megatron_buffers as buffers
from parity_cli.readers.tensors.frameworks.megatron_model import (
    EMBEDDING,
    EXPERT,
    MASTER,
    MODEL,
    Held,
    Model,
    Rank,
    axis_of,
)
from parity_cli.readers.tensors.frameworks.ranks import (
    Leaves,
    RankFile,
    add_replica,
    add_unjoined,
    joined,
    unstack,
)
from parity_cli.readers.tensors.pieces import Shape

_CHAIN = r"(?:chained_(\d{1,9})\.)?"
_STATE = re.compile(rf"{_CHAIN}optimizer\.state\.(\w+)\.(.+)")
_GROUP = rf"{_CHAIN}optimizer\.distributed\.dp_group_idx_(\d{{1,9}})\."
_BUCKET = re.compile(rf"{_GROUP}gbuf_idx_(\d{{1,9}})\.dtype_.*\.bucket_idx_(\d{{1,9}})\.(\w+)")
_OBJECT = re.compile(rf"{_GROUP}(\w+)/shard_0_1\.0(.*)")
_STACKED_LAYERS = re.compile(r"((?:.*\.)?layers\.)(?!\d+\.)(.*)")
_STACKED_EXPERTS = re.compile(r"(.*\.experts\.experts\.)(?!\d+\.)(.*)")
_ONE_EXPERT = re.compile(r"(.*\.experts\.)experts\.(\d+)\.(.*)")
_LAYER = re.compile(r"\.layers\.(\d{1,9})\.")
_EXPERT_NUMBER = re.compile(r"\.local_experts\.(\d{1,9})\.")
# Layers without Transformer Engine save their norms under its names.
_LOCAL_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
}

# (chained optimizer, model-parallel rank, kind) -> each bucket's key and tensor, by its place
Buckets = dict[tuple[int, int, str], dict[tuple[int, int], tuple[str, StoredTensor]]]


def read(folder: Location, members: Sequence[str]) -> TensorSet:
    stored = dcp.read_group(folder, members, None)
    contents = Contents(folder, problems=stored.problems, notes=stored.notes)
    contents.state.layout = stored.state.layout
    args, common = _common(folder / "common.pt", contents)
    model = Model(contents, args, "torch_dist")
    extra = (leaf for name, leaf in stored.values.items() if "._extra_state/" in name)
    has_engine = any("._extra_state" in name for name in stored.tensors) or any(extra)
    is_local = args.get("transformer_impl", "" if has_engine else "local") == "local"
    buckets: Buckets = defaultdict(dict)
    for key, leaf in {**stored.tensors, **stored.values, **stored.unreadable}.items():
        if found := _OBJECT.fullmatch(key):
            model.add_other(f"optimizer.{found[3]}{found[4]}", leaf, folder, found.group(1, 2))
        elif "/shard_" in key or "._extra_state" in key or key in stored.values:
            model.add_other(key, leaf, folder)
        elif (found := _BUCKET.fullmatch(key)) and isinstance(leaf, StoredTensor):
            chain, rank, buffer, bucket = (int(number or 0) for number in found.groups()[:4])
            buckets[chain, rank, found[5]][buffer, bucket] = key, leaf
        elif found := _STATE.fullmatch(key):
            _add_state(model, found, leaf, stored.tensors.get(found[3]), is_local)
        elif re.match(rf"{_CHAIN}optimizer\.", key):
            add_unjoined(contents, key, leaf)
        else:
            model.whole[MODEL] |= _parameters(model, key, leaf, is_local)
    for leaves in model.whole.values():
        _join_halves(leaves, folder)
    _add_buckets(model, buckets)
    for name, leaf in common.items():
        model.add_other(name, leaf, folder / "common.pt")
    return model.finish()


def _common(file: Location, contents: Contents) -> tuple[dict[str, Any], Leaves]:
    try:
        saved = RankFile(file)
        return saved.take("args", dict[str, Any]) or {}, saved.leaves()
    except EvidenceError as error:
        contents.problems.append(error)
        return {}, {}


def _add_state(
    model: Model, found: re.Match[str], leaf: object, weight: StoredTensor | None, is_local: bool
) -> None:
    """Older versions saved moments as flat fragments, which have not the parameter's shape."""
    if isinstance(leaf, StoredTensor) and (weight is None or weight.shape != leaf.shape):
        add_unjoined(model.contents, found[0], leaf)
    else:
        kind = MASTER if found[2] == "fp32_param" else found[2]
        model.whole[kind] |= _parameters(model, found[3], leaf, is_local)


def _parameters(model: Model, key: str, leaf: object, is_local: bool) -> Leaves:
    """What one stored tensor holds, under the model's own names."""
    for stored, own in _LOCAL_NORMS.items() if is_local else ():
        key = key.replace(f".{stored}", f".{own}")
    is_grouped = model.args.get("moe_grouped_gemm") and not is_local
    is_grouped = is_grouped and not model.args.get("moe_use_legacy_grouped_gemm")
    spelling = r"\1\3\2" if is_grouped else r"\1local_experts.\2.\3"
    if isinstance(leaf, EvidenceError):
        model.contents.problems.append(leaf)  # it stands for names that cannot be told
    axes = sum(bool(stack.fullmatch(key)) for stack in (_STACKED_LAYERS, _STACKED_EXPERTS))
    folder = model.contents.location
    limits.STACKED_TENSORS.enforce(math.prod(getattr(leaf, "shape", ())[:axes]), folder)
    limits.TENSOR_COUNT.enforce(sum(map(len, model.whole.values())), folder)
    layers = _unstacked(_STACKED_LAYERS, key, leaf)
    parts = [part for layer in layers for part in _unstacked(_STACKED_EXPERTS, *layer)]
    return {_ONE_EXPERT.sub(spelling, name): part for name, part in parts}


def _unstacked(stack: re.Pattern[str], name: str, leaf: object) -> Iterator[tuple[str, object]]:
    found = stack.fullmatch(name)
    if not (found and isinstance(leaf, StoredTensor) and leaf.shape and leaf.elements):
        yield name, leaf
        return
    for at, part in enumerate(unstack(leaf)):
        yield f"{found[1]}{at}.{found[2]}", part


def _join_halves(leaves: Leaves, folder: Location) -> None:
    """With `singleton_local_shards`, a gated layer is saved as NAME_w and NAME_v."""
    for gate in list(leaves):
        if found := re.fullmatch(r"(.*linear_fc1\.(?:weight|bias))_w(\d*)", gate):
            name = found[1] + found[2]
            halves = leaves.pop(gate), leaves.pop(f"{found[1]}_v{found[2]}", None)
            try:
                leaves[name] = joined(halves, 0, name, folder)
            except EvidenceError as error:
                leaves[name] = error


def _add_buckets(model: Model, buckets: Buckets) -> None:
    """By parameter where every buffer fits the model, and otherwise flat, without the gaps."""
    held = _by_parameter(model, buckets)
    if held is None:
        for key, bucket in (entry for places in buckets.values() for entry in places.values()):
            add_unjoined(model.contents, key, buffers.without_gaps(bucket))
        sizes = {key: len(places) for key, places in sorted(buckets.items())}
        model.contents.state.cut_by["buckets"] = list(sizes.values())
        return
    parameters = model.whole[MODEL]
    for (kind, name), parts in held.items():
        if name in parameters:
            model.join(kind, name, parts, parameters)
    embedding = next(filter(EMBEDDING.fullmatch, parameters), "")
    for (kind, name), parts in held.items():
        for copy in parts if name not in parameters else ():  # the last stage's tied output
            first = next(p for p in held[kind, embedding] if p.rank.tp == copy.rank.tp)
            shown = f"optimizer.state.{embedding}.{kind}"
            add_replica(model.contents, shown, first.leaf, copy.leaf, copy.file)


def _by_parameter(model: Model, buckets: Buckets) -> dict[tuple[str, str], list[Held]] | None:
    held: dict[tuple[str, str], list[Held]] = defaultdict(list)
    for (chain, number, kind), places in sorted(buckets.items()):
        tp, ep = (model.expert_tp, model.ep) if chain else (model.tp, 1)
        rank = Rank(tp=number % tp, ep=number // tp % ep, pp=number // (tp * ep))
        try:
            shapes = _local_shapes(model, rank, of_experts=chain > 0)
        except (KeyError, IndexError):
            return None
        flats = [places[place][1] for place in sorted(places)]
        if (parameters := buffers.cut_buckets(flats, shapes, chunked=True)) is None:
            return None
        for name, tensor in parameters.items():
            held[kind, name].append(Held(rank, tensor, model.contents.location))
    embedding = next(filter(EMBEDDING.fullmatch, model.whole[MODEL]), "")
    ranks = {key: {part.rank.tp for part in parts} for key, parts in held.items()}
    for (kind, name), own in ranks.items():
        if name not in model.whole[MODEL] and not own <= ranks.get((kind, embedding), set()):
            return None
    return held


def _local_shapes(model: Model, rank: Rank, *, of_experts: bool) -> dict[str, Shape]:
    """The parameters that one rank's optimizer holds, where the layers are spread evenly."""
    whole = {name: getattr(leaf, "shape", ()) for name, leaf in model.whole[MODEL].items()}
    if model.pp > 1 and rank.pp == model.pp - 1 and model.is_tied:
        for name in list(filter(EMBEDDING.fullmatch, whole)):
            whole[name.replace("embedding.word_embeddings", "output_layer")] = whole[name]
    layers, experts = (
        1 + max((int(found[1]) for name in whole if (found := number.search(name))), default=0)
        for number in (_LAYER, _EXPERT_NUMBER)
    )
    shapes = {}
    for name in buffers.in_model_order([n for n in whole if not buffers.NOT_A_PARAMETER.match(n)]):
        layer, expert = _LAYER.search(name), _EXPERT_NUMBER.search(name)
        stage = 0 if "embedding." in name else model.pp - 1
        stage = int(layer[1]) * model.pp // layers if layer else stage
        is_apart = model.ep > 1 and EXPERT.search(name) is not None
        owner = int(expert[1]) * model.ep // experts if expert else 0
        if (stage, owner, is_apart) == (rank.pp, rank.ep, of_experts):
            shape, size = whole[name], model.ranks_across(name)
            axis = axis_of(name)
            shapes[name] = shape if axis is None else with_axis(shape, axis, shape[axis] // size)
    return shapes
