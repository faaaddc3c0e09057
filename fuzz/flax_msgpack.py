"""A Flax msgpack file."""

from fuzz._frameworks import harness

seeds, parse = harness(
    "jax",
    "flax/ckpt/checkpoint_4",
    "flax-chunked/ckpt/checkpoint_4",
)
