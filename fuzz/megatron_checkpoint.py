"""A Megatron checkpoint with one file changed."""

from fuzz._frameworks import harness

seeds, parse = harness(
    "megatron",
    "dense-tp1-flat/*/*/.metadata",
    "dense-tp1-flat/*/*/common.pt",
    "dense-tp2-plain/*/*/*/model_optim_rng.pt",
    "dense-tp2-ranks/*/*/*/distrib_optim.pt",
)
