"""Files from torch's own writers, read without torch."""

import argparse
import collections
import dataclasses
import enum
import io
import json
import os
import pickle
import random
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat

from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.readers.stores.locate import locate
from parity_cli.readers.tensors import from_array
from parity_cli.readers.tensors.settings import read_inert_object
from tests.tensor_files.loading import as_array, content, read, summary, torch_summary

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

CLASSIC = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64"
NEWER = "uint16 uint32 uint64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz"
DTYPES = [*CLASSIC.split(), *NEWER.split(), "float8_e8m0fnu"]


def save_dcp(state, path, **options):
    dcp.save(state, storage_writer=dcp.FileSystemWriter(path, **options), no_dist=True)


def save_deflated(state, path):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    with zipfile.ZipFile(buffer) as plain, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as out:
        for name in plain.namelist():
            out.writestr(name, plain.read(name))


TREE_WRITERS = {
    "zip": torch.save,
    "protocol-5": lambda state, path: torch.save(state, path, pickle_protocol=5),
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "zipped-again": save_deflated,
    "dcp": save_dcp,
    "dcp-zstd": lambda state, path: save_dcp(state, path, _extensions=[ZStandard()]),
}
WRITERS = TREE_WRITERS | {
    "safetensors": safetensors.torch.save_file,
    "dcp-safetensors": lambda state, path: save_dcp(
        state, path, serialization_format=SerializationFormat.SAFETENSORS
    ),
}


def saved(writer, state, folder):
    WRITERS[writer](state, folder / "no-suffix")
    return read(folder / "no-suffix")


@pytest.mark.parametrize("writer", WRITERS)
def test_every_dtype_comes_back_bit_for_bit(writer, tmp_path):
    state = {
        name: (torch.arange(15.0).reshape(3, 5) % 7).to(getattr(torch, name)) for name in DTYPES
    }
    state |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3)}

    found = saved(writer, state, tmp_path)

    assert content(found) == {name: torch_summary(tensor) for name, tensor in state.items()}


@pytest.mark.parametrize("writer", ["zip", "safetensors", "dcp"])
def test_packed_float4_counts_single_values(writer, tmp_path):
    packed = torch.tensor([[0x21, 0xF7], [0x43, 0x65]], dtype=torch.uint8)
    state = {"w": packed.view(torch.float4_e2m1fn_x2)}

    for tensor in (saved(writer, state, tmp_path).tensors["w"], from_array(state["w"])):
        assert as_array(tensor).astype(float).tolist() == [[0.5, 1, 6, -6], [1.5, 2, 3, 4]]


def views():
    base = torch.arange(60.0).reshape(3, 4, 5)
    waves = torch.complex(base, -base).to(torch.complex128)
    return {
        "base": base,
        "permuted": base.permute(2, 0, 1),
        "sliced": base[1:, ::2, 3],
        "one": base[2:, 3, 4],
        "expanded": base[0, 0].expand(4, 5),
        "conjugate": waves.conj(),
        "negative": waves.clone().conj().imag,
        "parameter": torch.nn.Parameter(base[1]),
    }


@pytest.mark.parametrize("writer", ["zip", "legacy", "dcp"])
def test_views_have_their_logical_values(writer, tmp_path):
    state = views()
    state["parameter"].tensor_model_parallel = True

    found = saved(writer, state, tmp_path)

    assert content(found) == {name: torch_summary(tensor) for name, tensor in state.items()}


def test_tensors_in_memory_have_their_logical_values():
    for tensor in [*views().values(), torch.ones(2).bfloat16(), torch.zeros(0), torch.tensor(1)]:
        assert summary(from_array(tensor)) == torch_summary(tensor)
    assert summary(from_array(torch.eye(2).to_sparse())) == torch_summary(torch.eye(2))
    with pytest.raises(UsageError, match="no data"):
        from_array(torch.ones(2, device="meta"))


def training_state():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 9])
    model(torch.randn(4, 2)).sum().backward()
    optimizer.step()
    return {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
        "rng": {
            "python": random.Random(1).getstate(),
            "numpy": np.random.RandomState(1).get_state(),
            "generator": np.random.default_rng(1).bit_generator.state,
            "torch": torch.get_rng_state(),
        },
        "step": 7,
        "best": np.float32(0.25),
        "history": np.asfortranarray(np.arange(6).reshape(2, 3)),
        "narrow": np.ones(2, ml_dtypes.bfloat16),
        "args": argparse.Namespace(dtype=torch.bfloat16, out=Path("/runs/a"), tags={"b", "a"}),
        "extra": [b"\x00\xff", b"", None, torch.Size([2]), collections.deque([1.5]), []],
    }


