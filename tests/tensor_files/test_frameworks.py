"""Checkpoints that DeepSpeed, Megatron, DCP, Orbax and Flax wrote: `fixtures/frameworks`."""

import argparse
import pickle
import shutil
import struct
import sys
import tarfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

from fixtures.frameworks.make import HERE, WORLDS, unpack
from parity_cli import compare, compare_checkpoints
from parity_cli.numerics.loading import load
from parity_cli.readers.tensors.frameworks import megatron_buffers
from tests.tensor_files.frameworks import assert_holds_its_truth
from tests.tensor_files.loading import as_array, read
from tests.tensor_files.servers import web_server


def cases_of(framework):
    with tarfile.open(HERE / f"{framework}.tar.xz") as archive:
        return [name for name in archive.getnames() if "/" not in name]


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frameworks")
    for framework in WORLDS:
        unpack(framework, folder)
    return folder


@pytest.fixture
def copy(cases, tmp_path):
    return lambda name, to="copy": shutil.copytree(cases / name / "ckpt", tmp_path / to)


def found(report):
    return {(finding.verdict, finding.code, finding.name) for finding in report.findings}


def left_out(report):
    return str([item for check in report.checks for item in check.not_checked])


def one(folder, pattern):
    return min(folder.rglob(pattern))


def change_last_byte_but_one(tensor):
    """Of the tensor's last element, in the file that holds it."""
    piece = max(tensor.pieces, key=lambda piece: tuple(np.add(piece.corner, piece.shape)))
    with piece.source.path.open("r+b") as file:
        file.seek(piece.offset + piece.length - 2)
        changed = file.read(1)[0] ^ 0x40
        file.seek(-1, 1)
        file.write(bytes([changed]))


def replace_bytes(file, old, new):
    assert old in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(old, new))


@pytest.mark.parametrize("name", [name for framework in WORLDS for name in cases_of(framework)])
def test_a_checkpoint_holds_its_weights_and_moments(cases, name):
    assert_holds_its_truth(cases / name)
    sides = cases / name / "weights.safetensors", cases / name / "ckpt"
    report = compare_checkpoints(*sides, weights_only=True, atol=1e-6)
    assert (report.verdict, found(report)) == ("PASS", set())


@pytest.mark.parametrize(
    "pair",
    [
        "zero1-dp2 zero2-dp3",
        "zero2-reordered-dp2 zero3-dp3",
        "zero3-tied-dp3 zero1-tied-dp2",
        "zero2-bf16-dp2 zero3-bf16-dp2",
        "dense-tp1-whole dense-tp2-whole",
        "dense-tp1-flat dense-tp2pp2-flat",
        "dense-dp4-flat dense-tp2pp2-ranks",
        "dense-tp2-ranks dense-tp1-whole",
        "dense-tp1-plain dense-tp2-plain",
        "tied-tp1-whole tied-pp2-flat",
        "moe-tp1-whole moe-tp2ep2-flat",
        "moe-ep2-whole moe-ep2-ranks",
        "moe-ep2-plain moe-tp2ep2-plain",
        "hf-rows hf-columns",
        "hf-consolidated hf-columns",
        "orbax orbax-zarr3",
        "orbax-manager orbax-files",
        "orbax flax-chunked",
    ],
)
def test_all_state_agrees_across_layouts(cases, pair):
    report = compare_checkpoints(*(cases / name / "ckpt" for name in pair.split()), atol=1e-5)
    assert (report.verdict, found(report)) == ("PASS", set())


