"""Which differences between two configs are only the parallel layout."""

import math
from typing import Any

from msgspec import structs

from parity_cli.checks.configs.values import ABSENT, differing
from parity_cli.model.configs import RECORDED_LAYOUT, Config
from parity_cli.terms.config_keys import belongs, is_well_known

_CASE_LAYOUT = (
    *(f"accelerator.{axis}_size" for axis in ("tp", "cp", "ep", "pp")),
    "accelerator.sequence_parallel",
    "fsdp_config.dp_shard_size",
)
_RANK_GROUPS = (
    *("data-parallel size", "data-parallel axis", "model-parallel size"),
    *("processes", "devices", "nodes"),
)


def layout_changes(baseline: Config, candidate: Config) -> list[str]:
    """The keys which tell that the runs have different topologies."""
    changed = [
        key
        for key, (ours, theirs) in differing(baseline, candidate).items()
        if not (_is_unused(ours) and _is_unused(theirs)) or key.startswith(RECORDED_LAYOUT)
    ]
    if baseline.is_case and candidate.is_case:
        return [key for key in changed if key in _CASE_LAYOUT]
    same_batch = same_global_batch(baseline, candidate)
    return [
        key
        for key in changed
        if not belongs(key, "process")
        and is_layout(key, same_batch=bool(same_batch))
        and holds_layout(key, baseline, candidate)
    ]


def is_layout(key: str, *, same_batch: bool) -> bool:
    """How a batch is split is layout only where the whole batch stays the same."""
    return belongs(key, "layout") or (same_batch and splits_the_batch(key))


def holds_layout(key: str, *configs: Config) -> bool:
    """`dp` may be a dropout or differential privacy, and a lone `ep` the epochs."""
    word = key.lower().rpartition(".")[2]
    if len(word) > 2:
        return True
    if any(isinstance(config.values.get(key), bool | float) for config in configs):
        return False
    others = (name for config in configs for name in config.values if name != key)
    return key.lower() != "ep" or any(belongs(name, "layout") for name in others)


def counts_ranks(key: str) -> bool:
    """Whether the number of data-parallel ranks follows from it."""
    return any(belongs(key, group) for group in _RANK_GROUPS)


def splits_the_batch(key: str) -> bool:
    return belongs(key, "micro-batch") or belongs(key, "accumulation")


def same_global_batch(baseline: Config, candidate: Config) -> bool | None:
    """None where the configs do not tell."""
    baseline, candidate = _well_known(baseline), _well_known(candidate)
    ranks = [_data_parallel_ranks(config) for config in (baseline, candidate)]
    if ranks == [None, None]:  # both leave it to the launcher
        ranks = [1, 1]
    ours, theirs = map(_global_batch, (baseline, candidate), ranks)
    return None if ours is None or theirs is None else ours == theirs


def batch_sizes_in_doubt(baseline: Config, candidate: Config) -> list[str]:
    """Equal batch sizes on other numbers of ranks: the batch changes, if they are per rank."""
    baseline, candidate = _well_known(baseline), _well_known(candidate)
    sizes = [
        key
        for key, size in baseline.values.items()
        if type(size) is int and belongs(key, "batch size") and candidate.values.get(key) == size
    ]
    if not sizes or same_global_batch(baseline, candidate) is not None:
        return []
    ranks = [_data_parallel_ranks(config) for config in (baseline, candidate)]
    return sizes if ranks[0] != ranks[1] else []


def states_global_batch(*configs: Config) -> bool:
    return all(_sizes(config, "global batch") for config in configs)


def _well_known(config: Config) -> Config:
    """Without the keys that no group could hold, since each size searches them all."""
    return structs.replace(
        config, values={k: v for k, v in config.values.items() if is_well_known(k)}
    )


def _global_batch(config: Config, ranks: int | None) -> int | None:
    if stated := _sizes(config, "global batch"):
        return stated[0]
    micro_batch = _sizes(config, "micro-batch")
    if not micro_batch or ranks is None:
        return None
    return micro_batch[0] * max(_sizes(config, "accumulation"), default=1) * ranks


def _data_parallel_ranks(config: Config) -> int | None:
    """As stated, or else the world divided among its models. None for "as many as there are"."""
    recorded = config.values.get(f"{RECORDED_LAYOUT}.data_parallel_size")
    if type(recorded) is int:
        return recorded
    if stated := _sizes(config, "data-parallel size"):
        return stated[0]
    is_open = any(value in (-1, "auto") and counts_ranks(k) for k, value in config.values.items())
    if (axes := _sizes(config, "data-parallel axis")) and not is_open:
        return math.prod(axes)
    processes, devices, nodes = (max(_sizes(config, g), default=0) for g in _RANK_GROUPS[3:])
    if is_open and not (processes or devices):
        return None
    world = max(processes, devices) if processes else max(devices, 1) * max(nodes, 1)
    return max(world // math.prod(_sizes(config, "model-parallel size")), 1)


def _sizes(config: Config, group: str) -> list[int]:
    """A list of devices counts as its length."""
    counted = group == "devices"
    sizes = ((k, len(v) if counted and type(v) is list else v) for k, v in config.values.items())
    return [size for key, size in sizes if type(size) is int and size > 0 and belongs(key, group)]


def _is_unused(value: Any) -> bool:
    """Absent, null, false and 1 all say that a kind of parallelism is off."""
    return value is ABSENT or value is None or value is False or (value == 1 and value is not True)
