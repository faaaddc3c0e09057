"""Controls that are unfit must never widen a limit."""

import json

import numpy as np
import pytest

import parity_cli
from parity_cli import Verdict
from tests.noise.runs import COARSE, FINE, Study, codes_of, notes_of


def fault(run):
    run.weights["layers.0.weight"] *= 1.001


def unrelated(run):
    random = np.random.default_rng(11)
    run.weights = {name: random.normal(size=v.shape) for name, v in run.weights.items()}
    run.taps = {name: random.normal(size=v.shape) for name, v in run.taps.items()}
    run.curves["loss"] += 0.5 * random.normal(size=len(run.curves["loss"]))


def other_seed(run):
    losses = run.curves["loss"] + 0.02 * np.random.default_rng(12).normal(size=40)
    unrelated(run)
    run.curves["loss"] = losses


def diverged(run):
    run.curves["loss"][30:] = np.nan


def other_schedule(run):
    run.curves["lr"] *= 2


UNFIT = {
    "no spread": {"noise": 0.0},
    "unrelated data would pass": {"change": unrelated},
    "not finite": {"change": diverged},
    "learning rate differs": {"change": other_schedule},
}


@pytest.mark.parametrize("reason", UNFIT)
def test_with_only_unfit_controls_a_difference_is_blocked(tmp_path, reason):
    study = Study(tmp_path, FINE)

    report = study.compare(control=[study.run("unfit", **UNFIT[reason])])

    assert (report.verdict, codes_of(report)) == (Verdict.BLOCKED, {"no_noise"})
    assert reason in notes_of(report)


@pytest.mark.parametrize("reason", [*UNFIT, "times as far"])
def test_an_unfit_control_among_fit_ones_is_left_out(tmp_path, reason):
    study = Study(tmp_path, FINE)
    controls = [*study.controls, study.run("unfit", **UNFIT.get(reason, {"noise": COARSE}))]

    report = study.compare(control=controls)

    assert report.verdict is Verdict.PASS
    assert reason in notes_of(report)
    assert study.compare(fault, control=controls).verdict is Verdict.FAIL


@pytest.mark.parametrize("evidence", ["metrics.jsonl", "model.safetensors", "step1.npz"])
def test_any_one_file_is_enough_to_calibrate_and_to_expose_an_unrelated_control(tmp_path, evidence):
    study = Study(tmp_path, COARSE)
    sides = study.baseline / evidence, study.run() / evidence

    fit = parity_cli.compare(*sides, control=[control / evidence for control in study.controls])
    unfit = parity_cli.compare(*sides, control=study.run("unfit", unrelated) / evidence)

    assert (fit.verdict, unfit.verdict) == (Verdict.PASS, Verdict.BLOCKED)
    assert "unrelated data would pass" in notes_of(unfit)


def test_a_control_on_other_data_is_left_out_by_its_loss_alone(tmp_path):
    def other_data(run):
        run.curves["loss"] += 0.06 * np.random.default_rng(12).choice([-1, 1], size=40)

    study = Study(tmp_path, COARSE)

    report = study.compare(control=study.run("unfit", other_data), skip="tensors")

    assert (report.verdict, codes_of(report)) == (Verdict.BLOCKED, {"no_noise"})


def test_a_copy_of_the_candidate_is_no_control(tmp_path):
    def stretch(run):
        run.weights["layers.0.weight"] *= 1.05

    study = Study(tmp_path, COARSE)
    copy = study.run("copy", stretch)

    alone = study.compare(stretch, control=[copy])
    among_others = study.compare(stretch, control=[*study.controls, copy])

    assert (alone.verdict, among_others.verdict) == (Verdict.BLOCKED, Verdict.FAIL)
    assert "a copy of the candidate" in notes_of(alone)


def test_a_control_with_scaled_gradients_cannot_hide_them(tmp_path):
    def double(run):
        run.taps |= {name: 2 * v for name, v in run.taps.items() if name.startswith("grad/")}

    study = Study(tmp_path, COARSE)

    report = study.compare(double, control=[*study.controls, study.run("unfit", double, seed=4)])

    assert report.verdict is Verdict.FAIL
    assert "4 tensors of its first step" in notes_of(report)


@pytest.mark.parametrize(("seed", "remark"), [(1, "adds nothing"), (2, "the same loss gaps")])
def test_controls_that_part_from_the_baseline_alike_are_called_out(tmp_path, seed, remark):
    def drift(run):
        run.curves["loss"] += 1e-4 * np.arange(1, 41)

    study = Study(tmp_path, FINE)
    alike = [study.run("one", drift, seed=1), study.run("two", drift, seed=seed)]

    assert remark in notes_of(study.compare(control=alike))
    assert "the control" not in notes_of(study.compare())


