"""Recordings made under the real frameworks, each against one process."""

import json
import subprocess
import sys

import pytest

import parity_cli
from tests.command import ROOT
from tests.recorder.runs import FP32, assert_passes, first_place, metrics, probes, rows, unjudged


def runs_under(framework):
    @pytest.fixture(scope="module")
    def runs(tmp_path_factory):
        folder = tmp_path_factory.mktemp(framework)
        command = [sys.executable, "-W", "ignore", "-m", f"integration.recording.under_{framework}"]
        subprocess.run([*command, folder], cwd=ROOT, check=True)
        return folder

    return runs


deepspeed, megatron, torchtitan, trainer = map(
    runs_under, ["deepspeed", "megatron", "torchtitan", "trainer"]
)


def assert_same_run(baseline, candidate):
    check = assert_passes(baseline, candidate, policy=FP32)
    sides = (baseline, candidate)
    names = [[(row["stage"], row["name"]) for row in rows(side, stage="update")] for side in sides]
    assert names[0] == names[1]
    starts = [
        [row["checksum"] for row in rows(side, step=1, stage="model_before")] for side in sides
    ]
    assert starts[0] == starts[1] != []
    return check


def assert_doubled(baseline, candidate, name):
    report = parity_cli.compare(baseline, candidate, policy=FP32)
    check = report.check("probes")
    assert (report.verdict, first_place(check)) == ("FAIL", (2, "backward", name))
    assert check.findings[0].data["slope"] == pytest.approx(2, rel=1e-2)


def assert_close_in_16_bits(baseline, candidate, masters=("main_after_optimizer",)):
    for field in ("grad_norm_pre_clip", "grad_norm_post_clip"):
        ours, theirs = ([row[field] for row in metrics(side)] for side in (baseline, candidate))
        assert theirs == pytest.approx(ours, rel=0.02)
    stages = ["main_grad_before_clip", "main_grad_after_clip", *masters]
    check = probes(baseline, candidate, allow_cast=True)
    assert max(row.rel_l2 for row in check.tensors if row.probe in stages) < 0.05
    assert {row["dtype"] for row in rows(candidate, stage="update")} == {"torch.float32"}


def refusals(folder, name):
    return [file.read_text() for file in folder.glob(f"{name}.rank*.txt")]


def groups(run):
    [optimizer] = json.loads((run / "recording.json").read_text())["optimizers"]
    return [group["params"] for group in optimizer["groups"]]


@pytest.mark.parametrize(
    "name",
    [
        *(f"zero{stage}" for stage in range(4)),
        *("zero2_round_robin", "zero2_offload", "zero3_offload", "zero3_sub_groups"),
    ],
)
def test_deepspeed_records_what_one_process_does(deepspeed, name):
    check = assert_same_run(deepspeed / "one", deepspeed / name)

    assert unjudged(check) == {"positions"}
    assert groups(deepspeed / name) == groups(deepspeed / "one")


@pytest.mark.parametrize("stage", range(4))
def test_deepspeed_fails_at_a_doubled_gradient(deepspeed, stage):
    assert_doubled(deepspeed / "one", deepspeed / f"zero{stage}_fault", "blocks.1.up.weight")


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed_repeats_exactly_given_the_model_and_its_own_optimizer(deepspeed, stage):
    check = assert_passes(deepspeed / f"zero{stage}", deepspeed / f"zero{stage}_again")

    assert check.not_checked == []


@pytest.mark.parametrize("stage", [2, 3])
def test_a_control_reaches_deepspeeds_partitions(deepspeed, stage):
    assert_same_run(deepspeed / "one_control", deepspeed / f"zero{stage}_control")


@pytest.mark.parametrize(
    "name", [*(f"zero{n}_bf16" for n in (1, 2, 3)), "zero2_fp16", "zero3_fp16"]
)
def test_deepspeed_in_16_bits_records_masters_and_unscaled_gradients(deepspeed, name):
    assert_close_in_16_bits(deepspeed / "one", deepspeed / name)


@pytest.mark.parametrize("name", ["zero0_bf16", "zero0_fp16"])
def test_deepspeeds_unfused_optimizer_is_seen_to_take_an_empty_step_first(deepspeed, name):
    assert_close_in_16_bits(deepspeed / "one", deepspeed / name, masters=())

    [state] = rows(deepspeed / name, step=1, stage="optimizer_state", name="norm.bias")
    ours, theirs = (
        rows(deepspeed / side, step=1, stage="update", name="norm.bias")[0]["l2"]
        for side in ("one", name)
    )
    assert state["optimizer_state"]["step"]["values"] == [2]
    assert theirs / ours == pytest.approx(0.1 / 0.19 * 1.999**0.5, rel=0.01)  # Adam's second step


def test_deepspeed_marks_a_step_that_overflowed(deepspeed):
    skipped = [row.get("step_skipped") for row in metrics(deepspeed / "zero2_overflow")]

    assert skipped == [None, True, None]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("without_the_engines_optimizer", "tokens.weight is empty on this rank"),
        ("on_one_rank_alone", "elements of the master weights"),
    ],
)
def test_every_rank_refuses_what_deepspeed_hides(deepspeed, name, reason):
    assert [reason in text for text in refusals(deepspeed, name)] == [True] * 3


@pytest.mark.parametrize(
    ("baseline", "name"),
    [
        *(("one", name) for name in ("tp", "dp", "dp_whole", "dp_late_gather", "pp", "tp_dp")),
        ("one_control", "tp_dp_control"),
        ("one_tied", "pp_tied"),
    ],
)
def test_megatron_records_what_one_process_does(megatron, baseline, name):
    check = assert_same_run(megatron / baseline, megatron / name)

    judged = {row.name for row in check.tensors if row.probe == "activation_grad"}
    assert {"decoder.layers.1", "decoder.layers.1.mlp.linear_fc1", "output_layer"} <= judged


@pytest.mark.parametrize("layout", ["tp", "dp", "pp", "tp_dp"])
def test_megatron_fails_at_a_doubled_gradient(megatron, layout):
    target = "decoder.layers.1.mlp.linear_fc1.weight"

    assert_doubled(megatron / "one", megatron / f"{layout}_fault", target)


def test_megatrons_master_weights_are_recorded_cut_or_whole(megatron):
    assert_close_in_16_bits(megatron / "one_bf16", megatron / "dp_bf16")


def test_megatrons_inner_optimizer_is_refused(megatron):
    assert ["flat buffers" in text for text in refusals(megatron, "inner")] == [True] * 2


def test_torchtitans_blocks_are_judged_under_sequence_parallelism(torchtitan):
    check = assert_same_run(torchtitan / "one", torchtitan / "fsdp_tp")

    [names] = unjudged(check)
    assert names.split(", ") == [f"layers.{layer}.attention.inner_attention" for layer in (0, 1)]
    for stage in ("activation", "activation_grad"):
        assert {"layers.0", "layers.1"} <= {row.name for row in check.tensors if row.probe == stage}


def test_torchtitan_fails_at_a_doubled_gradient(torchtitan):
    target = "layers.1.feed_forward.w1.weight"

    assert_doubled(torchtitan / "one", torchtitan / "fsdp_tp_fault", target)


@pytest.mark.parametrize("name", ["tp", "zero2"])
def test_the_trainer_records_what_one_process_does(trainer, name):
    assert assert_same_run(trainer / "one", trainer / name).not_checked == []
