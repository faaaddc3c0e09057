"""Saved weights and training state, and the records of their layouts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from parity_cli.checks.spec import WHOLE_TENSORS, CheckSpec

if TYPE_CHECKING:
    from parity_cli.checks.job import Job


def _required(job: Job) -> str | None:
    if job.options.values:
        return "--values asks for it"
    if job.options.weights_only:
        return "--weights-only asks for it"
    return "--resume requires it" if job.terms.resume and job.of_cases else None


SPEC = CheckSpec(
    name="checkpoints",
    summary="Compare the values of two checkpoints, or the layout records of two cases.",
    example="step-500/ converted/model.safetensors",
    flags=WHOLE_TENSORS,
    required=_required,
    follows_inputs=True,
    tells="restored_step",
)
