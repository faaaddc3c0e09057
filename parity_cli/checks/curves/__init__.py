"""Scalar curves: choose the pairs, line up their steps, and judge the gaps."""

from parity_cli.checks.spec import BOUNDS, NAMES, STEPS, CheckSpec

SPEC = CheckSpec(
    name="curves",
    summary="Compare loss, gradient norms, learning rate, input identity and other scalars.",
    example="old/tensorboard new/train.log --rtol 1e-4",
    flags=(
        *BOUNDS,
        *NAMES,
        *STEPS,
        *("topology", "metric", "run", "pattern", "envelope"),
        *("require_inputs", "assume_same_inputs", "trust_inputs"),
    ),
    of_cases=True,
    required=lambda job: job.asked_by_policy("curves", "metrics"),
    tells="inputs",
    spelling=r"(?i)(?<![a-z.])(loss|grad.?norm|lr|learning.rate|acc|accuracy|ppl|perplexity"
    r"|reward|kl|entropy|eval|val|valid|train)(?![a-z.])",
)
