"""NumPy's formats, safetensors, damage, and what is found in a folder."""

import json
import os
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.readers.stores.locate import locate
from parity_cli.readers.tensors import find_tensor_files, from_array, is_tensor_file
from parity_cli.readers.tensors.dcp_metadata import Chunk, tile_exactly
from tests.tensor_files.handmade import entry, tensor_operations, write_safetensors, write_torch_zip
from tests.tensor_files.loading import as_array, content, read, summary

GRID = np.arange(24).reshape(2, 3, 4)
CODES = ["?", "i1", "u2", "i8", "f2", "f4", "f8", "c8", "c16", ">f4", ">i2", ">c8"]
ARRAYS = {
    **{code: GRID.astype(code) for code in CODES},
    "fortran": np.asfortranarray(GRID),
    "scalar": np.array(1.5),
    "empty": np.zeros((0, 2)),
    "act/layer.0": GRID.astype(ml_dtypes.bfloat16),
    "e5m2": GRID.astype(ml_dtypes.float8_e5m2),
}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def save_folder(path, **arrays):
    for name, array in arrays.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(path / f"{name}.npy", array)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed, save_folder])
def test_arrays_come_back_with_their_values(save, tmp_path):
    save(tmp_path / "a.npz", **ARRAYS)

    found = read(tmp_path / "a.npz")

    assert content(found) == {name: summary(from_array(array)) for name, array in ARRAYS.items()}
    for name, array in ARRAYS.items():
        assert np.array_equal(as_array(found.tensors[name]), array)
    assert "read as bfloat16" in found.notes[0]
    assert save is save_folder or (found.ordered and list(found.tensors) == list(ARRAYS))


def test_two_lone_arrays_have_the_same_name(tmp_path):
    np.save(tmp_path / "a.npy", GRID)
    with (tmp_path / "b").open("wb") as stream:
        np.lib.format.write_array(stream, GRID, version=(3, 0))

    assert content(read(tmp_path / "a.npy")) == content(read(tmp_path / "b"))


def test_arrays_that_are_not_numbers(tmp_path):
    vague = np.ones(2, ml_dtypes.float8_e4m3fn)
    np.savez(tmp_path / "a.npz", text="é", words=["a", "b"], objects=[{}], vague=vague, w=GRID)

    found = read(tmp_path / "a.npz")

    assert found.values == {"text": "é", "words": "['a', 'b']"}
    codes = {name: error.code for name, error in found.unreadable.items()}
    assert codes == {"objects": "unsupported", "vague": "ambiguous"}
    with pytest.raises(UsageError, match="object"):
        from_array([{}])


def save_golden(path, version, **arrays):
    record = {"version": version, "dtypes": {name: a.dtype.name for name, a in arrays.items()}}
    np.savez(path, **arrays, __meta__=json.dumps({"step": 12, "parity": record}))


def test_a_golden_keeps_its_dtypes_and_step(tmp_path):
    taps = {"a": np.ones(2, ml_dtypes.float8_e4m3fn), "b": np.ones(2, ml_dtypes.bfloat16)}
    save_golden(tmp_path / "step3.npz", 1, **taps)
    save_golden(tmp_path / "newer.npz", 2, **taps)

    found = read(tmp_path / "step3.npz")

    assert content(found) == {name: summary(from_array(tap)) for name, tap in taps.items()}
    assert (found.step, found.metadata, found.notes) == (12, {"step": 12}, [])
    with pytest.raises(EvidenceError, match="version 2"):
        read(tmp_path / "newer.npz")


@pytest.mark.parametrize(
    ("name", "step"), [("step1", 1), ("taps_step-0040", 40), ("iter_7", 7), ("layer3", None)]
)
def test_the_step_comes_from_the_name(name, step, tmp_path):
    np.savez(tmp_path / f"{name}.npz", w=GRID)

    assert read(tmp_path / f"{name}.npz").step == step


def test_a_compressed_member_can_be_read_in_any_order(tmp_path):
    data = np.random.default_rng(0).integers(0, 4, 3_000_000, np.uint8)
    np.savez_compressed(tmp_path / "a.npz", w=data)
    [piece] = pickle.loads(pickle.dumps(read(tmp_path / "a.npz").tensors["w"].pieces))

    for start, end in [(5, 9), (9, 1_500_000), (2_999_000, 3_000_000), (400, 2_200_000), (0, 0)]:
        assert piece.source.read(piece.offset + start, end - start) == data[start:end].tobytes()


