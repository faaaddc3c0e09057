"""Which differences between two configs are only the parallel layout."""

import math
from typing import Any

from parity_cli.checks.configs.values import ABSENT, differing
from parity_cli.model.configs import RECORDED_LAYOUT, Config
from parity_cli.terms.config_keys import belongs

_CASE_LAYOUT = (
    *(f"accelerator.{axis}_size" for axis in ("tp", "cp", "ep", "pp")),
    "accelerator.sequence_parallel",
    "fsdp_config.dp_shard_size",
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
        if not belongs(key, "process") and is_layout(key, same_batch=bool(same_batch))
    ]


def is_layout(key: str, *, same_batch: bool) -> bool:
    """How a batch is split is layout only where the whole batch stays the same."""
    return belongs(key, "layout") or (same_batch and splits_the_batch(key))


def splits_the_batch(key: str) -> bool:
    return belongs(key, "micro-batch") or belongs(key, "accumulation")


def same_global_batch(baseline: Config, candidate: Config) -> bool | None:
    """None where the configs do not tell."""
    ours, theirs = _global_batch(baseline), _global_batch(candidate)
    return None if ours is None or theirs is None else ours == theirs


def _global_batch(config: Config) -> int | None:
    if stated := _sizes(config, "global batch"):
        return stated[0]
    micro_batch = _sizes(config, "micro-batch")
    if not micro_batch:
        return None
    accumulation = _sizes(config, "accumulation") or [1]
    recorded = config.values.get(f"{RECORDED_LAYOUT}.data_parallel_size")
    ranks = recorded if type(recorded) is int else math.prod(_sizes(config, "data-parallel size"))
    return micro_batch[0] * accumulation[0] * ranks


def _sizes(config: Config, group: str) -> list[int]:
    values = config.values.items()
    return [size for key, size in values if type(size) is int and size > 0 and belongs(key, group)]


def _is_unused(value: Any) -> bool:
    """Absent, null, false and 1 all say that a kind of parallelism is off."""
    return value is ABSENT or value is None or value is False or (value == 1 and value is not True)
