"""torch.save files and their pickles, read both as tensors and as settings."""

from contextlib import suppress
from functools import partial

from fuzz._tensor_files import parse_file, training_state, written
from parity_cli.model.errors import EvidenceError
from parity_cli.readers.stores.local import MemoryLocation
from parity_cli.readers.tensors.settings import read_inert_object


def seeds():
    import torch

    state = training_state()
    others = {"sparse": torch.eye(2).to_sparse(), "module": torch.nn.Linear(1, 1)}
    legacy = partial(torch.save, _use_new_zipfile_serialization=False)
    return [
        written(partial(save, value, pickle_protocol=protocol))
        for save in (torch.save, legacy)
        for value, protocol in ((state, 2), (state, 5), (others, 2))
    ]


def parse(data):
    with suppress(EvidenceError):
        read_inert_object(MemoryLocation("input", data))
    parse_file(data)