def test_damaged_compressed_data_is_noticed(tmp_path):
    file = tmp_path / "a.npz"
    np.savez_compressed(file, w=np.random.default_rng(0).integers(0, 256, 100_000, np.uint8))
    damaged = bytearray(file.read_bytes())
    damaged[50_000] ^= 1
    file.write_bytes(damaged)

    with pytest.raises(EvidenceError, match="compressed data"):
        as_array(read(file).tensors["w"])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_truncated_npz_still_gives_what_precedes_the_cut(save, tmp_path):
    save(tmp_path / "a.npz", a=GRID, b=np.random.default_rng(0).normal(size=1000))
    os.truncate(tmp_path / "a.npz", 3000)

    found = read(tmp_path / "a.npz")

    assert np.array_equal(as_array(found.tensors["a"]), GRID)
    assert (list(found.unreadable), found.problems[0].code) == (["b"], "truncated")


def complaints(path):
    try:
        found = read(path)
    except EvidenceError as error:
        return str(error)
    return " ".join(map(str, [*found.problems, *found.unreadable.values()]))


@pytest.mark.parametrize(
    ("header", "problem"),
    [
        ({"a": entry(0, 2), "b": entry(1, 4)}, "overlap"),
        ({"a": entry(0, 1), "b": entry(2, 4)}, "gap"),
        ({"a": entry(0, 3)}, "follow the last tensor"),
        ({"a": entry(0, 5)}, "truncated"),
        ({"a": entry(0, 4, [3])}, "do not fit"),
        ({"a": entry(0, 4, [-4, -1])}, "impossible"),
        ({"a": entry(0, 4, [7], "F4")}, "do not fit"),
        ({"a": entry(0, 4, dtype="F6_E2M3")}, "unknown dtype"),
        ({"a": 1}, "not a valid record"),
        (json.dumps({"a": entry(0, 2), "b": entry(2, 4)}).replace('"b"', '"a"'), "'a' twice"),
    ],
)
def test_a_malformed_safetensors_header_is_named(header, problem, tmp_path):
    assert problem in complaints(write_safetensors(tmp_path / "a", header, bytes(4)))


@pytest.mark.parametrize(
    ("view", "fits"),
    [((1, (2,), (2,)), True), ((2, (2,), (2,)), False), ((3, (2,), (-1,)), False)],
)
def test_a_view_must_stay_inside_its_storage(view, fits, tmp_path):
    file = write_torch_zip(tmp_path / "a.pt", tensor_operations(*view), b"abcd")

    assert (complaints(file) == "") == fits


def test_a_state_dict_as_python_2_wrote_it(tmp_path):
    pair = b"](U\x01w" + tensor_operations(0, (2,), (1,)) + b"e"
    file = write_torch_zip(
        tmp_path / "a.pt", b"ccollections\nOrderedDict\n]" + pair + b"a\x85R", b"ab"
    )

    assert content(read(file)) == {"w": ("uint8", (2,), b"ab")}


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    shards = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
    for name, shard in shards.items():
        save_file({name: GRID}, folder / shard)
    write_index(folder, shards)
    return folder, shards


def write_index(folder, shards):
    index = {"metadata": {"total_size": 1}, "weight_map": shards}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize("with_index", [True, False])
@pytest.mark.parametrize(
    ("replacement", "code"), [(None, "missing"), (b"", "empty"), (LFS_POINTER, "lfs_pointer")]
)
def test_a_lost_shard_is_a_problem_and_the_rest_is_read(with_index, replacement, code, model):
    folder, shards = model
    if not with_index:
        (folder / "model.safetensors.index.json").unlink()
    assert list(content(read(folder))) == ["a", "b"]
    (folder / shards["b"]).unlink()
    if replacement is not None:
        (folder / shards["b"]).write_bytes(replacement)

    found = read(folder)

    assert (list(found.tensors), [error.code for error in found.problems]) == (["a"], [code])


