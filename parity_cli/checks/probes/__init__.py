"""Compare the probes of two runs."""

from parity_cli.checks.probes.check import compare_probes

__all__ = ["compare_probes"]
