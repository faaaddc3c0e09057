""".npy headers, and the zip archives of .npz files and goldens."""

import json

from fuzz._tensor_files import parse_file as parse
from fuzz._tensor_files import written

__all__ = ["parse", "seeds"]


def seeds():
    import numpy as np

    meta = json.dumps({"step": 1, "parity": {"version": 1, "dtypes": {"a": "bfloat16"}}})
    arrays = {"a": np.ones((2, 3), "u2").T, "b": np.array(["x", "y"]), "__meta__": meta}
    return [
        written(lambda file: np.save(file, np.ones(2, ">f4"))),
        written(lambda file: np.save(file, np.array([b"ab"]))),
        written(lambda file: np.savez(file, **arrays)),
        written(lambda file: np.savez_compressed(file, **arrays)),
    ]