@pytest.mark.parametrize(("tied", "head", "code"), [(True, 0, 0), (True, 1, 1), (False, 0, 1)])
def test_a_dropped_head_is_the_embedding_if_the_config_ties_it(tied, head, code, tmp_path, parity):
    stored = {"model.embed_tokens.weight": GRID}
    (tmp_path / "hub").mkdir()
    save_file(stored, tmp_path / "hub/model.safetensors")
    (tmp_path / "hub/config.json").write_text(json.dumps({"tie_word_embeddings": tied}))
    np.savez(tmp_path / "full.npz", **stored, **{"lm_head.weight": GRID + head})

    assert parity("compare-checkpoints", tmp_path / "hub", tmp_path / "full.npz").code == code


def test_the_index_and_the_shards_must_agree(model):
    folder, shards = model
    save_file({"c": GRID}, folder / shards["b"])

    assert "lacks 'b'" in complaints(folder)
    assert "holds c, which" in complaints(folder)


@pytest.mark.parametrize("name", ["../outside", "{root}/outside", "x/../../outside", "..\\outside"])
def test_a_shard_name_cannot_leave_the_folder(name, model, tmp_path):
    folder, shards = model
    (folder / shards["b"]).rename(tmp_path / "outside")
    write_index(folder, shards | {"b": name.format(root=tmp_path)})

    assert read(folder).unreadable["b"].code == "unsafe_path"


def test_the_links_of_a_model_cache_are_followed(model, tmp_path):
    folder, _ = model
    for number, file in enumerate(list(folder.iterdir())):
        file.rename(tmp_path / f"blob{number}")
        file.symlink_to(f"../blob{number}")

    assert list(content(read(folder))) == ["a", "b"]


@given(st.lists(st.lists(st.integers(0, 3), min_size=4, max_size=4), max_size=5), st.booleans())
def test_tiling_agrees_with_counting(boxes, fill):
    chunks = [Chunk((y, x), (height + 1, width + 1), None) for y, x, height, width in boxes]
    cover = np.zeros((8, 8), int)
    for (y, x), (height, width), _ in chunks:
        cover[y : y + height, x : x + width] += 1
    if fill:
        chunks += [Chunk(tuple(at), (1, 1), None) for at in np.argwhere(cover[:4, :5] == 0)]
        cover[:4, :5] = np.maximum(cover[:4, :5], 1)

    assert tile_exactly(chunks, (4, 5)) == (cover.sum() == 20 and (cover[:4, :5] == 1).all())


def test_an_overlap_does_not_make_up_for_a_gap():
    assert not tile_exactly([Chunk((0,), (2,), None), Chunk((1,), (2,), None)], (4,))


def test_a_folder_is_sorted_into_weights_other_files_and_the_rest(model):
    folder, _ = model
    for name in [
        *("pytorch_model.bin", "optimizer.pt", "training_args.bin", "tokenizer.json", "train.bin"),
        *("checkpoint-5/model.safetensors", "dcp/global_step_1/.metadata", "taps/step1.npz"),
        *("x.npy", "act/y.npy", "model.gguf", "config.json", ".cache/z.pt"),
    ]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"?")
    save_file({"w": GRID}, folder / "odd.dat")
    (folder / "latest").symlink_to("gone")

    found = find_tensor_files(locate(folder))

    assert found.weights.name == "model.safetensors.index.json"
    assert list(found.spare) == ["pytorch_model.bin"]
    assert set(found.others) == {"optimizer.pt", "odd.dat", "taps/step1.npz", "*.npy"}
    assert set(found.others["*.npy"].members) == {"x.npy", "act/y.npy"}
    assert set(found.nested) == {"checkpoint-5", "dcp/global_step_1"}
    assert set(found.not_checked) == {"tokenizer.json", "model.gguf", "latest"}
    assert not is_tensor_file(locate(folder / "config.json"))


def test_a_distributed_checkpoint_without_its_metadata_says_so(tmp_path):
    (tmp_path / "__0_0.distcp").touch()

    assert ".metadata: is missing" in complaints(tmp_path)


def test_searching_a_folder_loads_no_reader(tmp_path):
    (tmp_path / "events.out").write_bytes(bytes(100))
    program = (
        "import sys; from parity_cli.readers import tensors;"
        "from parity_cli.readers.stores import locate;"
        "tensors.find_tensor_files(locate.locate(sys.argv[1]));"
        "heavy = {'numpy', 'torch', 'fsspec', 'parity_cli.readers.tensors.archive'};"
        "print(*heavy.intersection(sys.modules))"
    )

    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True) == "\n"