@pytest.mark.parametrize(
    ("baseline", "candidate", "name"),
    [
        ("zero3-dp2", "zero2-dp3", "conv.weight"),
        ("zero2-dp2", "zero3-dp3", "optimizer.state.out.weight.exp_avg"),
        ("zero2-tied-dp2", "zero3-tied-dp3", "mix.weight"),
        ("zero2-bf16-dp2", "zero2-bf16-dp2", "mix.bias (training copy)"),
        ("dense-tp1-flat", "dense-tp2pp2-flat", "optimizer.state.output_layer.weight.exp_avg"),
        ("dense-tp1-whole", "dense-tp2pp2-ranks", "decoder.layers.1.mlp.linear_fc1.weight"),
        ("dense-tp2-flat", "dense-tp2-flat", "output_layer.weight (padding)"),
        (
            "moe-tp1-whole",
            "moe-ep2-flat",
            "decoder.layers.0.mlp.experts.local_experts.3.linear_fc2.weight",
        ),
        ("hf-rows", "hf-columns", "conv.weight"),
        ("orbax", "flax-chunked", "params.layers_0.embedding"),
    ],
)
def test_one_changed_element_fails_under_its_name(cases, copy, baseline, candidate, name):
    changed = copy(candidate)
    tensor = read(changed).tensors[name]
    change_last_byte_but_one(tensor)
    report = compare_checkpoints(cases / baseline / "ckpt", changed, atol=1e-5)
    assert found(report) == {("FAIL", "out_of_tolerance", name)}
    assert tuple(report.findings[0].data["index"]) == tuple(size - 1 for size in tensor.shape)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("zero3-dp3", "shift"),
        ("dense-tp2-plain", "decoder.final_layernorm.weight"),
        ("tied-pp2-plain", "embedding.word_embeddings.weight"),
        ("moe-ep2-plain", "decoder.layers.1.mlp.router.weight"),
    ],
)
@pytest.mark.parametrize("weights_only", [False, True])
def test_replicas_that_differ_fail_whatever_the_limit(copy, case, name, weights_only):
    changed = copy(case)
    replica = [r for r in read(changed).state.replicas if r.name == name][-1]
    change_last_byte_but_one(replica.copy)
    report = compare_checkpoints(changed, changed, atol=100, weights_only=weights_only)
    assert found(report) == {("FAIL", "ranks_disagree", name)}
    assert report.findings[0].file == replica.file


