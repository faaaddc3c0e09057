"""ZeRO's flat buffers of master weights and moments, cut back into parameters."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.model.tensors import StoredTensor
from parity_cli.numerics import views
from parity_cli.numerics.loading import load
from parity_cli.readers import limits
from parity_cli.readers.tensors.contents import Contents
from parity_cli.readers.tensors.frameworks.ranks import (
    Leaves,
    RankFile,
    add_copy,
    add_per_rank,
    add_unjoined,
    as_tensor,
    below,
    joined,
    unflatten,
)
from parity_cli.readers.tensors.pieces import Shape, as_shape, damaged, unsupported

Shapes = dict[str, Shape]  # the parameters of one flat buffer, in order

_TOP = "optimizer_state_dict."
_DESCRIPTIONS = (
    "param_slice_mappings",
    "group_paddings",
    "ds_version",
    "universal_checkpoint_info",
)
_MASTERS = re.compile(r"(?:fp32_flat_groups|single_partition_of_fp32_groups)\.(\d{1,9})")
_STATE = re.compile(r"(?:state\.)?(\d{1,9})\.(.+)")
_MEMBER = re.compile(r"param_groups\.(\d{1,9})\.params(\.\d+)?")


class Partition:
    """One `*_optim_states.pt`."""

    def __init__(self, file: Location) -> None:
        saved, self.file = RankFile(file), file
        # BF16_Optimizer names no stage, and cuts its buffers as stage 1 does.
        stage = re.search(r"\d", str(saved.take(f"{_TOP}zero_stage")))
        self.stage = int(stage[0]) if stage else 1
        counts = saved.take(f"{_TOP}partition_count", int | list[int]) or 0
        counts = set(counts) if isinstance(counts, list) else {counts}
        if len(counts) > 1 or saved.drop(f"{_TOP}ds_zero_partition_groups"):
            raise unsupported(file, "its groups are cut over different sets of ranks")
        if (count := counts.pop()) < 1:
            raise damaged(file, "does not say how many ranks saved the optimizer")
        limits.RANKS.enforce(count, file)
        self.count: int = count
        self.paddings = saved.take(f"{_TOP}param_alignment_paddings", list[list[int]]) or []
        base = _TOP + ("optimizer_state_dict" if self.stage == 3 else "base_optimizer_state")
        for key in _DESCRIPTIONS:
            saved.drop(_TOP + key)
        leaves = saved.leaves()
        self.rest = below(leaves, f"{base}.") | below(leaves, _TOP)
        self.masters: dict[int, object] = {}
        self.state: dict[int, Leaves] = defaultdict(dict)
        self.group_of: dict[object, int] = {}  # each buffer's parameter group
        for name in list(self.rest):
            if found := _MASTERS.fullmatch(name):
                self.masters[int(found[1])] = self.rest.pop(name)
            elif found := _STATE.fullmatch(name):
                self.state[int(found[1])][found[2]] = self.rest.pop(name)
            elif found := _MEMBER.fullmatch(name):
                self.group_of |= dict.fromkeys(_members(self.rest.pop(name)), int(found[1]))


def _members(leaf: object) -> list[object]:
    """A long list of numbers has become a tensor."""
    return list(load(leaf).reshape(-1).tolist()) if isinstance(leaf, StoredTensor) else [leaf]


def share(shape: Shape, ranks: int) -> int:
    """The elements of a parameter that each rank holds under ZeRO-3."""
    return -(-math.prod(shape) // ranks)


def add_partitions(contents: Contents, ranks: list[Partition], buffers: list[Shapes]) -> Leaves:
    """Add the optimizer's state under the parameters' names, and return the master weights."""
    first = ranks[0]
    for rank in ranks:
        if (rank.stage, rank.count) != (first.stage, first.count):
            raise damaged(rank.file, f"is not of the same save as {first.file.name}")
        for name, leaf in rank.rest.items():
            add_copy(contents, f"optimizer.{name}", leaf, rank.file)
    contents.state.per_rank.add("optimizer.clip_grad")  # only some stages repeat this setting
    masters: Leaves = {}
    for at in sorted({*range(len(buffers)), *(at for r in ranks for at in (*r.masters, *r.state))}):
        if at >= len(buffers):
            _add_nameless(contents, ranks, at)
            continue
        masters |= _cut(ranks, [rank.masters.get(at) for rank in ranks], buffers[at], at)
        _add_state(contents, ranks, buffers[at], at)
    return masters


def _add_nameless(contents: Contents, ranks: list[Partition], at: int) -> None:
    for number, rank in enumerate(ranks):
        for key, leaf in ({"master": rank.masters.get(at)} | rank.state[at]).items():
            add_unjoined(contents, f"optimizer.buffer.{at}.{key} (rank {number})", leaf)


def _add_state(contents: Contents, ranks: list[Partition], shapes: Shapes, at: int) -> None:
    for name in shapes:
        contents.add(f"optimizer.state.{name}.group", ranks[0].group_of.get(at, at))
    for key in {key: None for rank in ranks for key in rank.state[at]}:
        parts = [rank.state[at].get(key) for rank in ranks]
        if key != "step" and any(getattr(part, "shape", ()) for part in parts):
            for name, leaf in _cut(ranks, parts, shapes, at).items():
                contents.add(f"optimizer.state.{name}.{key}", leaf)
        elif key == "step":
            for number, name in enumerate(shapes):
                # Every parameter shows the buffer's count, and one answers for the other ranks.
                for rank, part in zip(ranks[: 1 if number else None], parts, strict=False):
                    add_copy(contents, f"optimizer.state.{name}.step", part, rank.file)
        else:
            for number, part in enumerate(parts):
                add_per_rank(contents, f"optimizer.buffer.{at}.{key} (rank {number})", part)


def _cut(ranks: list[Partition], parts: Sequence[object], shapes: Shapes, at: int) -> Leaves:
    try:
        cut = _cut_by_parameter if ranks[0].stage == 3 else _cut_by_group
        return cut(ranks, parts, shapes, at)
    except EvidenceError as error:
        return dict.fromkeys(shapes, error)


def _unfit(rank: Partition, at: int) -> EvidenceError:
    return damaged(rank.file, f"its flat buffer {at} does not fit the model's parameters")


def _cut_by_parameter(
    ranks: list[Partition], parts: Sequence[object], shapes: Shapes, at: int
) -> Leaves:
    """Stage 3: each rank has an equal, padded share of every parameter."""
    shares = [share(shape, len(ranks)) for shape in shapes.values()]
    flats = []
    for rank, part in zip(ranks, parts, strict=True):
        flats.append(as_tensor(part, f"flat buffer {at}", rank.file))
        if (flats[-1].dtype, flats[-1].shape) != (flats[0].dtype, (sum(shares),)):
            raise _unfit(rank, at)
    whole: Leaves = {}
    start = 0
    for (name, shape), length in zip(shapes.items(), shares, strict=True):
        runs = [views.narrow(flat, 0, start, length) for flat in flats]
        whole[name] = unflatten(views.concatenate(runs, 0), 0, shape)
        start += length
    return whole


def _cut_by_group(
    ranks: list[Partition], parts: Sequence[object], shapes: Shapes, at: int
) -> Leaves:
    """Stages 1 and 2: the parameters lie end to end, and the ranks share that vector."""
    first = ranks[0]
    flat = joined(parts, 0, f"flat buffer {at}", first.file.parent)
    gaps = first.paddings[at] if at < len(first.paddings) else [0] * len(shapes)
    gaps = [as_shape((gap,), first.file)[0] for gap in gaps]
    spare = flat.elements - sum(gaps) - sum(map(math.prod, shapes.values()))
    if len(flat.shape) != 1 or len(gaps) != len(shapes) or not 0 <= spare < 2 * len(ranks):
        raise _unfit(first, at)
    whole: Leaves = {}
    start = 0
    for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
        whole[name] = unflatten(flat, start, shape)
        start += math.prod(shape) + gap
    return whole
