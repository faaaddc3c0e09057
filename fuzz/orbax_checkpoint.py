"""An Orbax checkpoint with one file changed."""

from fuzz._frameworks import harness

seeds, parse = harness(
    "jax",
    "orbax/ckpt/manifest.ocdbt",
    "orbax/ckpt/d/*",
    "orbax-files/ckpt/_METADATA",
    "orbax-files/*/params*embedding/.zarray",
    "orbax-files-zarr3/*/params*embedding/zarr.json",
    "orbax-files-zarr3/*/params*embedding/c/0/0",
)
