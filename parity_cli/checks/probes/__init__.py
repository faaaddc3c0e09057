"""What two runs recorded of their tensors at each step and stage."""

from parity_cli.checks.spec import BOUNDS, NAMES, STEPS, CheckSpec

SPEC = CheckSpec(
    name="probes",
    summary="Compare parameter, gradient, optimizer-state and activation probes.",
    example="runs/tp1 runs/tp2 --topology cross",
    flags=(*BOUNDS, *NAMES, *STEPS, "map", "topology", "allow_cast"),
    of_cases=True,
    required=lambda job: (
        "its recording counts probe rows" if any(s.probe_rows for s in job.declared) else None
    ),
    follows_inputs=True,
    spelling=r"^(model_|main_|buffer|activation|update|optimizer_state)\w*/",
)
