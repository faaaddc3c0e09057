import pytest
import torch
from safetensors.torch import save_file

import parity_cli
from parity_cli.testing import compare_logprobs


@pytest.mark.parametrize(
    "cause", ["shifted", "temperature", "renormalised", "few_sequences", "grows_with_position"]
)
def test_each_fault_fails_with_its_cause(rollout, cause):
    report = compare_logprobs(rollout.scored, rollout.faults()[cause], max_kl=1e-3)
    assert report.verdict == "FAIL"
    assert [found.code for found in report.causes] == [cause]


def test_causes_estimate_and_name(rollout):
    faults = rollout.faults()
    (cause,) = compare_logprobs(rollout.scored, faults["temperature"]).causes
    assert cause.data["temperature"] == pytest.approx(0.8, abs=0.05)
    report = compare_logprobs(rollout.scored, faults["few_sequences"], max_kl=1e-3)
    assert (report.findings[0].name, report.causes[0].name) == ("3", "3")


def test_rounding_has_no_cause_and_passes_a_bound(rollout):
    for rounded in (rollout.cached, rollout.score(rollout.logits_16)):
        report = compare_logprobs(rollout.scored, rounded)
        assert (report.verdict, report.causes) == ("FAIL", [])
        assert compare_logprobs(rollout.scored, rounded, max_kl=2e-3).passed


@pytest.mark.parametrize("stored", [False, True])
def test_a_control_bounds_the_slope_apart_from_the_spread(rollout, tmp_path, stored):
    def saved(name, logits):
        save_file({"logprobs": rollout.score(logits)}, tmp_path / name)
        return tmp_path / name

    baseline, control = saved("a", rollout.logits), saved("control", rollout.logits_16)
    options = {"control": [control]}
    if stored:
        for name, file in (("runs_a", baseline), ("runs_c", control)):
            (tmp_path / name).mkdir()
            (tmp_path / name / "logprobs.safetensors").write_bytes(file.read_bytes())
        parity_cli.calibrate(tmp_path / "runs_a", [tmp_path / "runs_c"], tmp_path / "noise.json")
        options = {"noise": tmp_path / "noise.json"}
    rounded = saved("b", rollout.logits_16.bfloat16() + (rollout.logits - rollout.logits_16) / 3)
    assert parity_cli.compare_logprobs(baseline, rounded, **options).passed
    report = parity_cli.compare_logprobs(baseline, saved("b", rollout.logits_16 / 0.95), **options)
    assert "slope" in [found.message.split()[0] for found in report.findings]
    assert not any("spread is" in found.message for found in report.findings)


def test_a_control_with_the_same_fault_excuses_nothing(rollout, tmp_path):
    sides = {"a": rollout.logits, "b": rollout.logits_16 / 0.95, "c": rollout.logits / 0.95}
    for name, logits in sides.items():
        save_file({"logprobs": rollout.score(logits)}, tmp_path / name)
    assert not parity_cli.compare_logprobs(
        tmp_path / "a", tmp_path / "b", control=tmp_path / "c"
    ).passed


@pytest.mark.parametrize("figure", ["growth", "trend"])
def test_a_control_bounds_a_change_along_the_positions(rollout, tmp_path, figure):
    def judged(values):
        save_file({"logprobs": values}, tmp_path / "b")
        return parity_cli.compare_logprobs(tmp_path / "a", tmp_path / "b", control=tmp_path / "c")

    rounded = rollout.score(rollout.logits_16)
    save_file({"logprobs": rollout.scored}, tmp_path / "a")
    save_file({"logprobs": rounded}, tmp_path / "c")
    gaps, along = (rounded - rollout.scored).roll(1, 0), torch.linspace(-1, 1, 48)
    slight = gaps * (1 + 0.7 * along) if figure == "growth" else gaps + 0.6 * gaps.std() * along

    (finding,) = judged(rollout.scored + slight).findings
    assert finding.message.startswith(f"{figure} with position")
    for sound in (gaps, gaps * (1 - 0.7 * along), slight / 20):
        assert judged(rollout.scored + sound).passed
