"""A Megatron checkpoint with one file changed."""

from fuzz._frameworks import harness

seeds, parse = harness(
    "megatron",
    "tied-tp1-whole/*/*/.metadata",
    "dense-tp1-plain/*/*/*/model_optim_rng.pt",
    "dense-tp2-ranks/*/*/*/distrib_optim.pt",
)
