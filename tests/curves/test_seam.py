"""`--resume` on an interrupted run and a continuation that share no step."""

import math

import numpy as np
import pytest
from safetensors.numpy import save_file

from parity_cli import compare, compare_curves
from tests.curves.runs import digest, write


def schedule(step):
    return 1e-3 * min(step / 10, 1) * (1 + math.cos(step / 70)) / 2


def run(seed=0, noise=0.02, rate=schedule):
    random = np.random.default_rng(seed)
    return [
        {
            "step": step,
            "loss": (2 + 4 * 0.95**step) * (1 + noise * random.standard_normal()),
            "grad_norm": math.exp(5 * noise * random.standard_normal()),
            "lr": rate(step),
        }
        for step in range(1, 101)
    ]


def resumed(folder, before, after):
    report = compare_curves(write(folder / "a", before), write(folder / "b", after), resume=True)
    return report, [(str(f.verdict), f.code, f.name, f.step) for f in report.findings]


SMOOTH = [("BLOCKED", "no_shared_step", "loss", None)]


@pytest.mark.parametrize("noise", [0, 0.005, 0.1])
def test_a_sound_resume_is_blocked_with_the_way_to_get_overlap(tmp_path, noise):
    for seed, cut in enumerate(range(5, 100, 6)):
        rows = run(seed, noise)
        report, findings = resumed(tmp_path, rows[:cut], rows[cut:])
        assert findings == SMOOTH, cut
        assert "looks smooth in loss, grad_norm, lr" in report.findings[0].message
        assert "overlap" in report.findings[0].details["next"]


@pytest.mark.parametrize(
    ("key", "factor", "since", "hint"),
    [
        ("loss", 2.6, 61, "where the run began"),
        ("loss", 1.3, 61, "the weights or the position"),
        ("loss", 0.7, 61, "the weights or the position"),
        ("loss", 1.3, 62, "optimizer"),
        ("grad_norm", 4, 61, "grad_norm jumps"),
    ],
)
def test_a_jump_fails_with_its_cause(tmp_path, key, factor, since, hint):
    rows = run()
    after = [row | {key: row[key] * (factor if row["step"] >= since else 1)} for row in rows[60:]]
    report, findings = resumed(tmp_path, rows[:60], after)
    assert findings == [("FAIL", "seam_jump", key, since)]
    assert (report.causes[0].code, hint in report.causes[0].message) == ("state_lost", True)


@pytest.mark.parametrize("cut", [8, 60])
@pytest.mark.parametrize("rate", [schedule, lambda step: 1e-3 * (1 - step / 1000)])
def test_a_restarted_schedule_fails(tmp_path, rate, cut):
    rows = run(rate=rate)
    after = [row | {"lr": rate(row["step"] - cut)} for row in rows[cut:]]
    report, findings = resumed(tmp_path, rows[:cut], after)
    assert findings == [("FAIL", "schedule_restarted", "lr", cut + 1)]
    assert "scheduler" in report.causes[0].message


@pytest.mark.parametrize(
    "rate",
    [
        lambda step: 1e-3 if step <= 60 else 1e-4,
        lambda step: 1e-3 * min(step / 10, 1) if step <= 60 else 1e-4,
        lambda step: 1e-3 * (1 - (step - 1) % 20 / 20),
    ],
    ids=["decay", "warm-up and decay", "warm restarts"],
)
def test_a_planned_change_of_rate_is_no_restart(tmp_path, rate):
    rows = run(rate=rate)
    report, findings = resumed(tmp_path, rows[:60], rows[60:])
    assert (findings, "but lr goes" in report.findings[0].message) == (SMOOTH, True)


@pytest.mark.parametrize("cut", [3, 30])
def test_a_seam_with_too_little_near_it_is_not_called_smooth(tmp_path, cut):
    report, findings = resumed(tmp_path, run()[:cut], run()[cut if cut < 5 else 90 :])
    assert (findings, "smooth" in report.findings[0].message) == (SMOOTH, False)


def test_case_evidence_has_a_seam_too(tmp_path):
    rows = [row | {"global_input_sha256": digest(row["step"])} for row in run()]
    for row in rows:
        row["grad_norm_pre_clip"] = row.pop("grad_norm")
    assert resumed(tmp_path, rows[:60], rows[60:])[1] == SMOOTH


@pytest.mark.parametrize(("end", "verdict"), [(60, "BLOCKED"), (100, "FAIL")])
def test_final_weights_fail_only_where_they_are_of_one_step(tmp_path, end, verdict):
    for size, (side, rows) in enumerate({"a": run()[:end], "b": run()[60:]}.items()):
        write(tmp_path / side / "metrics.jsonl", rows)
        save_file({"w": np.full(4, 1.0 + size)}, tmp_path / side / "model.safetensors")
    assert compare(tmp_path / "a", tmp_path / "b", resume=True).verdict == verdict


@pytest.mark.parametrize(("last", "code"), [(10.25, "no_shared_step"), (10.4, "seam_jump")])
def test_a_loss_may_leave_its_plateau_at_the_seam(tmp_path, last, code):
    losses = [10.83, 10.87, 10.9, 10.87, 10.86, 10.83, 10.63, 10.62, 10.53, last]
    rows = [{"step": 5 * n, "loss": loss + 1e-7 / 3} for n, loss in enumerate(losses)]
    assert resumed(tmp_path, rows[:6], rows[6:])[1][0][1] == code
