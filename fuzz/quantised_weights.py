"""The packings of quantised safetensors."""

from pathlib import Path

from fuzz._tensor_files import check
from parity_cli.readers.stores.local import MemoryLocation
from parity_cli.readers.tensors import read_tensors
from parity_cli.readers.tensors.quantised import dequantised


def seeds():
    folder = Path(__file__).parent.parent / "fixtures/quantised"
    names = ("gptq-4-ordered", "gptq-3", "awq", "packed-4-zeros", "fp8-blocks")
    return [(folder / name / "model.safetensors").read_bytes() for name in names]


def parse(data):
    check(dequantised(read_tensors(MemoryLocation("input", data))))