@pytest.mark.parametrize("writer", TREE_WRITERS)
def test_training_state_has_the_same_names_in_every_format(writer, tmp_path):
    state = training_state()
    torch.save(state, tmp_path / "plain.pt")

    found = saved(writer, state, tmp_path)

    assert content(found) == content(read(tmp_path / "plain.pt"))
    assert found.values.items() >= {
        ("step", 7),
        ("best", 0.25),
        ("optimizer.param_groups.0.betas.1", 0.999),
        ("scheduler.milestones.9", 1),
        ("rng.numpy.0", "MT19937"),
        ("rng.generator.state.inc", state["rng"]["generator"]["state"]["inc"]),
        ("args.dtype", "torch.bfloat16"),
        ("args.out", "/runs/a"),
        ("args.tags.0", "a"),
        ("extra.0", b"\x00\xff"),
        ("extra.4.0", 1.5),
    }
    arrays = {name: as_array(tensor) for name, tensor in found.tensors.items()}
    assert tuple(arrays["rng.python.1"]) == state["rng"]["python"][1]
    assert (arrays["rng.numpy.1"] == state["rng"]["numpy"][1]).all()
    assert (arrays["history"] == state["history"]).all()
    assert arrays["narrow"].dtype == ml_dtypes.bfloat16
    assert "optimizer.state.0.exp_avg" in arrays


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("writer", TREE_WRITERS)
def test_an_unknown_object_is_named_and_never_run(writer, tmp_path):
    state = {"w": torch.ones(2), "nested": {"hook": MakesAFolder(tmp_path / "ran")}}

    found = saved(writer, state, tmp_path)

    assert not (tmp_path / "ran").exists()
    assert (list(found.tensors), list(found.unreadable)) == (["w"], ["nested.hook"])
    assert "mkdir" in str(found.unreadable["nested.hook"])


def test_what_cannot_be_compared_is_never_dropped(tmp_path):
    loop = []
    loop.append(loop)
    state = {
        "meta": torch.ones(2, device="meta"),
        "objects": np.array([{}], dtype=object),
        "loop": loop,
        "keys": {Mode.FAST: 1},
        "a.b": torch.ones(1),
        "a": {"b": torch.zeros(1)},
    }

    found = saved("zip", state, tmp_path)

    assert (found.tensors, found.values) == ({}, {})
    assert set(found.unreadable) == {"meta", "objects", "loop.0", "keys", "a.b"}


def test_a_whole_module_gives_its_weights_but_stays_uninterpreted(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))

    found = saved("zip", model, tmp_path)

    assert list(found.tensors) == list(model.state_dict())
    assert set(found.unreadable) == {"object", "0"}


def test_a_sparse_tensor_is_read_as_its_parts(tmp_path):
    found = saved("zip", {"s": (3 * torch.eye(2)).to_sparse()}, tmp_path)

    assert as_array(found.tensors["s.values"]).tolist() == [3, 3]
    assert as_array(found.tensors["s.indices"]).tolist() == [[0, 1], [0, 1]]


def test_tied_weights_share_their_piece_or_are_noted(tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in range(2)))
    model[1].weight = model[0].weight
    safetensors.torch.save_model(model, tmp_path / "tied")

    tensors = saved("zip", model.state_dict(), tmp_path).tensors

    assert tensors["0.weight"] == tensors["1.weight"]
    assert read(tmp_path / "tied").aliases == {"1.weight": "0.weight"}


@pytest.mark.parametrize("writer", ["zip", "safetensors", "legacy", "dcp"])
def test_a_truncated_file_still_gives_what_precedes_the_cut(writer, tmp_path):
    state = {name: torch.randn(5000) for name in "abc"}
    saved(writer, state, tmp_path)
    path = tmp_path / "no-suffix"
    file = path / "__0_0.distcp" if writer == "dcp" else path
    os.truncate(file, file.stat().st_size - 10_000)

    found = read(path)

    [(lost, error)] = found.unreadable.items()
    assert (error.code, error.file) == ("truncated", str(file))
    assert {name: summary(tensor) for name, tensor in found.tensors.items()} == {
        name: torch_summary(tensor) for name, tensor in state.items() if name != lost
    }


def test_a_sharded_bin_index_reads_as_one_set(tmp_path):
    state = {"a": torch.ones(2), "b": torch.zeros(3)}
    files = {name: f"pytorch_model-0000{n}-of-00002.bin" for n, name in enumerate(state, 1)}
    for name, file in files.items():
        torch.save({name: state[name]}, tmp_path / file)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))

    assert content(read(tmp_path)) == {name: torch_summary(value) for name, value in state.items()}


def test_torchscript_is_refused_by_name(tmp_path):
    torch.jit.trace(torch.nn.Identity(), torch.ones(1)).save(tmp_path / "m.pt")

    with pytest.raises(EvidenceError, match="TorchScript"):
        read(tmp_path / "m.pt")


def test_a_dcp_shard_name_cannot_leave_the_folder(tmp_path):
    save_dcp({"w": torch.ones(2)}, tmp_path / "c")
    metadata = pickle.loads((tmp_path / "c/.metadata").read_bytes())
    (tmp_path / "c/__0_0.distcp").rename(tmp_path / "outside")
    for place in metadata.storage_data.values():
        place.relative_path = "../outside"
    (tmp_path / "c/.metadata").write_bytes(pickle.dumps(metadata))

    assert read(tmp_path / "c").unreadable["w"].code == "unsafe_path"


class Mode(enum.StrEnum):
    FAST = "fast"


@dataclasses.dataclass
class Arguments:
    rate: float
    mode: Mode
    device: torch.device
    inner: object = None


@pytest.mark.parametrize("writer", ["zip", "legacy"])
def test_saved_settings_are_plain_values(writer, tmp_path):
    inner = Arguments(2.0, Mode.FAST, torch.device("cpu"), (1, [None]))
    WRITERS[writer](Arguments(1e-3, Mode.FAST, torch.device("cuda:1"), inner), tmp_path / "a.bin")

    settings = read_inert_object(locate(tmp_path / "a.bin"))

    assert settings["inner"].pop("!class").endswith(".Arguments")
    assert settings == {
        "rate": 1e-3,
        "mode": "fast",
        "device": "cuda:1",
        "inner": {"rate": 2.0, "mode": "fast", "device": "cpu", "inner": [1, [None]]},
    }
