"""A quick part of the fault benchmark: real training, judged with three controls."""

import pytest
import torch

import parity_cli
from benchmarks.faults import scorecard
from benchmarks.faults.models import ARCHITECTURES
from benchmarks.faults.runs import Runs
from benchmarks.faults.scoring import RULES, score_runs
from benchmarks.faults.setting import PRECISIONS, Setting
from benchmarks.faults.training import Trainer
from benchmarks.faults.variants import VARIANTS
from parity_cli.capture import record_ops

BENIGN = ["rounded_weights", "several_changes"]
MODULE_FAULTS = ["wrong_activation", "transposed_gradient", "corrupt_row"]
OTHER_FAULTS = ["smoothed_labels", "summed_gradients", "early_schedule", "lost_moments"]


def scores_of(root, setting, evidence, names):
    scores = score_runs(Runs(root, setting, evidence), [VARIANTS[name] for name in names])
    return list(scores)


def own(scores):
    return {score.variant.name: score for score in scores if score.rule in RULES.values()}


@pytest.mark.parametrize("precision", PRECISIONS)
def test_plain_files_tell_faults_from_noise(tmp_path, precision):
    faults = [*MODULE_FAULTS, *OTHER_FAULTS]

    scores = scores_of(tmp_path, Setting("gpt", precision, 0, steps=8), "files", BENIGN + faults)

    assert [name for name, score in own(scores).items() if score.alarm] == faults
    assert all(own(scores)[name].right_module for name in MODULE_FAULTS)
    assert f"| {precision} | parity, plain files | 7/7 (100%) | 0/2 (0%) |" in scorecard.table(
        scores
    )


@pytest.mark.parametrize("precision", PRECISIONS)
def test_recorded_runs_tell_faults_from_noise_and_show_their_step(tmp_path, precision):
    faults = ["wrong_activation", "no_clipping", "wrong_beta", "frozen_weight", "lost_moments"]
    setting = Setting("convnet", precision, 0, steps=7)

    scores = own(scores_of(tmp_path, setting, "recorder", BENIGN + faults))

    assert [name for name, score in scores.items() if score.alarm] == faults
    assert all(scores[name].right_step for name in faults)


def test_op_traces_take_limits_from_controls(tmp_path):
    setting = Setting("convnet", "fp32", 0)

    def trace(name, control=None, eps=1e-5):
        trainer = Trainer(setting)
        trainer.site("norm").eps = eps
        if control:
            trainer.perturb(control)
        images, _ = trainer.batch(1)
        with torch.no_grad(), record_ops(tmp_path / name, trainer.model):
            trainer.model(images)
        return tmp_path / name

    baseline, controls = trace("baseline"), [trace(f"control{n}", n) for n in (1, 2, 3)]
    benign = parity_cli.compare_ops(baseline, trace("benign", 4), control=controls)
    faulty = parity_cli.compare_ops(baseline, trace("faulty", 4, eps=1e-2), control=controls)

    assert (benign.verdict, faulty.verdict) == ("PASS", "FAIL")
    assert faulty.first_divergence.name.startswith("blocks.0.norm")
    biased = [trace(f"biased{n}", n, eps=1e-3) for n in (1, 2, 3)]
    shared = parity_cli.compare_ops(baseline, trace("shared", 4, eps=1e-3), control=biased)
    assert (shared.verdict, shared.first_divergence.name) == ("FAIL", faulty.first_divergence.name)


def test_recorded_controls_that_share_the_fault_do_not_hide_it(tmp_path):
    runs = Runs(tmp_path, Setting("convnet", "fp32", 0, steps=3), "recorder")
    faulty = VARIANTS["wrong_norm_epsilon"].trainer
    candidate, *controls = (runs.train(f"faulty{n}", faulty, control=n) for n in (4, 1, 2, 3))

    report = parity_cli.compare_probes(runs.baseline(), candidate, control=controls)

    assert (report.verdict, report.first_divergence.step) == ("FAIL", 1)
    assert report.first_divergence.name.startswith("blocks.0.norm")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_setting_has_enough_variants_over_every_stage(architecture):
    for precision in PRECISIONS:
        fitting = [v for v in VARIANTS.values() if v.fits(Setting(architecture, precision, 0))]
        groups = [variant.group for variant in fitting]

        assert groups.count("benign") >= 12
        assert len(groups) - groups.count("benign") >= 25
        assert len(set(groups)) == 10
