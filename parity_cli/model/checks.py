"""The registry of checks. Each name is a folder of `parity_cli/checks` that holds its `SPEC`."""

from typing import Literal, get_args

CheckName = Literal[
    "configs",
    "curves",
    "probes",
    "checkpoints",
    "tensors",
    "batches",
    "ops",
    "performance",
    "logprobs",
]
CHECK_NAMES: tuple[str, ...] = get_args(CheckName)
