"""Where the limits lie, given controls of a known noise."""

import numpy as np
import pytest

from parity_cli import Verdict
from parity_cli.model.place import Stage
from parity_cli.model.probes import UPDATE, WEIGHT_AFTER
from parity_cli.noise.limits import tensor_limits
from parity_cli.noise.record import TensorNoise
from parity_cli.terms.noise import NoisePolicy, TensorGap
from tests.noise.runs import COARSE, FINE, STEPS, Study, codes_of, notes_of

WEIGHT = "layers.2.weight"


def blurred(name, by):
    def change(run):
        tensors = run.taps if name in run.taps else run.weights
        tensors[name] += by * np.random.default_rng(5).normal(size=tensors[name].shape)

    return change


@pytest.mark.parametrize("name", [WEIGHT, "grad/layers.1"])
@pytest.mark.parametrize(
    ("noise", "passes", "fails"), [(FINE, 8e-6, 1.3e-5), (COARSE, 1.5e-2, 2.2e-2)]
)
def test_the_limit_follows_the_noise_although_all_is_stored_as_float32(
    tmp_path, name, noise, passes, fails
):
    study = Study(tmp_path, noise)

    assert study.compare(blurred(name, passes)).verdict is Verdict.PASS
    report = study.compare(blurred(name, fails))
    assert [(found.verdict, found.name) for found in report.findings] == [(Verdict.FAIL, name)]


def test_a_pass_states_the_smallest_error_that_it_could_have_seen(tmp_path):
    study = Study(tmp_path, COARSE)

    check = study.compare().check("checkpoints")

    assert "smallest visible error" in check.limits[-1]
    sight = check.data["noise"]
    below, above = 0.9 * sight["tightest_rel_l2"], 1.1 * sight["loosest_rel_l2"]
    assert study.compare(blurred(WEIGHT, below), noise=0.0).verdict is Verdict.PASS
    assert study.compare(blurred(WEIGHT, above), noise=0.0).verdict is Verdict.FAIL


@pytest.mark.parametrize(("factor", "verdict"), [(1.0002, Verdict.PASS), (1.003, Verdict.FAIL)])
def test_the_slope_finds_a_bias_that_is_smaller_than_the_noise(tmp_path, factor, verdict):
    def scale(run):
        run.weights[WEIGHT] *= factor

    report = Study(tmp_path, COARSE).compare(scale)

    assert report.verdict is verdict
    assert all("slope" in found.message for found in report.findings)


@pytest.mark.parametrize(("gap", "verdict"), [(0.05, Verdict.PASS), (0.7, Verdict.FAIL)])
def test_one_wrong_element_does_not_hide_in_the_norm(tmp_path, gap, verdict):
    def corrupt(run):
        run.weights[WEIGHT][3, 5] += gap

    report = Study(tmp_path, COARSE).compare(corrupt)

    assert report.verdict is verdict
    assert all("largest gap" in found.message for found in report.findings)


@pytest.mark.parametrize(("flips", "verdict"), [(1, Verdict.PASS), (32, Verdict.FAIL)])
def test_a_small_weight_may_take_a_jump_that_the_controls_took_elsewhere(tmp_path, flips, verdict):
    def add_bias(run):
        run.weights["bias"] = np.full(64, 0.01) * run.moved(np.ones(64))

    def flip(run):
        run.weights["bias"][:flips] *= -1

    assert Study(tmp_path, COARSE, add_bias).compare(flip).verdict is verdict


def only_noise(run):
    run.taps["grad/key.bias"] = 1e-9 * (run.moved(np.full(64, FINE)) / FINE)


def test_a_tensor_that_is_only_noise_is_listed_and_not_counted(tmp_path):
    check = Study(tmp_path, FINE, only_noise).compare().check("tensors")

    assert (check.verdict, check.compared) == (Verdict.PASS, 8)
    assert [item.name for item in check.not_checked] == ["grad/key.bias"]


def test_a_tensor_that_is_only_noise_still_fails_when_it_dwarfs_its_peers(tmp_path):
    report = Study(tmp_path, FINE, only_noise).compare(blurred("grad/key.bias", 100))

    assert [(f.verdict, f.name) for f in report.findings] == [(Verdict.FAIL, "grad/key.bias")]


@pytest.mark.parametrize("values", [np.arange(100_000, 100_064), np.linspace(1, 2, 64)])
def test_what_no_control_moved_gets_no_room_from_its_peers(tmp_path, values):
    def add_constant(run):
        run.taps["act/input"] = values.copy()

    def change(run):
        run.taps["act/input"][0] += 1 if values.dtype.kind == "i" else 1e-3

    study = Study(tmp_path, COARSE, add_constant)

    assert study.compare().verdict is Verdict.PASS
    assert [found.name for found in study.compare(change).findings] == ["act/input"]


