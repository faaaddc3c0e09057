"""Whole tensors: pair the names, choose each pair's limit, and judge its measurement."""

from parity_cli.checks.spec import WHOLE_TENSORS, CheckSpec

SPEC = CheckSpec(
    name="tensors",
    summary="Compare goldens, taps and step traces, with metrics and gates.",
    example="golden.npz taps.npz --preset dtype",
    flags=WHOLE_TENSORS,
    follows_inputs=True,
    spelling=r"^(act|act_grad|grad)/|logits|hidden_states",
)
