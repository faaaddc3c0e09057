"""Telling tensor formats apart by content, and handing each file to its reader."""

import re
from typing import Any

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.model.tensors import TensorSet
from parity_cli.readers.damage import empty_file

NPY_MAGIC = b"\x93NUMPY"
INDEX_SUFFIX = ".index.json"
_TENSOR_FILE_NAME = re.compile(
    r".*\.(safetensors|pt|pth|ckpt|npy|npz|distcp|index\.json)|.*(model|optim|scheduler).*\.bin",
    re.IGNORECASE | re.DOTALL,
)
_HEAD_BYTES = 256
_LFS_POINTER = b"version https://git-lfs"
_SIGNATURES = {
    "npy": re.escape(NPY_MAGIC),
    "zip": rb"PK\x03\x04|PK\x05\x06",
    "legacy": rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46",
    "dcp": rb"\x80[\x02-\x05].{1,12}torch\.distributed\.checkpoint\.metadata",
    "safetensors": rb".{5}\0\0\0\s*\{\s*[\"}]",
    "index": rb'(\xef\xbb\xbf)?\s*\{\s*("metadata"\s*:\s*\{[^{}]*\}\s*,\s*)?"weight_map"',
}


def _signature(file: Location) -> tuple[str | None, bytes]:
    head = file.head(_HEAD_BYTES)
    for kind, signature in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return kind, head
    # Where only the name tells, the format's own reader says best what is wrong.
    if file.name.endswith(INDEX_SUFFIX) and not head.startswith(_LFS_POINTER):
        return "index", head
    if file.name.endswith(".safetensors") and head[8:9] == b"{":
        return "safetensors", head
    return None, head


def is_tensor_file(file: Location) -> bool:
    """By content; or, so that a damaged one is reported and not skipped, by its name."""
    if not file.is_file():
        return False
    if _TENSOR_FILE_NAME.fullmatch(file.name):
        return True
    kind, head = _signature(file)
    if kind == "zip":  # by its first member, since spreadsheets and the like are zips too
        first = head[30 : 30 + int.from_bytes(head[26:28], "little")]
        return first.endswith((b".npy", b".pkl", b"/version", b"/byteorder"))
    return kind is not None or (file.name.endswith(".bin") and head.startswith(_LFS_POINTER))


def unknown_format(file: object, head: bytes) -> EvidenceError:
    if head.startswith(_LFS_POINTER):
        problem = "is a Git LFS pointer, not the file that it stands for"
        return EvidenceError(file, problem, "run `git lfs pull`", code="lfs_pointer")
    if not head:
        return empty_file(file)
    return EvidenceError(
        file,
        "is a GGUF file, which parity does not read"
        if head.startswith(b"GGUF")
        else "is not a tensor file, or its first bytes are damaged",
        "give safetensors, torch.save, a distributed checkpoint, .npy or .npz",
        code="unknown_format",
    )


def read_file(file: Location, *, as_shard: bool = False) -> TensorSet:
    """`as_shard` refuses the formats that point at further files."""
    kind, head = _signature(file)
    if kind == "safetensors":
        from parity_cli.readers.tensors.safetensors import read_safetensors

        return read_safetensors(file)
    if kind == "npy":
        from parity_cli.readers.tensors.npy import read_npy

        return read_npy(file)
    if kind == "zip":
        return _read_archive(file)
    if kind == "legacy":
        from parity_cli.readers.tensors.torch_save import read_torch_legacy

        return read_torch_legacy(file)
    if kind == "index" and not as_shard:
        from parity_cli.readers.tensors.sharded import read_index

        return read_index(file)
    if kind == "dcp" and not as_shard:
        from parity_cli.readers.tensors.dcp import read_dcp

        return read_dcp(file.parent)
    raise unknown_format(file, head)


def _read_archive(file: Location) -> TensorSet:
    from parity_cli.readers.tensors.archive import Archive
    from parity_cli.readers.tensors.ranges import Window

    archive = Archive(Window(file))
    if any(member.name.endswith("/data.pkl") for member in archive.members):
        from parity_cli.readers.tensors.torch_save import read_torch_zip

        return read_torch_zip(file, archive)
    if archive.members and not any(member.name.endswith(".npy") for member in archive.members):
        raise archive.problem or unknown_format(file, b"PK")
    from parity_cli.readers.tensors.npz import read_npz

    return read_npz(file, archive)


def read_inert_object(file: Location) -> dict[str, Any]:
    """The fields of a saved object, such as `training_args.bin`, as plain nested values."""
    from parity_cli.readers.tensors.settings import read_settings

    kind, head = _signature(file)
    if kind not in ("zip", "legacy"):
        raise unknown_format(file, head)
    return read_settings(file, zipped=kind == "zip")
