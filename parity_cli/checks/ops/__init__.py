"""Op traces: align the calls of two runs, and find the first that differs."""

from parity_cli.checks.spec import BOUNDS, NAMES, STEPS, CheckSpec

SPEC = CheckSpec(
    name="ops",
    summary="Compare op traces, and find the first operator that differs.",
    example="traces/eager traces/fused",
    flags=(*BOUNDS, *NAMES, *STEPS, "allow_cast", "allow_structure"),
    follows_inputs=True,
    spelling="::",
)
