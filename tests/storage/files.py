"""Small models in the formats of quantised weights, by their real writers."""

import gguf
import numpy as np

from parity_cli import compare_checkpoints

TYPES = gguf.GGMLQuantizationType


def weights(seed=0, shape=(48, 256)):
    """Rows of unlike sizes, with heavy tails."""
    random = np.random.default_rng(seed)
    sizes = np.exp(random.normal(size=(shape[0], 1))) * 0.02
    return (random.standard_t(5, shape) * sizes).astype("f4")


def write_gguf(path, tensors, kind="F32", *, damage=None, metadata=None, **options):
    """Matrices are quantised. `damage(name, blocks)` may change their bytes, by row and block."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    for key, value in (metadata or {}).items():
        writer.add_string(key, value)
    for name, tensor in tensors.items():
        stored_as = TYPES[kind if tensor.ndim > 1 else "F32"]
        stored = tensor if tensor.dtype == np.uint8 else gguf.quantize(tensor, stored_as).copy()
        if damage and tensor.ndim > 1:
            damage(name, stored.reshape(len(stored), -1, gguf.GGML_QUANT_SIZES[stored_as][1]))
        writer.add_tensor(name, stored, raw_dtype=stored_as)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def by_storage(baseline, candidate, **options):
    return compare_checkpoints(baseline, candidate, preset="storage", **options)


def findings(report):
    return [(found.code, found.name) for found in report.checks[0].findings]


def notes(report):
    return "\n".join(report.checks[0].notes)
