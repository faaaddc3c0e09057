"""A Megatron checkpoint, in the format `torch_dist` or as `mp_rank_*` folders."""

import re
from collections.abc import Sequence
from importlib import import_module

from parity_cli.model.source import Location
from parity_cli.model.tensors import TensorSet

RANK_FOLDER = re.compile(r"mp_rank_(\d{2,6})(?:_(\d{3,6}))?(?:_(\d{3,6}))?")
RANK_FILE = "model_optim_rng.pt"
_DISTRIBUTED = re.compile(r"\.metadata|.*\.distcp|common\.pt")


def gather(folder: Location, entries: Sequence[str]) -> dict[str, list[str]]:
    ranks = list(filter(RANK_FOLDER.fullmatch, entries))
    if any((folder / name / RANK_FILE).is_file() for name in ranks):
        return {".": ranks}
    own = list(filter(_DISTRIBUTED.fullmatch, entries))
    is_megatron = ("common.pt" in own and len(own) > 1) or _is_described(folder)
    return {".": own} if own and is_megatron else {}


def _is_described(folder: Location) -> bool:
    files = (child for child in folder.children() if child.name == "metadata.json")
    return any(b'"sharded_backend"' in file.head(4096) for file in files)


def read_group(folder: Location, members: Sequence[str], _: object) -> TensorSet:
    module = "megatron_ranks" if RANK_FOLDER.fullmatch(members[0]) else "megatron_dist"
    content: TensorSet = import_module(f"{__package__}.{module}").read(folder, members)
    return content
