"""GGUF headers and quantised blocks."""

import tempfile
from pathlib import Path

from fuzz._tensor_files import parse_file as parse

__all__ = ["parse", "seeds"]


def seeds():
    import gguf
    import numpy as np

    kind = gguf.GGMLQuantizationType.Q4_0
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(path := Path(folder, "model.gguf"), "llama")
        writer.add_array("tokens", ["a", "b"])
        writer.add_array("nested", [[1, 2], [3]])
        writer.add_custom_alignment(8)
        writer.add_tensor("norm", np.ones(3, "f2"))
        writer.add_tensor("w", gguf.quantize(np.ones((2, 32), "f4"), kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return [path.read_bytes()]
