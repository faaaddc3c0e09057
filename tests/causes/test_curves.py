import math

import numpy as np
import pytest

from tests.causes.runs import (
    case_curves,
    changed,
    compare_rows,
    compared,
    curves,
    found,
    place,
    write_configs,
)

BY_STEP = {row["step"]: row for row in curves(range(100))}


def jittered(rows, level):
    random = np.random.default_rng(1)
    for key in ("loss", "grad_norm"):
        rows = changed(rows, key, lambda _, value: value * (1 + level * random.standard_normal()))
    return rows


@pytest.mark.parametrize("noise", [0, 1e-7, 2e-4])
@pytest.mark.parametrize(
    ("key", "change", "since", "code", "figure"),
    [
        ("loss", lambda _, x: 4 * x, 1, "scaled", 4),
        ("loss", lambda _, x: 0.93 * x, 15, "scaled", 0.93),
        ("grad_norm", lambda _, x: x * math.sqrt(2), 1, "scaled", math.sqrt(2)),
        ("loss", lambda _, x: x + math.log(2), 1, "offset", math.log(2)),
        ("loss", lambda step, _: BY_STEP[step + 2]["loss"], 1, "step_shift", 2),
        ("lr", lambda step, _: BY_STEP[step - 1]["lr"], 1, "step_shift", -1),
        ("lr", lambda step, _: BY_STEP[step - 20]["lr"], 21, "step_shift", -20),
    ],
)
def test_the_shape_of_a_curves_gap_is_named(tmp_path, key, change, since, code, figure, noise):
    candidate = jittered(changed(curves(), key, change, since), noise)

    report = compare_rows(tmp_path, curves(), candidate)

    (cause,) = report.causes
    assert (cause.code, cause.name, cause.step) == (code, key, since)
    assert next(iter(cause.data.values())) == pytest.approx(figure, rel=1e-2)


@pytest.mark.parametrize(
    "candidate",
    [
        jittered(curves(), 1e-7),
        jittered(curves(), 1e-2),
        changed(curves(), "loss", lambda _, x: x * (1 + 1e-7)),
        changed(curves(), "loss", lambda step, x: x + 0.01 * step),
        changed(curves(), "loss", lambda step, x: x + 0.3 * (step == 9)),
    ],
    ids=["fp32", "bf16", "last digit", "drift", "spike"],
)
def test_noise_and_drift_get_no_cause(tmp_path, candidate):
    report = compare_rows(tmp_path, curves(), candidate)

    assert (report.verdict, report.causes) == ("FAIL", [])


def test_the_printed_step_offset_lines_the_logs_up(tmp_path):
    candidate = [row | {"step": row["step"] - 1} for row in curves()]

    (cause,) = compare_rows(tmp_path, curves(), candidate).causes

    assert cause.message.endswith("--step-offset 1")
    assert compared(tmp_path, step_offset=1).verdict == "PASS"


def test_a_factor_is_recognised_as_one_of_the_runs_sizes(tmp_path):
    write_configs(tmp_path, {"dp_size": 1, "width": 8}, {"dp_size": 5, "width": 8})

    report = compare_rows(tmp_path, curves(), changed(curves(), "grad_norm", lambda _, x: 5 * x))

    assert report.causes[0].message.endswith("the data-parallel size (5): summed, not averaged?")


@pytest.mark.parametrize(
    ("size", "codes"), [(1000, ["flat_loss", "offset"]), (50_000, ["flat_loss"])]
)
def test_a_loss_that_is_stuck_at_the_logarithm_of_the_vocabulary(tmp_path, size, codes):
    write_configs(tmp_path, {"vocab_size": size}, {"vocab_size": size})
    stuck = jittered(changed(curves(), "loss", lambda *_: math.log(1000)), 1e-3)

    assert [cause.code for cause in compare_rows(tmp_path, curves(), stuck).causes] == codes


@pytest.mark.parametrize(
    ("batch_of", "codes"),
    [(lambda step: (step - 1) % 10 + 1, ["data_repeat"]), (lambda step: step + (step > 10), [])],
    ids=["restarted", "skipped"],
)
def test_other_batches_are_the_first_divergence_of_a_blocked_run(tmp_path, batch_of, codes):
    candidate = changed(case_curves(batch_of=batch_of), "loss", lambda _, x: 2 * x, 11)

    report = compare_rows(tmp_path, case_curves(), candidate)

    assert (report.verdict, place(report.first_divergence)) == ("BLOCKED", (11, "data", "inputs"))
    assert report.first_divergence.last_agreed.step == 10
    assert [cause.code for cause in report.causes] == codes


@pytest.mark.parametrize(("distinct", "codes"), [(1, ["data_repeat"]), (4, [])])
def test_ranks_that_hold_one_batch(tmp_path, distinct, codes):
    identity = {"input_identity": {"rank_count": 4, "distinct_rank_batches": distinct}}
    candidate = [row | identity for row in case_curves(batch_of=lambda step: -step)]

    assert [c.code for c in compare_rows(tmp_path, case_curves(), candidate).causes] == codes


@pytest.mark.parametrize(
    ("key", "since", "random_state", "hint"),
    [
        ("loss", 22, "", "optimizer"),
        ("lr", 21, "", "scheduler"),
        ("loss", 21, "other", "random number"),
        ("loss", 21, "", None),
        ("loss", 30, "", None),
    ],
)
def test_what_a_resume_lost(tmp_path, key, since, random_state, hint):
    baseline = [row | {"rng_sha256": str(row["step"])} for row in case_curves()]
    resumed = changed(baseline[20:], "rng_sha256", lambda _, state: state + random_state)
    resumed = changed(resumed, key, lambda step, x: x * (1 + 0.1 * math.sin(step)), since)

    report = compare_rows(tmp_path, baseline, resumed, resume=True)

    assert found(report) == ([("state_lost", key)] if hint else [])
    assert all(hint in cause.message for cause in report.causes)


@pytest.mark.parametrize(
    ("key", "since", "named"),
    [
        ("rope_theta", 1, True),
        ("weight_decay", 2, True),
        ("weight_decay", 1, False),  # the first loss precedes every update
        ("tp_size", 1, False),
        ("log_interval", 1, False),
        ("unheard_of", 1, True),
        ("unheard_of", 99, False),  # no number differs
    ],
)
def test_a_setting_is_a_cause_only_if_it_can_be(tmp_path, key, since, named):
    write_configs(tmp_path, {key: 2, "width": 8}, {key: 4, "width": 8})
    candidate = changed(curves(), "loss", lambda step, x: x + 0.01 * step, since)

    report = compare_rows(tmp_path, curves(), candidate)

    assert found(report) == ([("config", key)] if named else [])
    assert report.first_divergence.name == ("loss" if since < 99 else key)