@pytest.mark.parametrize(("size", "verdict"), [(1e-5, Verdict.PASS), (0.05, Verdict.FAIL)])
def test_a_tensor_that_is_only_noise_cannot_hide_a_visible_error(tmp_path, size, verdict):
    def dust(run):
        run.taps["grad/key.bias"] = 1e-9 + 0.1 * run.moved(np.zeros(64))

    def grow(run):
        run.taps["grad/key.bias"] += size

    assert Study(tmp_path, FINE, dust).compare(grow).verdict is verdict


def test_a_control_of_another_seed_is_called_out_by_its_loss_and_left_out_by_its_weights(tmp_path):
    study = Study(tmp_path, COARSE)
    control = study.run("unfit", other_seed)

    by_loss = study.compare(control=control, only="curves")
    with_weights = study.compare(control=control, skip="tensors")

    assert (by_loss.verdict, with_weights.verdict) == (Verdict.PASS, Verdict.BLOCKED)
    assert "more spread than rounding explains" in notes_of(by_loss)


def test_noisy_gradients_do_not_rule_out_a_control_whose_forward_pass_is_close(tmp_path):
    def scatter(run):
        run.taps["grad/embedding"] = 1 + 100 * run.moved(np.zeros((512, 64)))

    assert Study(tmp_path, COARSE, scatter).compare().verdict is Verdict.PASS


def test_an_equal_candidate_needs_no_usable_control(tmp_path):
    study = Study(tmp_path, 0.0)

    report = study.compare()

    assert report.verdict is Verdict.PASS
    assert "no spread" in notes_of(report)


def test_a_shown_defect_fails_whatever_the_controls(tmp_path):
    assert Study(tmp_path, 0.0).compare(diverged, noise=FINE).verdict is Verdict.FAIL


def write_case_rows(folder, loss, batch):
    folder.mkdir()
    row = {"loss": loss, "grad_norm_pre_clip": 1.5, "grad_norm_post_clip": 1.0, "lr": 0.1}
    rows = [row | {"step": n, "global_input_sha256": f"{n * batch:064x}"} for n in (1, 2, 3)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    return folder


@pytest.mark.parametrize(("batch", "verdict"), [(1, Verdict.PASS), (2, Verdict.BLOCKED)])
def test_a_control_must_have_seen_the_same_inputs(tmp_path, batch, verdict):
    baseline = write_case_rows(tmp_path / "baseline", 2.0, 1)
    candidate = write_case_rows(tmp_path / "candidate", 2.0001, 1)
    control = write_case_rows(tmp_path / "control", 2.00009, batch)

    report = parity_cli.compare_curves(baseline, candidate, control=control)

    assert report.verdict is verdict
    assert ("other inputs" in notes_of(report)) == (verdict is Verdict.BLOCKED)


def test_evidence_that_the_controls_lack_is_blocked(tmp_path):
    study = Study(tmp_path, FINE)
    for control in study.controls:
        (control / "model.safetensors").unlink()

    verdicts = {check.name: check.verdict for check in study.compare().checks}

    assert verdicts == {"curves": "PASS", "checkpoints": "BLOCKED", "tensors": "PASS"}


def test_steps_beyond_the_controls_are_blocked(tmp_path):
    def stop_early(run):
        run.curves["loss"] = run.curves["loss"][:25]

    study = Study(tmp_path, COARSE)
    short = [study.run(f"short{seed}", stop_early, seed=seed) for seed in (1, 2, 3)]

    (finding,) = study.compare(control=short).findings

    assert (finding.verdict, finding.code, finding.step) == (Verdict.BLOCKED, "no_noise", 26)


def test_a_control_is_named_like_the_baseline_whatever_the_candidate_calls_things(tmp_path):
    def rename(run):
        run.weights = {name.replace("layers", "h"): v for name, v in run.weights.items()}
        run.curves["train/nll"] = run.curves.pop("loss")

    options = {"rename": r"^h\.=layers.", "metric": "loss=train/nll"}

    assert Study(tmp_path, COARSE).compare(rename, **options).verdict is Verdict.PASS


def test_the_candidate_cannot_be_its_own_control(tmp_path, parity):
    study = Study(tmp_path, FINE)

    run = parity("compare", study.baseline, study.controls[0], "--control", study.controls[0])

    assert run.code == 2
    assert "both the candidate and a control" in run.err
