"""Checkpoints that the frameworks write now, at other sizes than the committed fixtures."""

import pytest

from fixtures.frameworks.make import write
from parity_cli import compare_checkpoints
from tests.tensor_files.frameworks import assert_holds_its_truth


# At some sizes Megatron itself cannot save tied embeddings as dp_reshardable.
@pytest.mark.parametrize(
    ("framework", "world", "scale"),
    [("deepspeed", 3, 7), ("megatron", 2, 4), ("dcp", 2, 5), ("jax", 1, 4)],
)
def test_every_layout_holds_the_weights_and_moments(tmp_path, framework, world, scale):
    write(framework, tmp_path, world, scale)
    cases = list(tmp_path.iterdir())
    assert len(cases) >= 3
    for case in cases:
        assert_holds_its_truth(case)
        sides = case / "weights.safetensors", case / "ckpt"
        assert compare_checkpoints(*sides, weights_only=True, atol=1e-6).verdict == "PASS", case
