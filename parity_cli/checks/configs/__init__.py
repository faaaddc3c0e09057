"""Compare the configs of two runs."""

from parity_cli.checks.configs.check import compare_configs
from parity_cli.checks.configs.layout import layout_changes

__all__ = ["compare_configs", "layout_changes"]
