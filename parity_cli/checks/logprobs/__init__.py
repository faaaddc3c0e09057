"""Whether two engines give sampled tokens the same log-probabilities."""

from parity_cli.checks.spec import BOUNDS, CheckSpec

SPEC = CheckSpec(
    name="logprobs",
    summary="Compare the log-probabilities that a trainer and an inference engine give tokens.",
    example="trainer.safetensors rollout.jsonl --max-kl 1e-3",
    flags=(*BOUNDS, "metric", "max_kl"),
    required=lambda job: None if job.options.max_kl is None else "--max-kl asks for it",
    claims_files=True,
    spelling=r"(?i)log_?probs?",
)
