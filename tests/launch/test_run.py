"""`parity run` on an unedited script."""

import pytest

import parity_cli
from tests.launch.commands import LOOP, SHAPES, codes, place, unchecked


def recordings(folder):
    return {file.parent.name for file in folder.glob("*/recording.json")}


def test_equal_runs_pass_after_two_runs_whatever_else_the_script_does(trial, tmp_path):
    report = trial("", "evaluate average", out=tmp_path)

    assert report.verdict == "PASS"
    assert report.check("curves").compared == 3
    assert any("EMA" in name for name in unchecked(report))
    assert recordings(tmp_path) == {"baseline", "candidate"}


@pytest.mark.parametrize("change", ["eager --micro 4", "own-clip", "compile", "compile-step"])
def test_a_benign_change_passes(trial, change):
    report = trial("", change)

    assert report.verdict == "PASS", report.findings
    assert report.check("probes").compared > 50


@pytest.mark.parametrize(
    ("fault", "where"),
    [
        ("eager --scale 1.01", (1, "forward", "layers.1")),
        ("--micro 2 undivided", (1, "loss", "loss")),
        ("--micro 2 flip", (2, "backward", "head.weight")),
        ("keeps-mask counts", (1, "start", "layers.0.mask")),
        ("no-clip", (1, "clip", "embed.weight")),
    ],
)
def test_a_fault_fails_at_its_place(trial, fault, where):
    assert place(trial("", fault)) == ("FAIL", *where)


@pytest.mark.parametrize(
    ("candidate", "options", "verdict"),
    [
        ("eager", {"rtol": 1e-3, "atol": 1e-5}, "PASS"),
        ("eager", {"rtol": 1e-12}, "FAIL"),
        ("--lr 0.02", {}, "FAIL"),
        ("--scale 100", {}, "FAIL"),
    ],
)
def test_a_tolerance_or_a_gross_difference_needs_no_controls(
    trial, tmp_path, candidate, options, verdict
):
    assert trial("", candidate, out=tmp_path, **options).verdict == verdict
    assert recordings(tmp_path) == {"baseline", "candidate"}


def test_rtol_alone_says_that_small_elements_need_atol(trial):
    report = trial("", "--micro 2", rtol=1e-6)

    assert "near-zero elements need --atol" in report.check("probes").findings[0].details["note"]


@pytest.mark.parametrize("precision", ["bf16", "cast"])
def test_the_float32_step_finds_what_bfloat16_noise_hides(trial, precision):
    sound, faulty = (
        trial(precision, f"{precision} eager"),
        trial(precision, f"{precision} eager --scale 1.002"),
    )

    assert [check.verdict for check in sound.checks] == ["PASS"] * 3
    assert place(faulty) == ("FAIL", 1, "forward", "layers.1")
    assert (faulty.check("probes").verdict, faulty.check("float32").verdict) == ("PASS", "FAIL")
    assert not [note for check in sound.checks for note in check.notes if "spread" in note]


def test_float32_finds_a_small_fault_that_starts_late(trial):
    report = trial("bf16", "bf16 eager slips")

    assert place(report) == ("FAIL", 3, "backward", "head.weight")
    assert (report.check("probes").verdict, report.check("float32").verdict) == ("PASS", "FAIL")


def test_the_first_step_in_float32_counts_where_later_ones_cannot_be_had(trial):
    report = trial("cast", "cast needs-16-bits eager")

    assert report.check("float32").verdict == "PASS"
    assert "exit code 1" in unchecked(report)["later steps in float32"]


def test_a_norm_in_channels_last_passes(forked, tmp_path):
    command = f"{SHAPES} convolutions large"
    report = parity_cli.run(command, f"{command} channels-last", out=tmp_path, max_steps=1)

    assert report.verdict == "PASS", report.findings
    assert "torch's float32 norm for channels_last" in unchecked(report)


def test_a_max_pools_ties_pass_and_a_fault_of_16_bits_alone_does_not(forked, tmp_path):
    command = f"{SHAPES} convolutions"
    sound, faulty = (
        parity_cli.run(command, f"{command} {change}", out=tmp_path, reuse=True)
        for change in ("bf16", "bf16 wrong-in-16-bits")
    )

    assert sound.verdict == "PASS", sound.findings
    assert any("kink" in reason for reason in unchecked(sound).values())
    assert (faulty.verdict, faulty.check("float32").verdict) == ("FAIL", "PASS")
    assert "7.weight" in [found.name for found in faulty.findings]


def test_a_change_of_precision_is_allowed_for_and_said(trial, tmp_path):
    report = trial("", "bf16", out=tmp_path, max_steps=1)

    assert (report.verdict, report.check("float32").verdict) == ("PASS", "PASS")
    assert "only the candidate computes in bfloat16" in unchecked(report)["precision"]


def test_a_stray_cast_fails_unless_it_is_allowed(trial, tmp_path):
    stray = trial("", "stray-cast")
    allowed = trial("", "stray-cast", allow_cast=True, out=tmp_path, max_steps=1)

    assert place(stray) == ("FAIL", 1, "forward", "layers.0")
    assert any("16 bits only in layers.0, layers.1" in note for note in stray.notes)
    assert (allowed.verdict, "precision" in unchecked(allowed)) == ("PASS", True)


def test_a_constant_buffer_of_one_run_is_left_to_the_outputs(trial):
    report = trial("", "eager keeps-mask")

    assert report.verdict == "PASS"
    assert "never change" in unchecked(report)["layers.0.mask, layers.1.mask"]


