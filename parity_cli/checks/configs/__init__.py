"""The settings of two runs."""

from parity_cli.checks.spec import NAMES, CheckSpec

SPEC = CheckSpec(
    name="configs",
    summary="Compare resolved configs.",
    example="old/config.yaml new/config.yaml",
    flags=(*NAMES, "topology", "resume"),
    of_cases=True,
    required=lambda job: job.asked_by_policy("configs", "invariants"),
    on_inputs=True,
    tells="topology",
    needs=("checkpoints",),
)
