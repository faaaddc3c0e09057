"""Past each limit comes a quick BLOCKED that names it, within a cap on memory and time."""

import gzip
import os
import random
import struct
import zipfile
import zlib

import numpy as np
import pytest

from fixtures.frameworks.make import unpack
from parity_cli.readers import limits
from parity_cli.readers.limits import MIB
from tests.capped import run_capped
from tests.command import ROOT
from tests.tensor_files.handmade import entry, tensor_operations, write_safetensors, write_torch_zip
from tests.tensor_files.servers import web_server

LIMITS = {name: limit for name, limit in vars(limits).items() if isinstance(limit, limits.Limit)}
CASES = []


def past(limit, command, name, **caps):
    """Register a writer. `caps` are those of `run_capped`, where reaching the limit takes more."""

    def register(write):
        CASES.append(pytest.param(limit, command, name, write, caps, id=write.__name__))
        return write

    return register


@past("HEADER_BYTES", "tensors", "a.safetensors")
def huge_safetensors_header(path):
    path.write_bytes(struct.pack("<Q", 1 << 60) + b"{}")


@past("HEADER_BYTES", "tensors", "a.npy")
def huge_npy_header(path):
    path.write_bytes(b"\x93NUMPY\x02\x00\xff\xff\xff\xff{}")


@past("NESTING", "configs", "a.json")
def deep_json(path):
    path.write_text('{"a":' * 100_000 + "1" + "}" * 100_000)


@past("NESTING", "configs", "a.yaml")
def deep_yaml(path):
    path.write_text("a: " + "[" * 150 + "]" * 150)


@past("NESTING", "tensors", "a.pt")
def deep_pickle(path):
    write_torch_zip(path, b"N" + b"\x85" * 200_000)


@past("NESTING", "tensors", "a.pt")
def pickled_key_that_takes_for_ever_to_hash(path):
    write_torch_zip(path, b"}N" + b"q\x00h\x00\x86" * 90 + b"Ns")


@past("LINE_BYTES", "curves", "a.jsonl")
def endless_line(path):
    path.write_text('{"step": 1, "loss": 1.0}\n{"note": "' + "x" * (65 * MIB))


@past("DOCUMENT_BYTES", "curves", "trainer_state.json")
def huge_document(path):
    path.write_text('{\n"log_history": [\n' + '{"step": 1, "loss": 1.0},\n' * 50_000 + "{}]}")
    os.truncate(path, 1025 * MIB)


@past("CONFIG_BYTES", "configs", "a.yaml")
def huge_config(path):
    path.write_text("a: 1\n" * (4 * MIB))


