"""What each rank reports at the end of a step, and the step's row of `metrics.jsonl`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from parity_cli.capture.recorder.activations import Outputs
from parity_cli.capture.recorder.batches import Inputs, input_identity
from parity_cli.capture.recorder.parameters import Tensors
from parity_cli.capture.recorder.regions import Region
from parity_cli.model.probes import GRAD_AFTER_CLIP, GRAD_BEFORE_CLIP

Reduce = Literal["mean", "sum", "none"]
RESERVED = ("step", "global_input_sha256", "input_identity", "rng_sha256", "step_skipped")


@dataclass(frozen=True, kw_only=True)
class RankReport:
    rank: int
    data_ranks: tuple[int, ...]
    context_ranks: tuple[int, ...]
    inputs: Inputs
    tensors: Tensors
    outputs: Outputs
    scalars: dict[str, float]
    stepped: bool  # whether the optimizer did
    seconds: float
    peak_memory: tuple[int | None, int | None]  # allocated, reserved
    private: frozenset[str]  # plain tensors that are shards: see `find_plain_shards`

    @property
    def data_position(self) -> int:
        return self.data_ranks.index(self.rank)


def data_groups(reports: Sequence[RankReport]) -> list[list[RankReport]]:
    groups: dict[tuple[int, ...], list[RankReport]] = {}
    for report in reports:
        groups.setdefault(report.data_ranks, []).append(report)
    return list(groups.values())


def step_rows(
    step: int, reports: Sequence[RankReport], reduce: Reduce
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The metrics row, and a performance row for each rank."""
    groups = data_groups(reports)
    identity = input_identity([[report.inputs for report in group] for group in groups])
    performance = [_performance(report, identity) for report in reports]
    before, after = (_gradient_norm(reports, s) for s in (GRAD_BEFORE_CLIP, GRAD_AFTER_CLIP))
    row = {
        "step": step,
        "loss": None,
        "grad_norm_pre_clip": before or 0.0,
        "grad_norm_post_clip": after or 0.0,
        "global_input_sha256": identity["global_sha256"],
        "input_identity": identity,
        **performance[0],
    }
    overflowed = before is None or not math.isfinite(before)  # or were cleared since
    if overflowed and not all(report.stepped for report in reports):
        row |= {"step_skipped": True, "grad_norm_pre_clip": None, "grad_norm_post_clip": None}
    for name in dict.fromkeys(name for report in reports for name in report.scalars):
        row[name] = _reduced(name, groups, reports, reduce)
    return row, [{"step": step, "rank": rank, **found} for rank, found in enumerate(performance)]


def _reduced(
    name: str, groups: list[list[RankReport]], reports: Sequence[RankReport], reduce: Reduce
) -> float:
    """Over the first data group that has the scalar, and the ranks with the rest of its samples.
    Only the loss is ever summed."""
    shares = ([reports[rank] for r in group for rank in r.context_ranks] for group in groups)
    given = ([r.scalars[name] for r in share if name in r.scalars] for share in shares)
    values = next(filter(None, given))
    if name == "loss" and reduce == "sum":
        return sum(values)
    return values[0] if reduce == "none" or len(set(values)) == 1 else sum(values) / len(values)


def _gradient_norm(reports: Sequence[RankReport], stage: str) -> float | None:
    """Replicas count once. None where no rank had any gradient."""
    norms: dict[tuple[str, Region, object], float] = {}
    for report in reports:
        for (name, region), norm in report.tensors.norms.get(stage, {}).items():
            owner = report.data_ranks if name in report.private else None
            if not math.isfinite(norm) or (name, region, owner) not in norms:
                norms[name, region, owner] = norm
    return math.hypot(*sorted(norms.values())) if norms else None


def _performance(report: RankReport, identity: dict[str, Any]) -> dict[str, Any]:
    return {
        "step_time_seconds": report.seconds,
        "tokens_per_second": identity["tokens"] / report.seconds or None,
        "samples_per_second": identity["samples"] / report.seconds or None,
        "peak_memory_allocated_bytes": report.peak_memory[0],
        "peak_memory_reserved_bytes": report.peak_memory[1],
    }