def test_weights_that_are_all_noise_are_blocked(tmp_path):
    def scatter(run):
        run.weights = {k: v + 100 * run.moved(np.zeros(v.shape)) for k, v in run.weights.items()}

    report = Study(tmp_path, COARSE, scatter).compare()

    assert (report.verdict, codes_of(report)) == (Verdict.BLOCKED, {"too_noisy"})


@pytest.mark.parametrize("update_norm", [0.0, 1e-3])
@pytest.mark.parametrize(("error", "within"), [(2.0**-23, True), (1e-5, False)])
def test_an_update_may_differ_by_the_last_digit_of_its_weight(update_norm, error, within):
    place = {"name": "w", "step": 1, "stage": Stage.OPTIMIZER, "elements": 64}
    weight = TensorNoise(check="probes", group=WEIGHT_AFTER, norm=8.0, error=1e-6, **place)
    update = TensorNoise(check="probes", group=UPDATE, norm=update_norm, error=0.0, **place)

    limit = tensor_limits([weight, update], 3, NoisePolicy())[update.key]

    gap = TensorGap(group=UPDATE, norm=update_norm, error=error, **place)
    assert (limit.excess(gap).ratio <= 1) == within


def loss_off(step, by):
    def change(run):
        run.curves["loss"][step - 1] += by

    return change


def test_the_band_grows_so_that_one_gap_fails_early_and_passes_late(tmp_path):
    study = Study(tmp_path, COARSE)

    assert study.compare(loss_off(39, 8e-3)).verdict is Verdict.PASS
    (finding,) = study.compare(loss_off(2, 8e-3)).findings
    assert (finding.verdict, finding.name, finding.step) == (Verdict.FAIL, "loss", 2)


def test_the_band_does_not_follow_the_controls_through_zero(tmp_path):
    def agree_late(run):
        run.curves["loss"][20:] = 2.0

    study = Study(tmp_path, COARSE, agree_late)

    assert study.compare(loss_off(35, 1e-3)).verdict is Verdict.PASS
    assert study.compare(loss_off(35, 5e-2)).verdict is Verdict.FAIL


def test_the_noise_of_a_high_start_does_not_blind_the_rest_of_a_curve(tmp_path):
    def add_norm(run):
        run.curves["grad_norm"] = np.where(STEPS == 1, 1e3, 1.0) * run.moved(np.ones(len(STEPS)))

    def spike(run):
        run.curves["grad_norm"][29] = 1.5

    (finding,) = Study(tmp_path, COARSE, add_norm).compare(spike).findings

    assert (finding.name, finding.step) == ("grad_norm", 30)


def test_a_learning_rate_gets_no_room_from_noise(tmp_path):
    def change(run):
        run.curves["lr"][9] *= 1.0001

    (finding,) = Study(tmp_path, COARSE).compare(change).findings

    assert (finding.verdict, finding.name, finding.step) == (Verdict.FAIL, "lr", 10)


def test_flags_and_rules_outrank_the_noise_which_outranks_acceptance(tmp_path):
    study, fault = Study(tmp_path, FINE), blurred(WEIGHT, 1e-3)
    loose = {"acceptance": {"parameters": {"relative_l2": 0.1, "max_abs": 0.1}}}

    assert study.compare(fault, atol=0.1).verdict is Verdict.PASS
    assert (
        study.compare(fault, policy={"rules": [{"match": WEIGHT, "atol": 0.1}]}).verdict == "PASS"
    )
    assert study.compare(fault, policy=loose).verdict is Verdict.FAIL


@pytest.mark.parametrize("table", [{"multiplier": 1e4}, {"floor": 2e-3}])
def test_a_policy_can_set_the_margin(tmp_path, table):
    study = Study(tmp_path, FINE)

    assert study.compare(blurred(WEIGHT, 1e-3), policy={"noise": table}).verdict is Verdict.PASS
    assert study.compare(blurred(WEIGHT, 1e-2), policy={"noise": table}).verdict is Verdict.FAIL


def test_one_control_gives_wider_limits_and_says_so(tmp_path):
    study = Study(tmp_path, COARSE)

    report = study.compare(blurred(WEIGHT, 2.2e-2), control=study.controls[:1])

    assert report.verdict is Verdict.PASS
    assert "rest on 1 control" in notes_of(report)
