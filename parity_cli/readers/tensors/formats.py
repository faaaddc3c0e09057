"""The registry of tensor formats. A format's module loads only when its files are met."""

import re
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple, cast

from parity_cli.model.source import Location
from parity_cli.model.tensors import TensorSet
from parity_cli.readers.tensors.pieces import LFS_POINTER, unknown_format

_ANY_CASE = int(re.IGNORECASE | re.DOTALL)
_HEAD_BYTES = 320  # with the longest name that torch gives a zip's first member


class TensorFormat(NamedTuple):
    """Patterns by which a format is known. Its module has `read(file)`, or with `marks`:

    `gather(folder, entries)` maps a name to the entries that are read together under it. The
    entries are the folder's tensor files and subfolders, and the name "." stands for the folder.
    `read_group(location, members, read_part)` gets the entry of that name, or else the folder.
    """

    module: str
    names: str = ""  # files that are reported, and not skipped, when they are damaged
    starts: bytes = b"(?!)"  # its first bytes; of a zip, the magic and its first member's name
    marks: str = ""  # entries of a folder that may belong together
    damaged: bytes = b"(?!)"  # first bytes with which its reader best says what is wrong

    @property
    def reader(self) -> Any:
        return import_module(f"{__package__}.{self.module}")

    def is_named(self, name: str) -> bool:
        return re.fullmatch(self.names, name, _ANY_CASE) is not None


_TORCH = r".*\.(pt|pth|ckpt)|.*(model|optim|scheduler).*\.bin"
_TORCH_START = rb"PK\x03\x04.*(\.pkl|/version|/byteorder)$|\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46"
_DCP = r"(__\d+)?\.metadata|.*\.distcp"
_DCP_START = rb"\x80[\x02-\x05].{1,12}torch\.distributed\.checkpoint\.metadata"
_INDEX = r"[^.].*\.index\.json"
_INDEX_START = rb'(\xef\xbb\xbf)?\s*\{\s*("metadata"\s*:\s*\{[^{}]*\}\s*,\s*)?"weight_map"'
_ORBAX = r"(?-i:_(CHECKPOINT_)?METADATA|manifest\.ocdbt)"
_FLAX = r".*\.(msgpack|flax)|checkpoint_\d+"
# A map with text for its first key, and then an array's extension.
_FLAX_START = (
    rb"([\x81-\x8f]|\xde..)[\xa1-\xbf].*\x01\x93[\x90-\x97].{0,35}[\xa4-\xaf](b?float|u?int)"
)
HF_SHARDS = "shard-*.safetensors"

# The first that knows a file, or gathers an entry, has it.
FORMATS = (
    NPY := TensorFormat("npy", r".*\.npy", rb"\x93NUMPY"),
    TensorFormat("npz", r".*\.npz", rb"PK\x03\x04.*\.npy$", damaged=b"PK"),
    TensorFormat("torch_save", _TORCH, _TORCH_START, damaged=b"PK"),
    TensorFormat("frameworks.deepspeed", marks=r".*mp_rank_\d+_(model|optim)_states\.pt"),
    TensorFormat("frameworks.megatron", marks=r"mp_rank_[\d_]+|common\.pt|.*\.distcp"),
    TensorFormat("frameworks.orbax", _ORBAX, rb'\{"tree_metadata"', marks=_ORBAX, damaged=b""),
    TensorFormat("frameworks.flax", _FLAX, _FLAX_START, damaged=rb"[\x81-\x8f\xde\xdf]"),
    TensorFormat(
        "frameworks.hf_shards", marks=r"shard-\d{1,9}-model-\d{1,9}-of-\d{1,9}\.safetensors"
    ),
    TensorFormat("dcp", _DCP, _DCP_START, marks=rf"{_DCP}|(pytorch_model_fsdp|optimizer)_\d+"),
    TensorFormat("safetensors", r".*\.safetensors", rb'.{5}\0{3}\s*\{\s*["}]', damaged=rb".{8}\{"),
    TensorFormat("gguf_file", r".*\.gguf", b"GGUF", marks=r"[^.].*-\d{5}-of-\d{5}\.gguf"),
    TensorFormat("onnx_file", r".*\.onnx", damaged=b"\x08"),
    TensorFormat("shard_index", _INDEX, _INDEX_START, marks=_INDEX, damaged=b"(?!version )"),
    TensorFormat("numbered_shards", marks=r"[^.].*-\d{1,9}-of-\d{1,9}\.\w+"),
)


def _format_of(name: str, head: bytes) -> TensorFormat | None:
    if head.startswith(b"PK\3\4"):  # spreadsheets and the like are zips too
        head = head[:4] + head[30 : 30 + int.from_bytes(head[26:28], "little")]
    by_content = (known for known in FORMATS if re.match(known.starts, head, re.DOTALL))
    by_name = (f for f in FORMATS if f.is_named(name) and re.match(f.damaged, head, re.DOTALL))
    return next(by_content, None) or next(by_name, None)


def has_tensor_name(name: str) -> bool:
    return any(known.is_named(name) for known in FORMATS)


def is_tensor_file(file: Location) -> bool:
    """By content; or, so that a damaged one is reported and not skipped, by its name."""
    if not file.is_file():
        return False
    if has_tensor_name(file.name):
        return True
    head = file.head(_HEAD_BYTES)
    is_pointer = file.name.endswith(".bin") and head.startswith(LFS_POINTER)
    return is_pointer or _format_of(file.name, head) is not None


def read_file(file: Location, *, as_part: bool = False) -> TensorSet:
    """`as_part` refuses the formats that point at further files."""
    head = file.head(_HEAD_BYTES)
    known = _format_of(file.name, head)
    if known is None or (as_part and known.marks):
        raise unknown_format(file, head)
    return read_group(known, file, ()) if known.marks else cast(TensorSet, known.reader.read(file))


def read_group(known: TensorFormat, location: Location, members: tuple[str, ...]) -> TensorSet:
    read_part = partial(read_file, as_part=True)
    return cast(TensorSet, known.reader.read_group(location, members, read_part))
