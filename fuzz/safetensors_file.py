"""safetensors headers."""

from fuzz._tensor_files import parse_file as parse

__all__ = ["parse", "seeds"]


def seeds():
    import numpy as np
    from safetensors.numpy import save

    tensors = {"a": np.ones((2, 3), "f2"), "b": np.array(1), "c": np.zeros(0, bool)}
    return [save(tensors), save(tensors, metadata={"tied": "a", "step": "3"})]
