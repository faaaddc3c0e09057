"""Checkpoints from real FSDP2 and tensor-parallel runs, and flipped bits in every format."""

import itertools
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

from tests.tensor_files.loading import as_array, content, read

SHARDED = ["2/fsdp", "2/tp", "3/fsdp", "3/tp", "3/separately"]
SINGLE = ["2/whole.pt", "legacy.pt", "model.safetensors", "whole.npz"]


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    root = tmp_path_factory.mktemp("saves")
    script = Path(__file__).with_name("sharded_run.py")
    for ranks in (2, 3):
        folder = root / str(ranks)
        folder.mkdir()
        commands = [
            [sys.executable, script, str(rank), str(ranks), folder] for rank in range(ranks)
        ]
        processes = [subprocess.Popen(command) for command in commands]
        try:
            assert [process.wait(600) for process in processes] == [0] * ranks
        finally:
            for process in processes:
                process.kill()
    state = torch.load(root / "2/whole.pt")
    torch.save(state, root / "legacy.pt", _use_new_zipfile_serialization=False)
    arrays = {name: tensor.numpy() for name, tensor in state.items()}
    safetensors.numpy.save_file(arrays, root / "model.safetensors")
    np.savez(root / "whole.npz", **arrays)
    return root


def compare(parity, baseline, candidate):
    return parity("compare-checkpoints", baseline, candidate, "--json", "-")


def test_any_sharding_agrees_with_any_other_and_with_one_file(saves, parity):
    assert len(read(saves / "3/tp").tensors["2.weight"].pieces) == 3
    for baseline, candidate in itertools.combinations(SHARDED + SINGLE, 2):
        run = compare(parity, saves / baseline, saves / candidate)

        assert (run.code, len(run.json["checks"][0]["tensors"])) == (0, 4), (baseline, candidate)


@pytest.mark.parametrize("ranks", "23")
def test_sharded_optimizer_state_equals_the_gathered_one(ranks, saves):
    found = content(read(saves / ranks / "trained"))

    assert found == content(read(saves / ranks / "trained.pt"))
    assert {"step", "optimizer.state.0.exp_avg", "optimizer.param_groups.0.lr"} < found.keys()


def test_saved_dtensors_give_the_ranks_own_shard(saves):
    found = read(saves / "2/rank1.pt")

    whole = torch.load(saves / "2/whole.pt")["0.weight"].numpy()
    assert np.array_equal(as_array(found.tensors["0.weight"]), whole[4:])
    assert found.values["0.weight.global_shape"] == "[7, 5]"
    assert "one rank's shards" in found.notes[0]


def copied(saves, name, tmp_path):
    copy = shutil.copytree if (saves / name).is_dir() else shutil.copy
    return Path(copy(saves / name, tmp_path / "copy"))


def flip_lowest_bit(path, value):
    """Found by its bytes, so that the readers have no say in where the fault is planted."""
    files = list(path.glob("*.distcp")) or [path]
    [file] = [file for file in files if value.tobytes() in file.read_bytes()]
    flipped = (value.view(np.uint32) ^ np.uint32(1)).tobytes()
    file.write_bytes(file.read_bytes().replace(value.tobytes(), flipped))


@pytest.mark.parametrize("stored", SHARDED + SINGLE)
@pytest.mark.parametrize(("name", "index"), [("0.weight", (6, 1)), ("2.weight", (1, 5))])
def test_a_flipped_bit_fails_with_its_name_and_global_index(
    stored, name, index, saves, tmp_path, parity
):
    candidate = copied(saves, stored, tmp_path)
    flip_lowest_bit(candidate, np.load(saves / "whole.npz")[name][index])

    run = compare(parity, saves / "2/tp", candidate)

    [finding] = run.json["checks"][0]["findings"]
    assert (run.code, finding["name"]) == (1, name)
    assert str(list(index)) in str(finding)


def test_a_missing_shard_is_blocked_and_the_rest_is_still_judged(saves, tmp_path, parity):
    candidate = copied(saves, "3/fsdp", tmp_path)
    (candidate / "__2_0.distcp").unlink()

    run = compare(parity, saves / "whole.npz", candidate)

    assert run.code == 3
    assert "__2_0.distcp" in run.out
    flip_lowest_bit(candidate, np.load(saves / "whole.npz")["2.weight"][0, 0])
    assert compare(parity, saves / "whole.npz", candidate).code == 1


@pytest.mark.parametrize("kept", [(0, 1), (0, 1, 1), (0, 1, 2, 2)])
def test_chunks_that_do_not_tile_are_blocked(kept, saves, tmp_path, parity):
    candidate = copied(saves, "3/fsdp", tmp_path)
    metadata = pickle.loads((candidate / ".metadata").read_bytes())
    weight = metadata.state_dict_metadata["0.weight"]
    weight.chunks = [weight.chunks[number] for number in kept]
    (candidate / ".metadata").write_bytes(pickle.dumps(metadata))

    run = compare(parity, saves / "whole.npz", candidate)

    assert run.code == 3
    assert "the chunks of '0.weight' do not tile" in run.out
