"""Tensor files and checkpoints, known by their content and read without torch.

Importing this package is cheap: a format's module loads when a file of that format is read.
"""

from parity_cli.readers.tensors.arrays import from_array
from parity_cli.readers.tensors.contents import step_in_name
from parity_cli.readers.tensors.discovery import (
    TensorFiles,
    TensorItem,
    find_tensor_files,
    read_tensors,
)
from parity_cli.readers.tensors.formats import is_tensor_file

__all__ = [
    "TensorFiles",
    "TensorItem",
    "find_tensor_files",
    "from_array",
    "is_tensor_file",
    "read_tensors",
    "step_in_name",
]
