"""Compare the probes of two runs."""

from parity_cli.checks.probes.check import compare_probes
from parity_cli.checks.probes.scales import on_baseline_scale

__all__ = ["compare_probes", "on_baseline_scale"]
