"""Whether a new gate file or policy could pass anything that the old one fails."""

from parity_cli.checks.loosening.check import compare_gates, compare_policies

__all__ = ["compare_gates", "compare_policies"]