def test_a_kernel_that_insists_on_16_bits_leaves_float32_unchecked(trial):
    report = trial("bf16", "bf16 eager insists")

    assert report.verdict == "PASS"
    assert "still computes in 16 bits" in unchecked(report)["the steps in float32"]


def test_dropout_is_turned_off_where_masks_come_first_and_its_rates_still_count(trial):
    sound = trial("--dropout 0.1", "--dropout 0.1 --micro 2 eager")
    other_rate = trial("--dropout 0.1", "--dropout 0.2 --micro 2")
    forgotten = trial("--dropout 0.1", "--dropout 0.1 --micro 2 evaluate stays-in-eval")

    assert sound.verdict == "PASS"
    assert "turned off" in unchecked(sound)["dropout masks"]
    assert place(other_rate) == ("FAIL", 1, "forward", "dropout")
    assert place(forgotten) == ("FAIL", 2, "forward", "dropout")


def test_batches_that_differ_only_through_dropouts_draws_are_recorded_again(trial):
    assert trial("sampled --dropout 0.1", "sampled --dropout 0.1 --micro 2").verdict == "PASS"


def test_a_numpy_generator_without_a_seed_is_seeded_alike(trial):
    assert trial("unseeded", "unseeded").verdict == "PASS"


@pytest.mark.parametrize(
    ("change", "verdict", "options"),
    [
        ("drops-branch compile --dropout 0.1", "PASS", {}),
        ("drops-branch compile-step --dropout 0.2", "FAIL", {}),
        ("drops-x compile --dropout 0.1", "FAIL", {"no_dropout": True}),
        ("drops-x --dropout 0.1", "FAIL", {"no_dropout": True}),
    ],
)
def test_a_dropouts_rate_and_place_are_seen_even_in_compiled_code(trial, change, verdict, options):
    report = trial("drops-branch --dropout 0.1", f"{change} --micro 2", max_steps=2, **options)

    assert report.verdict == verdict, report.findings
    assert verdict == "PASS" or report.first_divergence.step == 1


def test_equal_masks_keep_dropout_on_and_dropout_in_one_run_fails(trial):
    assert place(trial("--dropout 0.1", "--dropout 0.1 flip"))[:2] == ("FAIL", 2)
    assert place(trial("", "--dropout 0.1")) == ("FAIL", 1, "forward", "drop")


def test_other_starts_fail_and_same_start_settles_it(trial, tmp_path):
    apart = trial("", "other-start")
    together = trial("", "other-start", same_start=True, out=tmp_path)

    assert place(apart)[:3] == ("FAIL", 1, "start")
    assert "--same-start" in apart.first_divergence.record_next
    assert together.verdict == "PASS"
    assert "initialisation" in unchecked(together)


def test_other_batches_name_the_field_and_can_be_left_to_the_numbers(trial):
    shifted = trial("", "unshifted")

    assert shifted.verdict == "BLOCKED"
    assert shifted.first_divergence.message.endswith("first in labels")
    assert trial("", "padded").verdict == "BLOCKED"
    assert trial("", "padded", assume_same_inputs=True).verdict == "PASS"
    assert trial("", "unshifted", assume_same_inputs=True).verdict == "FAIL"


@pytest.mark.parametrize(
    ("candidate", "code", "output"),
    [
        ("crash", "command_failed", "out of [luck]"),
        ("--steps 2", "ended_early", "loss "),
        ("--steps 0", "never_trained", "none"),
    ],
)
def test_a_command_that_does_not_train_through_is_blocked(trial, candidate, code, output):
    report = trial("", candidate)

    assert (report.verdict, codes(report)) == ("BLOCKED", {code})
    assert output in report.findings[0].details["output"]


def test_a_hang_is_blocked(trial):
    trial("", "")

    assert codes(trial("", "hang", timeout=1)) == {"timed_out"}


def test_steps_that_all_overflowed_prove_nothing(trial):
    assert codes(trial("fp16 overflow", "fp16 overflow", max_steps=1)) == {"never_trained"}


def test_only_reuse_reuses_and_only_for_the_same_command(forked, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def reused(baseline, **options):
        lines = []
        assert parity_cli.run(baseline, LOOP, max_steps=1, announce=lines.append, **options)
        return any(line.startswith("reusing") for line in lines)

    assert [reused(LOOP), reused(LOOP, reuse=True)] == [False, True]
    (folder,) = (tmp_path / ".parity").glob("2*")
    assert not reused(LOOP, out=folder)
    assert not reused(f"{LOOP} evaluate", out=folder, reuse=True)


def test_a_script_with_its_own_recorder_is_redirected(forked, tmp_path):
    command = f"{SHAPES} own_recorder {tmp_path / 'own'}"

    assert parity_cli.run(command, command, out=tmp_path / "out", max_steps=2).verdict == "PASS"
    assert not (tmp_path / "own").exists()


def test_the_command_reports_as_the_others_do(forked, parity, tmp_path):
    done = parity("run", LOOP, f"{LOOP} crash", "--out", tmp_path / "a")
    as_json = parity("run", LOOP, LOOP, "--max-steps", 1, "--out", tmp_path / "a", "--json", "-")

    assert done.code == 3
    assert "out of [luck]\n" in done.out
    assert "parity: found " in done.err
    assert (as_json.code, as_json.json["verdict"]) == (0, "PASS")
    assert parity("run", LOOP, LOOP, "--out", tmp_path).code == 2  # it holds other files
    assert parity("run", LOOP, LOOP, "--max-steps", 0).code == 2
