"""PLACEHOLDER: its owner replaces this file."""

from parity_cli.api.job import Job


def attach_noise(job: Job, check: str | None) -> Job:
    return job
