"""`parity calibrate`, and the file that it writes."""

import json
import math
import shutil

import pytest

import parity_cli
from parity_cli import Verdict
from tests.noise.runs import COARSE, FINE, Study, codes_of


@pytest.fixture
def study(tmp_path):
    return Study(tmp_path, COARSE)


@pytest.fixture
def noise_file(study):
    parity_cli.calibrate(study.baseline, study.controls, study.root / "noise.json")
    return study.root / "noise.json"


def fault(run):
    run.taps["act/layers.3"] *= 1.1


def test_the_file_gives_the_limits_of_its_controls(study, parity):
    file = study.root / "noise.json"
    assert parity("calibrate", study.baseline, *study.controls, "-o", file).code == 0

    direct, stored = study.compare(fault), study.compare(fault, noise_file=file)

    assert [found.name for found in stored.findings] == ["act/layers.3"]
    for first, second in zip(direct.checks, stored.checks, strict=True):
        assert (first.tensors, first.curves) == (second.tensors, second.curves)


def test_the_file_is_repeatable_with_one_line_for_each_tensor(study, noise_file, parity):
    text = parity("calibrate", study.baseline, *study.controls, "-o", "-").out

    assert text == noise_file.read_text()
    assert json.loads(text)["format_version"] == 1
    assert sum('"norm"' in line for line in text.splitlines()) == 12


def test_the_file_can_be_kept_and_renewed_inside_the_baseline(study):
    for _ in range(2):
        parity_cli.calibrate(study.baseline, study.controls, study.baseline / "noise.json")

    assert study.compare(noise_file=study.baseline / "noise.json").verdict is Verdict.PASS


def test_the_file_follows_a_baseline_that_moved(study, noise_file):
    study.baseline = shutil.move(study.baseline, study.root / "elsewhere")

    assert study.compare(noise_file=noise_file).verdict is Verdict.PASS


@pytest.mark.parametrize("evidence", ["metrics.jsonl", "model.safetensors", "step1.npz"])
def test_the_file_is_stale_for_a_rerun_of_its_baseline(tmp_path, evidence):
    study, file = Study(tmp_path, FINE), tmp_path / "noise.json"
    parity_cli.calibrate(study.baseline, study.controls, file)
    shutil.copy(study.controls[0] / evidence, study.baseline)

    report = study.compare(noise_file=file)

    assert (report.verdict, codes_of(report)) == (Verdict.BLOCKED, {"stale_noise"})


def test_a_file_serves_either_command_on_tensor_files(study):
    baseline, candidate, *controls = (
        run / "model.safetensors" for run in (study.baseline, study.run(), *study.controls)
    )
    parity_cli.calibrate(baseline, controls, file := study.root / "noise.json")

    for compare in (parity_cli.compare_tensors, parity_cli.compare_checkpoints):
        assert compare(baseline, candidate, noise=file).verdict is Verdict.PASS


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "version 2"),
        ("parity-noise", "other", "not a noise file"),
        ('"error": ', '"error": -', "not a valid record"),
        ('"error": ', '"error": Infinity, "was": ', "not a valid record"),
        ("[2, ", "[1, ", "must rise"),
        ("]\n}", "", "not valid JSON"),
    ],
)
def test_a_damaged_file_is_blocked(study, noise_file, old, new, message):
    noise_file.write_text(noise_file.read_text().replace(old, new))

    (finding,) = study.compare(noise_file=noise_file).findings

    assert finding.verdict is Verdict.BLOCKED
    assert message in finding.message


def test_nothing_is_written_without_a_usable_control(study, parity):
    run = parity("calibrate", study.baseline, study.baseline, "-o", study.root / "noise.json")

    assert (run.code, "no spread" in run.err) == (3, True)
    assert not (study.root / "noise.json").exists()


def test_bad_arguments_are_usage_errors(study, noise_file, parity):
    sides, control = (study.baseline, study.run()), study.controls[0]
    metrics = study.baseline / "metrics.jsonl"

    assert parity("compare", *sides, "--noise", noise_file, "--control", control).code == 2
    assert parity("compare", *sides, "--noise", study.root / "absent.json").code == 2
    assert parity("calibrate", study.baseline, study.root / "absent", "-o", "-").code == 2
    assert parity("calibrate", metrics, control / "metrics.jsonl", "-o", metrics).code == 2
    assert parity("calibrate", study.baseline, control, "-o", metrics).code == 2


@pytest.mark.parametrize(("fault", "verdict"), [(0.0, Verdict.PASS), (0.01, Verdict.FAIL)])
def test_steps_with_several_values_take_limits_from_noise(tmp_path, fault, verdict):
    def log(seed, fault=0.0):
        rows = (
            f"{step},{(rank + 3 / step) * (1 + 1e-7 * seed * math.cos(step * seed)) + gap!r}\n"
            for step in range(1, 31)
            for rank, gap in ((1, fault), (2, 0.0))
        )
        (file := tmp_path / f"{seed}.csv").write_text("step,loss\n" + "".join(rows))
        return file

    parity_cli.calibrate(log(0), [log(1), log(2), log(3)], file := tmp_path / "noise.json")

    assert parity_cli.compare(log(0), log(4, fault), noise=file).verdict is verdict
