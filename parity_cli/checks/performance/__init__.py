"""Step time, throughput and memory."""

from parity_cli.checks.spec import STEPS, CheckSpec

SPEC = CheckSpec(
    name="performance",
    summary="Show step time, throughput and memory. A gate only where the policy sets a budget.",
    example="runs/old runs/new",
    flags=(*STEPS, "run", "pattern"),
)
