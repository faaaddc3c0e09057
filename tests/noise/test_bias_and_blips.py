"""Neither a bias that controls share nor a blip of one counts as noise."""

import json

import numpy as np
import pytest

import parity_cli
from parity_cli import Verdict
from parity_cli.noise.limits import tensor_limits
from parity_cli.noise.record import TensorNoise
from parity_cli.terms.noise import NoisePolicy
from tests.noise.runs import COARSE, FINE, Study, notes_of

WEIGHT, OTHER_WEIGHT, TAP = "layers.2.weight", "layers.0.weight", "grad/layers.1"


def unchanged(run):
    pass


def edit(name, change):
    def apply(run):
        group = next(each for each in (run.curves, run.weights, run.taps) if name in each)
        group[name] = change(group[name])

    return apply


def scaled(name, factor):
    return edit(name, lambda values: values * factor)


def turned(name, by):
    return edit(name, lambda v: v + by * np.random.default_rng(77).normal(size=v.shape))


def corrupted(name, by):
    return edit(name, lambda v: v + by * (np.arange(v.size) == 70).reshape(v.shape))


def loss_off(by, first, last=40):
    return edit("loss", lambda v: v + by * np.isin(np.arange(1, 41), range(first, last + 1)))


@pytest.fixture(params=["--control", "--noise"])
def judge(request, tmp_path):
    """`changes` has one entry for each control."""

    def prepare(noise, changes):
        study = Study(tmp_path, noise)
        study.controls = [
            study.run(f"control{seed}", change, seed=seed) for seed, change in enumerate(changes, 1)
        ]
        if request.param == "--control":
            return study.compare
        parity_cli.calibrate(study.baseline, study.controls, file := tmp_path / "noise.json")
        return lambda change=unchanged: study.compare(change, noise_file=file)

    return prepare


def failed(report):
    assert report.verdict is Verdict.FAIL
    return [found.name for found in report.findings]


@pytest.mark.parametrize("controls", [2, 3, 5])
@pytest.mark.parametrize(
    ("noise", "name", "bias"),
    [
        (FINE, WEIGHT, scaled(WEIGHT, 1.0001)),
        (FINE, TAP, turned(TAP, 1e-3)),
        (FINE, WEIGHT, corrupted(WEIGHT, 0.01)),
        (FINE, "loss", loss_off(1e-3, 1)),
        (COARSE, WEIGHT, scaled(WEIGHT, 1.01)),
        (COARSE, WEIGHT, turned(WEIGHT, 0.15)),
        (COARSE, "loss", loss_off(0.1, 20)),
    ],
)
def test_a_bias_that_the_controls_share_makes_no_room(judge, controls, noise, name, bias):
    compare = judge(noise, [bias] * controls)

    report = compare(bias)

    assert failed(report) == [name]
    assert "a bias or a blip" in notes_of(report)
    assert compare().verdict is Verdict.PASS


@pytest.mark.parametrize(("name", "bias"), [(TAP, turned(TAP, 0.05)), ("loss", loss_off(0.05, 20))])
@pytest.mark.parametrize("sharing", [1, 2])
def test_a_fault_of_some_controls_makes_no_room(judge, name, bias, sharing):
    compare = judge(FINE, [bias] * sharing + [unchanged] * (3 - sharing))

    assert failed(compare(bias)) == [name]


@pytest.mark.parametrize("switch", [turned(TAP, 1e-3), loss_off(1e-4, 20)])
def test_a_small_lasting_switch_that_one_control_took_is_open_to_the_candidate(judge, switch):
    assert judge(FINE, [switch, unchanged, unchanged])(switch).verdict is Verdict.PASS


@pytest.mark.parametrize("controls", [1, 2, 3])
@pytest.mark.parametrize(
    ("noise", "blip", "fault"),
    [
        (FINE, loss_off(0.05, 12, 12), 1e-3),
        (FINE, loss_off(1e-3, 12, 15), 1e-3),
        (FINE, loss_off(0.05, 40), 1e-3),
        (COARSE, loss_off(0.3, 12, 12), 0.05),
    ],
)
def test_a_blip_in_a_curve_does_not_widen_other_steps(judge, controls, noise, blip, fault):
    compare = judge(noise, [blip] + [unchanged] * (controls - 1))

    (finding,) = compare(loss_off(fault, 30)).findings

    assert (finding.verdict, finding.step) == (Verdict.FAIL, 30)
    assert compare().verdict is Verdict.PASS


@pytest.mark.parametrize("controls", [1, 3])
def test_a_blip_in_one_weight_does_not_widen_its_peers(judge, controls):
    compare = judge(FINE, [corrupted(WEIGHT, 0.1)] + [unchanged] * (controls - 1))

    assert failed(compare(turned(OTHER_WEIGHT, 1e-3))) == [OTHER_WEIGHT]