@pytest.mark.parametrize(
    ("case", "lost"),
    [
        ("zero2-dp3", "*rank_2_*optim*"),
        ("zero2-dp3", "*optim*"),
        ("zero3-dp3", "*rank_2_*"),
        ("zero3-dp3", "*rank_1_*model*"),
        ("zero1-dp2", "*model*"),
        ("zero1-dp2", "global_step2"),
        ("dense-tp2-plain", "mp_rank_01"),
        ("dense-tp2pp2-ranks", "mp_rank_*_001"),
        ("dense-tp2-ranks", "distrib_optim.pt"),
        ("moe-ep2-plain", "mp_rank_00_001"),
        ("dense-tp2-flat", "__1_*"),
        ("dense-tp2-flat", "common.pt"),
        ("dense-tp2-flat", "[._]*"),
        ("hf-rows", "shard-00002-*"),
        ("hf-columns", "*-model-00002-*"),
        ("orbax", "ocdbt.process_0"),
        ("orbax", "_METADATA"),
        ("orbax-files", "0.1"),
        ("orbax-items", "state"),
    ],
)
def test_a_loss_on_both_sides_is_blocked(copy, case, lost):
    folder = copy(case)
    for path in list(folder.rglob(lost)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    for weights_only in (False, True):
        assert compare_checkpoints(folder, folder, weights_only=weights_only).verdict == "BLOCKED"


def test_a_lost_last_shard_is_told_by_the_other_side_or_else_said_to_be_unknown(cases, copy):
    folder = copy("hf-rows")
    one(folder, "shard-00003-*").unlink()
    report = compare_checkpoints(cases / "hf-rows/weights.safetensors", folder)
    assert report.verdict == "BLOCKED" and "trim" not in str(report.findings)
    assert "may have lost the last" in left_out(compare_checkpoints(folder, folder))


def test_no_trim_is_advised_for_a_lone_shard(cases):
    shard = one(cases / "hf-rows/ckpt", "shard-*")
    report = compare_checkpoints(cases / "hf-rows/weights.safetensors", shard)
    assert report.verdict == "FAIL" and "trim" not in str(report.findings)


def test_placeholders_are_no_weights(cases, tmp_path):
    file = one(cases / "zero3-dp2/ckpt", "*model_states.pt")
    torch.save({"fc.weight": torch.empty(0), "steps": torch.ones(1)}, tmp_path / "model.bin")
    for lone in (file, tmp_path / "model.bin"):
        assert {finding.code for finding in compare_checkpoints(lone, lone).findings} == {
            "placeholder"
        }


def test_generators_are_judged_only_under_the_same_layout(cases, copy):
    changed = copy("dense-tp2-whole")
    tensors = read(changed).tensors
    change_last_byte_but_one(tensors[name := max(n for n in tensors if n.startswith("rng_state"))])
    same = compare_checkpoints(cases / "dense-tp2-whole/ckpt", changed)
    assert found(same) == {("FAIL", "out_of_tolerance", name)}
    other = compare_checkpoints(cases / "dense-tp1-whole/ckpt", changed, atol=1e-6)
    assert other.verdict == "PASS" and "rng_state" in left_out(other)


@pytest.mark.filterwarnings("ignore")
def test_a_rank_s_counter_is_judged_only_under_the_same_layout(tmp_path):
    for name, tokens in (("a", 8), ("b", 4)):
        state = {"w": torch.ones(2), "train_state": {"ntokens_seen": tokens, "step": 1}}
        dcp.save(state, checkpoint_id=tmp_path / name, no_dist=True)
    sides = tmp_path / "a", tmp_path / "b"
    assert {name for *_, name in found(compare_checkpoints(*sides))} == {"train_state.ntokens_seen"}
    assert compare_checkpoints(*sides, topology="cross").verdict == "PASS"


def test_settings_that_change_the_mathematics_fail_under_any_limit(cases, copy):
    changed = copy("dense-tp2-whole")
    replace_bytes(one(changed, "common.pt"), b"runs/dense", b"moved/away")
    assert compare_checkpoints(cases / "dense-tp2-whole/ckpt", changed).verdict == "PASS"
    replace_bytes(one(changed, "common.pt"), struct.pack(">d", 0.01), struct.pack(">d", 0.02))
    sides = cases / "dense-tp1-whole/ckpt", changed
    assert ("FAIL", "config_differs", "args.lr") in found(compare_checkpoints(*sides, atol=1))
    assert compare_checkpoints(*sides, atol=1e-6, weights_only=True).verdict == "PASS"


def test_buffers_of_an_unknown_model_lose_their_gaps_and_pair_only_when_cut_alike(
    cases, monkeypatch
):
    named = read(cases / "dense-dp4-flat/ckpt")
    monkeypatch.setattr(megatron_buffers, "_PLACES", {})
    flat = read(cases / "dense-dp4-flat/ckpt")
    [masters] = (flat.tensors[name] for name in flat.state.unjoined if name.endswith("param"))
    padding = [name for name in named.tensors if name.endswith("weight (padding)")]
    assert masters.elements == sum(
        named.tensors[n].elements for n in [*named.state.weights, *padding]
    )
    assert np.isfinite(as_array(masters)).all()
    baseline = cases / "dense-tp1-flat/ckpt"
    assert compare_checkpoints(baseline, cases / "dense-dp2-flat/ckpt", atol=1e-6).verdict == "PASS"
    cut_apart = compare_checkpoints(baseline, cases / "dense-tp2-flat/ckpt", atol=1e-6)
    assert found(cut_apart) == {("BLOCKED", "unsupported", None)}


@pytest.mark.parametrize(
    ("rows", "verdict"), [(8, "FAIL"), (9, "PASS"), (16, "PASS"), (17, "FAIL")]
)
def test_a_vocabulary_pairs_at_its_true_or_its_padded_size(cases, tmp_path, rows, verdict):
    weights = load_file(cases / "dense-tp2-whole/weights.safetensors")
    name = "output_layer.weight"
    weights[name] = torch.nn.functional.pad(weights[name], (0, 0, 0, rows - 9)).contiguous()
    save_file(weights, tmp_path / "w.safetensors")
    sides = tmp_path / "w.safetensors", cases / "dense-tp2-whole/ckpt"
    assert compare_checkpoints(*sides, weights_only=True, atol=1e-6).verdict == verdict


def test_a_root_stands_for_the_checkpoint_that_it_names(cases, copy):
    root, single = copy("zero2-dp2"), cases / "zero3-dp3/ckpt/global_step2"
    shutil.copytree(cases / "zero2-tied-dp2/ckpt/global_step2", root / "earlier-step1")
    report = compare(single, root, atol=1e-5)
    assert report.verdict == "PASS" and "earlier-step1" in left_out(report)
    (root / "latest").write_text("earlier-step1\n")
    assert compare(single, root, atol=1e-5).verdict == "FAIL"


@pytest.mark.parametrize("name", ["zero3-dp3", "dense-tp2-plain", "hf-rows", "orbax-zarr3", "flax"])
def test_a_url_and_a_worker_read_the_same(cases, name):
    with web_server(cases / name) as server:
        assert compare_checkpoints(cases / name / "ckpt", f"{server.url}/ckpt/").verdict == "PASS"
    for tensor in read(cases / name / "ckpt").tensors.values():
        assert load(pickle.loads(pickle.dumps(tensor))).tobytes() == as_array(tensor).tobytes()


def test_orbax_without_its_extra_says_what_to_install(cases, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    report = compare(cases / "orbax/ckpt", cases / "orbax/ckpt")
    assert report.verdict == "BLOCKED" and "parity-cli[orbax]" in str(report.findings)


def test_an_array_of_too_many_chunks_is_refused(copy):
    folder = copy("orbax-files")
    replace_bytes(one(folder, "params.layers_0*/.zarray"), b'"shape":[61,', b'"shape":[3100000000,')
    assert read(folder).unreadable["params.layers_0.embedding"].code == "over_limit"


MODEL = {
    "model.embed.weight": torch.ones(2),
    "lm_head.weight": torch.ones(3),
    "scale": torch.ones(1),
}
ADAM = {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": [{"lr": 0.1}]}
STATES = {
    "plain": lambda model: model,
    "nested": lambda model: {"model": model, "optimizer": ADAM, "history": torch.ones(4)},
    "lightning": lambda model: {"state_dict": model, "optimizer_states": [ADAM], "epoch": 2},
    "flat": lambda model: model | {"optimizer": ADAM, "args": argparse.Namespace(lr=1)},
    "average": lambda model: {"model_state_dict": model, "ema": MODEL, "loss": torch.ones(())},
    "masters": lambda model: {"module": {k: v.half() for k, v in MODEL.items()}, "master": model},
}


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("changed", [None, *MODEL])
def test_weights_only_finds_the_whole_model_in_a_training_state(tmp_path, state, changed):
    save_file(MODEL, tmp_path / "a.safetensors")
    model = {name: tensor + (name == changed) for name, tensor in MODEL.items()}
    torch.save(STATES[state](model), tmp_path / "b.pt")
    report = compare_checkpoints(tmp_path / "a.safetensors", tmp_path / "b.pt", weights_only=True)
    assert found(report) == ({("FAIL", "out_of_tolerance", changed)} if changed else set())
    assert report.check("checkpoints").compared == 3
    assert ("--weights-only" in left_out(report)) == (state != "plain")


def test_weights_only_keeps_a_second_module_and_needs_some_weights(tmp_path):
    for side, value in (("a", 1.0), ("b", 2.0)):
        (tmp_path / side).mkdir()
        critic = {"fc.weight": torch.tensor([value])}
        torch.save({"model": MODEL, "critic": critic}, tmp_path / side / "model.pt")
        torch.save({"optimizer": ADAM}, tmp_path / side / "optimizer.pt")
    report = compare(tmp_path / "a", tmp_path / "b", weights_only=True)
    assert found(report) == {("FAIL", "out_of_tolerance", "critic.fc.weight")}
    assert "optimizer.pt" in left_out(report)
    states = (tmp_path / side / "optimizer.pt" for side in "ab")
    assert compare_checkpoints(*states, weights_only=True).verdict == "BLOCKED"


@pytest.mark.parametrize(
    ("file", "name"),
    [("model.pt", "opt_model.fc.weight"), ("model.pt", "scaler.mean"), ("value_head.pt", "w")],
)
def test_weights_only_drops_no_part_of_the_model_for_its_name(tmp_path, file, name):
    for side, value in (("a", 1.0), ("b", 2.0)):
        (tmp_path / side).mkdir()
        state = MODEL | {"scaler.weight": torch.ones(1), "optimizer": ADAM}
        torch.save(state, tmp_path / side / "model.pt")
        torch.save(state | {name: torch.tensor([value])}, tmp_path / side / file)
    report = compare_checkpoints(tmp_path / "a", tmp_path / "b", weights_only=True)
    assert found(report) == {("FAIL", "out_of_tolerance", name)}


def test_a_permuted_numpy_array_in_a_pickle(tmp_path):
    array = np.arange(24.0).reshape(2, 3, 4).transpose(1, 2, 0)
    torch.save({"a": array}, tmp_path / "a.pt", pickle_protocol=5)
    np.testing.assert_array_equal(as_array(read(tmp_path / "a.pt").tensors["a"]), array)