def gzipped_log(path, mib):
    padding = gzip.compress((b" " * (MIB // 4 - 1) + b"\n") * 4)
    path.write_bytes(gzip.compress(b'{"step": 1, "loss": 1.0}\n') + padding * mib)


@past("DECOMPRESSED_TEXT_BYTES", "curves", "a.jsonl.gz", cpu_seconds=60)
def long_gzip(path):
    line = b'{"note": "' + random.Random(0).randbytes(4096).hex().encode() + b'"}'
    padding = gzip.compress(line.ljust(MIB - 1) + b"\n")  # compressed less than a bomb
    path.write_bytes(gzip.compress(b'{"step": 1, "loss": 1.0}\n') + padding * 2049)


@past("COMPRESSION_RATIO", "curves", "a.jsonl.gz")
def gzip_bomb(path):
    gzipped_log(path, 4000)


@past("COMPRESSION_RATIO", "tensors", "a.pt")
def compressed_pickle_bomb(path):
    write_torch_zip(path, b"N0" * (4 * MIB), compression=zipfile.ZIP_DEFLATED)


@past("YAML_VALUES", "configs", "a.yaml")
def yaml_alias_bomb(path):
    levels = [f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 10}]" for n in range(12)]
    path.write_text("\n".join(["a0: &a0 x", *levels]))


@past("TENSOR_COUNT", "tensors", "a.index.json")
def too_many_tensors(path):
    names = ",".join(f'"{n}":"a"' for n in range(limits.TENSOR_COUNT.most + 1))
    path.write_text('{"weight_map": {' + names + "}}")


@past("TENSOR_DIMENSIONS", "tensors", "a.safetensors")
def too_many_dimensions(path):
    write_safetensors(path, {"t": entry(0, 1, [1] * 33)}, b"x")


@past("EXPANDED_ELEMENTS", "tensors", "a.pt")
def one_byte_expanded(path):
    write_torch_zip(path, tensor_operations(0, (1 << 25, 1 << 25), (0, 0)), b"x")


@past("DECOMPRESSED_TENSOR_BYTES", "tensors", "a.npz")
def npz_bomb(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a.npy", zlib.compress(bytes(MIB), wbits=-15))
        member = archive.getinfo("a.npy")
        member.compress_type, member.file_size = zipfile.ZIP_DEFLATED, 1 << 40


@past("PICKLE_BYTES", "tensors", ".metadata")
def huge_pickle(path):
    path.write_bytes(b"\x80\x02ctorch.distributed.checkpoint.metadata\nMetadata\n")
    os.truncate(path, 2048 * MIB)


@past("PICKLE_OPERATIONS", "tensors", "a.pt", cpu_seconds=60)
def busy_pickle(path):
    write_torch_zip(path, b"N0" * 10_100_000 + b"N")


@past("PICKLE_STACK", "tensors", "a.pt")
def pickle_that_only_pushes(path):
    write_torch_zip(path, b"]" * 2_100_000)


@past("PICKLE_EXPANSION", "tensors", "a.pt", cpu_seconds=60)
def pickle_reference_bomb(path):
    write_torch_zip(path, b"}" + b"q\x00h\x00\x86" * 60)


@past("GGUF_ARRAY", "tensors", "a.gguf")
def huge_gguf_array(path):
    path.write_bytes(b"GGUF" + struct.pack("<IQQQIIQ", 3, 0, 1, 0, 9, 8, 1 << 40))


@past("SPLIT_FILES", "tensors", "a-00001-of-99999.gguf")
def gguf_split_too_finely(path):
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, 0))


@past("SEQUENCE_TOKENS", "logprobs", "a.npy")
def endless_sequence(path):
    np.save(path, np.zeros((1, limits.SEQUENCE_TOKENS.most + 1), np.float16))


@past("LOG_RECORD_CHARACTERS", "curves", "a.log")
def long_record(path):
    lines = [f"step {step} loss 3.{step}1 lr 0.001" for step in range(1, 9)]
    path.write_text("\n".join(lines) + f" {'x' * limits.LOG_RECORD_CHARACTERS.most}\n")


# Reaching these takes minutes, so they are lowered for a file that a real writer made.
LOWERED = {
    "LOG_RECORDS": (None, "a.log"),
    "LOG_SHAPES": (None, "a.log"),
    "RANKS": ("deepspeed", "zero1-dp2/ckpt"),
    "STACKED_TENSORS": ("megatron", "dense-tp1-whole/ckpt"),
    "ARRAY_CHUNKS": ("jax", "orbax-files/ckpt"),
    "MSGPACK_VALUES": ("jax", "flax/ckpt"),
}


@pytest.mark.parametrize("limit", LOWERED)
def test_past_a_lowered_limit_is_blocked_by_name(limit, tmp_path, parity, monkeypatch):
    framework, name = LOWERED[limit]
    if framework:
        unpack(framework, tmp_path)
    else:
        (tmp_path / name).write_text("".join(f"step {s} loss 3.{s}1\n" for s in range(1, 9)))
    command = "compare-checkpoints" if framework else "compare-curves"
    assert parity(command, tmp_path / name, tmp_path / name).code == 0

    monkeypatch.setattr(limits, limit, limits.Limit(LIMITS[limit].name, 0))
    run = parity(command, tmp_path / name, tmp_path / name, "--json", "-")

    assert run.code == 3
    assert LIMITS[limit].name in run.out


@pytest.mark.parametrize(("limit", "command", "name", "write", "caps"), CASES)
def test_past_a_limit_is_blocked_by_name(limit, command, name, write, caps, tmp_path):
    file = tmp_path / name
    write(file)

    run = run_capped(f"compare-{command}", file, file, "--json", "-", **caps)

    file.unlink()
    assert (run.code, run.err) == (3, "")
    assert LIMITS[limit].name in run.out


def test_a_huge_file_from_a_server_without_ranges_is_blocked_by_name(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(1))
    os.truncate(tmp_path / "a.npy", 2048 * MIB)
    with web_server(tmp_path) as server:
        server.ranges = False

        run = run_capped("compare-tensors", *[f"{server.url}/a.npy"] * 2, "--json", "-")

    assert run.code == 3
    assert limits.UNRANGED_BYTES.name in run.out


def test_a_huge_memo_index_costs_no_memory(tmp_path):
    file = write_torch_zip(tmp_path / "a.pt", b"K\x07r\xff\xff\xff\xff")

    assert run_capped("compare-tensors", file, file).code == 0


def test_every_limit_is_tested_and_documented():
    manual = (ROOT / "docs/limits.md").read_text()

    assert {case.values[0] for case in CASES} | {"UNRANGED_BYTES", *LOWERED} == set(LIMITS)
    for limit in LIMITS.values():
        assert f"| {limit.name} | {limit.most:,} |" in manual
