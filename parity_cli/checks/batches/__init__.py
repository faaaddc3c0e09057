"""Recorded input streams, or else the input hashes of two runs."""

from parity_cli.checks.spec import NAMES, STEPS, CheckSpec

SPEC = CheckSpec(
    name="batches",
    summary="Compare recorded input streams.",
    example="old/batches.jsonl new/batches.jsonl",
    flags=(*NAMES, *STEPS, "allow_cast", "require_inputs"),
    on_inputs=True,
)
