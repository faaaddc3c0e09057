"""PLACEHOLDER."""

from parity_cli.api.weights import describe, presence, run  # noqa: F401
