"""A run's settings, under flat dotted keys."""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from parity_cli.model.examined import Examined

# What two cases must agree on. Their other settings are free.
CASE_INVARIANTS = (
    "model_init_dtype",
    "training.global_batch_size",
    "training.max_grad_norm",
    "training.seed",
    "training.loss_aggregation",
    "fsdp_config.mix_precision.param_dtype",
    "fsdp_config.mix_precision.reduce_dtype",
    "fsdp_config.mix_precision.output_dtype",
    "fsdp_config.mix_precision.cast_forward_inputs",
    "optimizer.fp32_main_params",
)
# The table in which the Recorder describes the layout that it detected.
RECORDED_LAYOUT = "parallel_layout"
# Why a setting of two cases may differ.
NOT_AN_INVARIANT = "not an invariant"


class Config(Struct, frozen=True, kw_only=True):
    label: str
    format: str
    values: dict[str, Any]  # scalars, lists of scalars, and empty tables
    is_case: bool = False
    notes: list[str] = []


@dataclass(frozen=True)
class ConfigEvidence(Examined):
    pairs: list[tuple[Config, Config]]