def test_a_blip_in_one_element_makes_room_for_little_more_than_itself(judge):
    compare = judge(FINE, [corrupted(WEIGHT, 0.3), unchanged, unchanged])

    assert compare(corrupted(WEIGHT, 0.3)).verdict is Verdict.PASS
    assert failed(compare(turned(WEIGHT, 0.02))) == [WEIGHT]


@pytest.mark.parametrize("check", ["probes", "ops", "checkpoints"])
def test_a_blip_in_a_tensor_does_not_widen_nearby_steps(check):
    history = [
        TensorNoise(check=check, name="w", step=step, elements=4096, norm=1.0, error=error)
        for step, error in enumerate([1e-7] * 5 + [1e-2] + [1e-7] * 5)
    ]

    limits = tensor_limits(history, 3, NoisePolicy())

    assert [step for (_, step, _), limit in limits.items() if limit.error > 2e-5] == [5]


def test_a_stretch_is_a_bias_even_in_one_control(judge):
    stretch = scaled(WEIGHT, 1.08)

    assert failed(judge(FINE, [stretch])(stretch)) == [WEIGHT]


def test_a_file_that_holds_only_the_largest_gaps_gives_no_room_to_a_blip_or_a_stretch(tmp_path):
    study, file = Study(tmp_path, FINE), tmp_path / "noise.json"
    parity_cli.calibrate(study.baseline, study.controls, file)
    stored = json.loads(file.read_text())
    del stored["cross_checked"]
    stored["curves"][0]["points"][11][2] = 0.05
    weight = next(tensor for tensor in stored["tensors"] if tensor["name"] == WEIGHT)
    weight |= {"error": 0.0801 * weight["norm"], "bias": 0.08, "max_abs": 0.3}
    file.write_text(json.dumps(stored))

    assert failed(study.compare(loss_off(0.01, 30), noise_file=file)) == ["loss"]
    assert failed(study.compare(scaled(WEIGHT, 1.08), noise_file=file)) == [WEIGHT]


def test_a_file_that_stored_shared_gaps_as_noise_is_blocked(tmp_path):
    study, file, bias = Study(tmp_path, FINE), tmp_path / "noise.json", scaled("loss", 1.0005)
    biased = [study.run(f"biased{seed}", bias, seed=seed) for seed in (1, 2, 3)]
    parity_cli.calibrate(study.baseline, biased, file)
    file.write_text(file.read_text().replace(' "cross_checked": true,\n', ""))

    (finding,) = study.compare(bias, noise_file=file).findings

    assert (finding.verdict, finding.code) == (Verdict.BLOCKED, "stale_noise")


def test_controls_that_are_all_equal_cannot_tell_noise_from_bias(tmp_path):
    study, bias = Study(tmp_path, FINE), turned(WEIGHT, 1e-3)
    copies = [study.run(f"copy{number}", bias, seed=1) for number in range(3)]

    report = study.compare(bias, control=copies)

    assert report.verdict is Verdict.BLOCKED
    assert "give each control its own number" in notes_of(report)


@pytest.mark.parametrize(("gap", "verdict"), [(1e-3, Verdict.PASS), (0.02, Verdict.FAIL)])
def test_a_last_digit_that_the_controls_share_is_no_bias(tmp_path, gap, verdict):
    def coarse(run):
        run.weights = run.taps = {}
        run.curves["loss"] = run.curves["loss"].round(3)

    study = Study(tmp_path, 0.0, coarse)
    controls = [study.run(f"moved{n}", loss_off(1e-3, 12, 12)) for n in range(3)]

    assert study.compare(loss_off(gap, 2, 2), control=controls).verdict is verdict


@pytest.mark.parametrize(
    ("name", "bias"),
    [
        (WEIGHT, turned(WEIGHT, 5 * COARSE)),
        (WEIGHT, scaled(WEIGHT, 1 + 14 * COARSE / 64)),
        ("loss", edit("loss", lambda v: v * (1 + 20 * COARSE * np.arange(1, 41) / 500))),
    ],
)
def test_a_shared_bias_just_beyond_the_limit_makes_no_room(judge, name, bias):
    compare = judge(COARSE, [bias] * 3)

    assert failed(compare(bias)) == [name]
    assert compare().verdict is Verdict.PASS


@pytest.mark.parametrize(("first", "last", "fault_at"), [(10, 22, 30), (1, 12, 30), (20, 32, 11)])
def test_a_long_blip_of_the_only_control_does_not_widen_other_steps(judge, first, last, fault_at):
    compare = judge(FINE, [loss_off(2e-3, first, last)])

    (finding,) = compare(loss_off(1e-3, fault_at, fault_at + 2)).findings

    assert (finding.verdict, finding.step) == (Verdict.FAIL, fault_at)
    assert compare(loss_off(1.5e-3, first, last)).verdict is Verdict.PASS


def test_a_gap_that_lasts_is_open_to_the_candidate_a_little_earlier(judge):
    assert judge(FINE, [loss_off(2e-3, 24)])(loss_off(2e-3, 18)).verdict is Verdict.PASS
