"""Holding a framework's checkpoint against the truth that was saved beside it."""

import numpy as np

from tests.tensor_files.loading import as_array, read


def assert_holds_its_truth(case):
    found = read(case / "ckpt")
    assert (found.problems, found.unreadable, found.state.unjoined) == ([], {}, set())
    truth = {}
    for file in case.glob("*.safetensors"):
        truth |= read(file).tensors
    assert truth
    prefix = next((p for p in ("params.", "state.params.") if p + min(truth) in found.tensors), "")
    # Megatron's truth is computed by plain AdamW, and the others' is read from the live model.
    rounding = 1e-6 if found.format.startswith("Megatron") else 0
    for name, tensor in truth.items():
        stored = found.tensors[found.aliases.get(name, prefix + name)]
        assert (stored.dtype, stored.shape) == (tensor.dtype, tensor.shape), name
        values = (as_array(side).astype("f8") for side in (stored, tensor))
        np.testing.assert_allclose(*values, rtol=rounding, atol=rounding, err_msg=name)
