"""Real ranks over gloo, each layout against one process."""

import json
import subprocess
import sys

import pytest

import parity_cli
from examples.gpt import make_model
from examples.layouts import Layout
from examples.train import train
from tests.command import ROOT
from tests.recorder.runs import (
    FP32,
    SETTINGS,
    STEPS,
    assert_passes,
    first_place,
    metrics,
    probes,
    rows,
    unjudged,
)

TARGET = "blocks.1.up.weight"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    subprocess.run([sys.executable, "-m", "tests.recorder.ranks", folder], cwd=ROOT, check=True)
    train(folder / "one", Layout(make_model(SETTINGS)), SETTINGS, steps=STEPS)
    return folder


def judged(check, stage):
    return {row.name for row in check.tensors if row.probe == stage and row.verdict == "PASS"}


@pytest.mark.parametrize(
    "layout",
    [
        "ddp",
        "ddp_accumulated",
        "fsdp2",
        "fsdp3",
        "fsdp_checkpointed",
        "hsdp",
        "by_hand",
        "fsdp1",
        "fsdp1_original",
        "context",
        "context_zigzag_parts",
    ],
)
def test_data_parallel_layouts_pass_on_every_probe_but_one(runs, layout):
    check = assert_passes(runs / "one", runs / layout, policy=FP32)

    # The gradient of the position embeddings is a sum over each rank's own samples.
    assert unjudged(check) == {"positions"}
    names = [{(r["stage"], r["name"]) for r in rows(runs / side)} for side in ("one", layout)]
    assert names[0] == names[1]


@pytest.mark.parametrize("layout", ["tp", "fsdp_tp", "sequence"])
def test_tensor_parallel_passes_with_the_outputs_that_are_cut(runs, layout):
    check = assert_passes(runs / "one", runs / layout, policy=FP32)

    assert TARGET in judged(check, "update")
    assert unjudged(check) <= {"positions"}
    for stage in ("activation", "activation_grad"):
        assert {"blocks.1", "blocks.1.up", "blocks.1.gelu", "head"} <= judged(check, stage)


def test_a_wrong_block_output_on_one_ranks_positions_fails_there(runs):
    check = probes(runs / "one", runs / "sequence_fault", policy=FP32)

    assert first_place(check) == (1, "forward", "blocks.1")


def test_gradients_that_stay_on_their_context_rank_fail_at_the_values(runs):
    check = probes(runs / "one", runs / "context_fault", policy=FP32)

    assert first_place(check) == (1, "backward", "blocks.1.attention.value")


def test_a_replaced_dtensor_is_recorded_and_not_its_predecessor(runs):
    check = probes(runs / "one", runs / "fsdp_replaced", policy=FP32)

    assert (3, "optimizer", TARGET) in {(f.step, f.stage, f.name) for f in check.findings}


def test_pipeline_passes_with_the_activations_of_both_stages(runs):
    check = assert_passes(runs / "one", runs / "pipeline", policy=FP32)

    for stage in ("activation", "activation_grad"):
        assert {"tokens", "blocks.0.up", "blocks.1.up", "head"} <= judged(check, stage)
    assert any("divided by 3" in note for note in check.notes)
    orders = [
        [row["name"] for row in rows(runs / side, step=1, stage="main_grad_before_clip")]
        for side in ("one", "pipeline")
    ]
    assert orders[0] == orders[1]


@pytest.mark.parametrize(
    "layout", ["ddp", "fsdp3", "hsdp", "tp", "fsdp_tp", "pipeline", "fsdp1", "context_zigzag_parts"]
)
def test_initial_weights_and_inputs_are_exactly_equal_in_every_layout(runs, layout):
    def identity(run):
        weights = rows(run, step=1, stage="model_before")
        inputs = [row["global_input_sha256"] for row in metrics(run)]
        return {row["name"]: (row["checksum"], row.get("values")) for row in weights}, inputs

    assert identity(runs / layout) == identity(runs / "one")


@pytest.mark.parametrize(
    ("fault", "stage", "code"),
    [
        ("sign_flip", "backward", "out_of_tolerance"),
        ("pipeline_flip", "backward", "out_of_tolerance"),
        ("fsdp1_flip", "backward", "out_of_tolerance"),
        ("swapped_shards", "backward", "out_of_tolerance"),
        ("no_all_reduce", "reduction", "replicas_differ"),
    ],
)
def test_a_fault_fails_at_its_step_stage_and_name(runs, fault, stage, code):
    report = parity_cli.compare(runs / "one", runs / fault, policy=FP32)

    check = report.check("probes")
    assert (report.verdict, check.findings[0].code) == ("FAIL", code)
    assert first_place(check) == (2, stage, TARGET)


def test_gradients_summed_over_ranks_fail_with_the_number_of_ranks_as_slope(runs):
    first = probes(runs / "one", runs / "summed", policy=FP32).findings[0]

    assert (first.step, first.probe) == (1, "main_grad_before_clip")
    assert first.data["slope"] == pytest.approx(2, rel=1e-5)


def test_a_control_changes_the_same_weights_in_any_layout(runs, tmp_path):
    train(tmp_path, Layout(make_model(SETTINGS)), SETTINGS, steps=1, control=1)

    def checksums(run):
        return [row["checksum"] for row in rows(run, step=1, stage="model_before")]

    assert checksums(runs / "control") == checksums(tmp_path) != checksums(runs / "one")
    assert checksums(runs / "fsdp1_control") == checksums(tmp_path)


def test_shards_cut_by_hand_are_neither_joined_nor_taken_for_replicas(runs):
    found = {row["name"]: row for row in rows(runs / "plain_shards", stage="update")}
    check = probes(runs / "one", runs / "plain_shards", policy=FP32)

    for name in ("blocks.0.up.weight", "blocks.0.up.bias"):
        assert found[name]["indexing"] == "shards:2"
        assert name not in {finding.name for finding in check.findings}
    assert "indexing" not in found[TARGET]


def test_the_layout_is_recorded(runs):
    config = json.loads((runs / "fsdp_tp/config.json").read_text())

    assert config["parallel_layout"] == {
        "world_size": 4,
        "data_parallel_size": 2,
        "mesh": {"data": 2, "model": 2},
        "micro_batches": 1,
    }
    assert parity_cli.compare_configs(runs / "one", runs / "fsdp_tp").topology == "cross"


def test_every_rank_trains_the_same_when_recorded_and_hears_of_a_refusal(runs):
    reports = [(runs / f"rank{rank}.txt").read_text() for rank in range(4)]

    assert reports == ["refused, identical=True"] * 4
    assert metrics(runs / "world")[0]["rank_number"] == 1.5
    assert rows(runs / "world", name="head.weight", stage="update")[0]["l2"] > 0


def test_checkpoint_layouts_are_compared(runs):
    report = parity_cli.compare_checkpoints(runs / "world", runs / "world", resume=True)

    assert (report.verdict, report.checks[0].compared > 100) == ("PASS", True)


def test_the_example_runs_under_torchrun(runs, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launch += [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    example = ["-m", "examples.train", tmp_path, "--layout", "fsdp", "--steps", str(STEPS)]
    subprocess.run([*launch, *example], cwd=ROOT, check=True)

    assert_passes(runs / "fsdp2", tmp_path)
