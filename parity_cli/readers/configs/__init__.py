"""Finding and reading configs."""

from parity_cli.readers.configs.files import (
    CONFIG_NAMES,
    find_component_configs,
    find_configs,
    looks_like_config,
    read_config,
)

__all__ = [
    "CONFIG_NAMES",
    "find_component_configs",
    "find_configs",
    "looks_like_config",
    "read_config",
]
