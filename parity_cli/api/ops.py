"""PLACEHOLDER: its owner replaces this file."""

from typing import Any

from parity_cli.api.job import Job, Outcome, Side
from parity_cli.api.options import Options


def presence(job: Job) -> tuple[bool, bool]:
    return False, False


def run(job: Job) -> Outcome:
    raise NotImplementedError


def describe(side: Side, options: Options) -> dict[str, Any]:
    return {}
