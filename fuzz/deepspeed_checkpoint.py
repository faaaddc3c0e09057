"""A DeepSpeed checkpoint with one file changed."""

from fuzz._frameworks import harness

seeds, parse = harness(
    "deepspeed",
    "zero2-tied-dp2/*/*/*_optim_states.pt",
    "zero3-tied-dp2/*/*/*_optim_states.pt",
    "zero3-tied-dp2/*/*/*_model_states.pt",
)
