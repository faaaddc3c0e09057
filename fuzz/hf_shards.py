"""The shards of HuggingFaceStorageWriter with one file changed."""

from fuzz._frameworks import harness

seeds, parse = harness(
    "dcp",
    "hf-rows/*/shard-00002-*",
    "hf-columns/*/shard-*",
)
