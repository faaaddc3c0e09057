"""The rules for case evidence."""

import gzip
import hashlib
import json
import math
import re

import pytest

import parity_cli
from parity_cli.checks.wording import TOO_WIDE
from tests.curves.runs import as_csv, case_rows, digest, edited, jsonl, outline, write

ROWS = case_rows()
NORMS = {"grad_norm_pre_clip": "grad_norm", "grad_norm_post_clip": "grad_norm_post_clip"}


def with_capital_names(rows):
    return as_csv([{key.upper(): cell for key, cell in row.items()} for row in rows])


NAMES = {"loss": "loss", **NORMS, "lr": "lr"}
OTHER_BATCH = digest("other")


def accepting(**bounds):
    return {"acceptance": {"same_topology": bounds}}


def test_equal_runs_pass_and_say_what_was_compared(curves):
    result = curves(ROWS, ROWS)
    assert (result.verdict, result.compared, result.data["inputs_verified"]) == ("PASS", 8, True)
    assert [plot.name for plot in result.curves] == list(NAMES.values())
    assert "exact equality" in result.limits[0]


@pytest.mark.parametrize(
    ("field", "stage"), [*zip(NAMES, ["loss", "reduction", "clip", "optimizer"], strict=True)]
)
def test_one_ulp_fails_by_default(curves, field, stage):
    result = curves(ROWS, edited(ROWS, 5, **{field: math.nextafter(ROWS[4][field], 9)}))
    assert outline(result) == [("FAIL", "out_of_tolerance", NAMES[field], 5)]
    assert result.findings[0].stage == stage
    assert result.last_agreed.moment < result.findings[0].moment


@pytest.mark.parametrize(
    "options",
    [
        {"atol": 0.25},
        {"rtol": 2**-5},
        {"atol": 0.125, "rtol": 2**-6},
        {"policy": accepting(loss_max_abs=0.25)},
        {"policy": accepting(loss_max_abs=1, loss_max_rel=2**-5)},
        {"policy": accepting(loss_max_abs=0.25, loss_max_rel=0, combination="any")},
        {"policy": {"acceptance": {"cross_topology": {"loss_max_abs": 0.25}}}, "topology": "cross"},
        {"policy": {**accepting(loss_max_abs=9), "rules": [{"match": "l*", "atol": 0.25}]}},
        {"policy": {"rules": [{"match": "loss", "atol": 9, "max_abs": 0.25}]}},
        {"policy": {"rules": [{"match": "loss", "atol": 9}]}, "atol": 0.25},
    ],
)
def test_a_limit_is_inclusive_and_the_first_source_decides(curves, options):
    assert curves(ROWS, edited(ROWS, 3, loss=8.25), **options).verdict == "PASS"
    over = curves(ROWS, edited(ROWS, 3, loss=math.nextafter(8.25, 9)), **options)
    assert outline(over) == [("FAIL", "out_of_tolerance", "loss", 3)]


def test_a_rule_with_no_bound_demands_equality(curves):
    candidate, loose = edited(ROWS, 3, loss=8.25), accepting(loss_max_abs=9)
    assert curves(ROWS, candidate, policy=loose).verdict == "PASS"
    strict = curves(ROWS, candidate, policy=loose | {"rules": [{"match": "loss"}]})
    assert outline(strict) == [("FAIL", "out_of_tolerance", "loss", 3)]


def test_a_failure_names_first_worst_limit_and_a_tolerance_that_passes(curves):
    candidate = edited(edited(ROWS, 3, loss=8.5), 6, loss=9.0)
    (found,) = curves(ROWS, candidate, atol=0.25).findings
    assert found.message == "loss: 2 of 8 steps are outside tolerance"
    assert found.details["first"] == "step 3  baseline 8  candidate 8.5  gap 0.5, allowed 0.25"
    assert found.details["worst"].startswith("step 6 ")
    assert found.details["limit"] == "atol=0.25 (command line)"
    assert found.details["passes"] == TOO_WIDE
    small = curves(ROWS, edited(ROWS, 6, loss=8.125)).findings[0].details
    assert small["passes"] == "--rtol 0.016 or --atol 0.13, for all curves"


def test_the_tolerance_that_is_printed_passes_every_curve(curves):
    candidate = edited(edited(ROWS, 3, loss=8.01), 6, grad_norm_pre_clip=2.03)
    bounds = re.findall(r"--(\w+) ([\d.]+)", curves(ROWS, candidate).findings[0].details["passes"])
    assert len(bounds) == 2
    for name, value in bounds:
        assert curves(ROWS, candidate, **{name: float(value)}).verdict == "PASS"


def test_the_tolerance_printed_for_a_rate_is_a_rule(curves):
    candidate = edited(ROWS, 1, lr=0.00101)
    passes = curves(ROWS, candidate).findings[0].details["passes"]
    glob, rtol = re.match(r'a rule with match = "(.+)" and rtol = (\S+)', passes).groups()
    policy = {"rules": [{"match": glob, "rtol": float(rtol)}]}
    assert curves(ROWS, candidate, policy=policy).verdict == "PASS"


def test_only_a_rule_that_names_the_learning_rate_loosens_it(curves):
    candidate = edited(ROWS, 1, lr=0.002)
    assert curves(ROWS, candidate, atol=1, rtol=1).verdict == "FAIL"
    assert curves(ROWS, candidate, policy={"rules": [{"match": "*", "atol": 1}]}).verdict == "FAIL"
    assert curves(ROWS, candidate, policy={"rules": [{"match": "lr", "atol": 1}]}).verdict == "PASS"


@pytest.mark.parametrize("field", NAMES)
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_non_finite_fails_even_on_both_sides_and_on_other_inputs(curves, field, value):
    bad = edited(ROWS, 4, **{field: value})
    expected = ("FAIL", "non_finite", NAMES[field], 4)
    assert outline(curves(bad, bad, atol=1e300)) == [expected]
    assert outline(curves(ROWS, edited(bad, 4, global_input_sha256=OTHER_BATCH)))[0] == expected


@pytest.mark.parametrize("field", NAMES)
@pytest.mark.parametrize("value", [None, ..., "8.0", True, {}])
def test_a_value_that_is_no_number_blocks(curves, field, value):
    result = curves(ROWS, edited(ROWS, 4, **{field: value}))
    assert outline(result) == [("BLOCKED", "missing_value", NAMES[field], 4)]


@pytest.mark.parametrize("field", NAMES)
def test_only_the_post_clip_norm_may_be_null_on_both_sides(curves, field):
    rows = edited(ROWS, range(9), **{field: None})
    assert curves(rows, rows).verdict == ("PASS" if field == "grad_norm_post_clip" else "BLOCKED")
    assert curves(ROWS, rows).verdict == "BLOCKED"
    assert curves(ROWS, rows, ignore=[NAMES[field]]).verdict == "PASS"


def test_a_missing_value_does_not_hide_a_fault_in_its_row(curves):
    assert curves(ROWS, edited(ROWS, 4, loss="?", grad_norm_pre_clip=3.0)).verdict == "FAIL"


@pytest.mark.parametrize("step", [None, ..., "8", 7.5, 10**400])
def test_a_row_without_a_step_blocks_and_its_step_is_not_a_fail(curves, step):
    result = curves(ROWS, edited(ROWS, 8, step=step))
    assert result.verdict == "BLOCKED"
    assert 8 in [found.line for found in result.findings]


def test_a_list_of_rates_is_compared_group_by_group(curves):
    assert curves(ROWS, [{**row, "lr": [row["lr"]]} for row in ROWS]).verdict == "PASS"
    groups = edited(ROWS, range(9), lr=[0.1, 0.2])
    result = curves(groups, edited(groups, 6, lr=[0.1, 0.3]))
    assert outline(result) == [("FAIL", "out_of_tolerance", "lr[1]", 6)]
    assert curves(groups, edited(groups, 6, lr=0.1)).verdict == "BLOCKED"


def test_the_last_row_of_a_repeated_step_counts(curves):
    stale = edited(ROWS, 3, loss=math.nan, global_input_sha256=OTHER_BATCH)[:4]
    result = curves(ROWS, stale + ROWS[2:])
    assert result.verdict == "PASS"
    assert "candidate: the last value of a repeated step counts (2 earlier" in result.notes[0]
    assert curves(ROWS, [*ROWS, {**ROWS[2], "loss": 9.0}]).verdict == "FAIL"


def test_rows_pair_by_step(curves):
    assert curves(ROWS, ROWS[::-1]).verdict == "PASS"


@pytest.mark.parametrize(
    ("rows", "step"), [(ROWS[:-1], 8), (ROWS[1:], 1), (ROWS[:3] + ROWS[4:], 4)]
)
def test_a_step_on_one_side_only_fails(curves, rows, step):
    expected = [("FAIL", "missing_steps", None, step)]
    assert outline(curves(ROWS, rows)) == outline(curves(rows, ROWS)) == expected


@pytest.mark.parametrize(
    ("steps", "verdict"),
    [([5, 6, 7, 8], "PASS"), ([5, 7, 8], "BLOCKED"), ([5, 6, 7], "BLOCKED"), ([8, 9], "FAIL")],
)
def test_a_resume_must_cover_the_rest_of_the_baseline(curves, steps, verdict):
    assert curves(ROWS, case_rows(steps), resume=True).verdict == verdict


def test_drift_after_the_inputs_part_is_blocked_and_before_it_fails(curves):
    parted = edited(ROWS, 4, global_input_sha256=OTHER_BATCH)
    assert outline(curves(ROWS, edited(parted, 6, loss=9.0))) == [
        ("BLOCKED", "inputs_differ", "inputs", 4),
        ("BLOCKED", "drift_after_inputs", "loss", 6),
    ]
    assert curves(ROWS, edited(parted, 6, loss=9.0), steps="5:").verdict == "BLOCKED"
    assert curves(ROWS, edited(parted, 3, loss=9.0)).verdict == "FAIL"
    assert curves(ROWS, parted, assume_same_inputs=True).verdict == "BLOCKED"
    assert curves(ROWS, parted, steps=":3").verdict == "PASS"


def test_data_cannot_explain_another_learning_rate(curves):
    result = curves(ROWS, edited(ROWS, 4, global_input_sha256=OTHER_BATCH, lr=1.0))
    assert outline(result)[0] == ("FAIL", "out_of_tolerance", "lr", 4)


def test_probes_that_drift_after_the_inputs_part_are_blocked(tmp_path):
    probe = {"step": 5, "stage": "model_before", "name": "w", "rank": 0, "finite": True}
    for side, value in (("a", 1.0), ("b", 2.0)):
        row = {**probe, "global_shape": [1], "values": [value], "l2": value}
        write(tmp_path / side / "parameter_probes/rank0.jsonl", [row])
    write(tmp_path / "a/metrics.jsonl", ROWS)
    for step, verdict in ((5, "BLOCKED"), (6, "FAIL")):
        write(tmp_path / "b/metrics.jsonl", edited(ROWS, step, global_input_sha256=OTHER_BATCH))
        assert parity_cli.compare_probes(tmp_path / "a", tmp_path / "b").verdict == verdict


@pytest.mark.parametrize("value", ["", None, ..., hashlib.sha256().hexdigest()])
def test_a_hash_that_identifies_nothing_blocks_unless_waived(curves, value):
    rows = edited(ROWS, 2, global_input_sha256=value)
    assert outline(curves(rows, rows)) == [("BLOCKED", "inputs_unknown", "inputs", 2)]
    assert curves(rows, edited(rows, 2, loss=9.0)).verdict == "BLOCKED"
    waived = curves(rows, rows, assume_same_inputs=True)
    assert (waived.verdict, waived.data["inputs_verified"]) == ("PASS", False)
    assert curves(rows, edited(rows, 2, loss=9.0), assume_same_inputs=True).verdict == "FAIL"


@pytest.mark.parametrize("hashes", [("a", "b"), ("é", "è"), ("x" * 99 + "a", "x" * 99 + "b")])
def test_any_text_serves_as_a_hash(curves, hashes):
    first, second = (edited(ROWS, 2, global_input_sha256=text) for text in hashes)
    assert curves(first, first).verdict == "PASS"
    assert outline(curves(first, second)) == [("BLOCKED", "inputs_differ", "inputs", 2)]


def test_a_step_that_the_loss_scaler_skipped_must_be_skipped_by_both(curves):
    skipped = edited(ROWS, 2, step_skipped=True, **dict.fromkeys(NORMS))
    assert curves(skipped, skipped).verdict == "PASS"
    assert outline(curves(ROWS, skipped)) == [("FAIL", "step_skipped", "grad_norm", 2)]


def test_further_scalars_are_listed_until_they_are_chosen(curves):
    rows = edited(ROWS, range(9), accuracy=0.5)
    result = curves(rows, edited(rows, 7, accuracy=0.6))
    assert (result.verdict, result.not_checked[0].name) == ("PASS", "accuracy")
    result = curves(rows, edited(rows, 7, accuracy=0.6), metric="accuracy")
    assert outline(result) == [("FAIL", "out_of_tolerance", "accuracy", 7)]


@pytest.mark.parametrize("tail", ['{"step": 8, "lo', "[1]\n", "8\n", "\x00\x00\x00"])
def test_a_damaged_row_blocks_naming_the_line_and_a_fault_still_fails(curves, tail):
    result = curves(ROWS, jsonl(ROWS[:-1]) + tail)
    assert result.verdict == "BLOCKED"
    assert "candidate, line 8" in result.findings[-1].message
    assert curves(ROWS, jsonl(edited(ROWS, 2, loss=9.0)[:-1]) + tail).verdict == "FAIL"


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + jsonl(ROWS),
        jsonl(ROWS).replace("\n", "\r\n \t\r\n"),
        jsonl(ROWS).rstrip(),
        jsonl(ROWS).encode("utf-16"),
        gzip.compress(jsonl(ROWS).encode(), mtime=0),
    ],
    ids=["mark", "blank-lines", "no-line-end", "utf-16", "gzip"],
)
def test_how_the_file_was_saved_does_not_matter(curves, content):
    assert curves(ROWS, content, require_inputs=True).verdict == "PASS"


@pytest.mark.parametrize("files", [{"metrics.jsonl": ""}, {"prepare/metrics.jsonl": jsonl(ROWS)}])
def test_a_case_with_no_rows_of_its_own_is_blocked(tmp_path, files):
    for name, text in {"trainer_config.resolved.json": "{}", **files}.items():
        write(tmp_path / name, text)
    assert parity_cli.compare_curves(tmp_path, tmp_path).verdict == "BLOCKED"


@pytest.mark.parametrize("save", [json.dumps, as_csv, with_capital_names])
def test_case_rows_saved_in_another_format_are_still_case_evidence(curves, save):
    assert curves(ROWS, save(ROWS)).data["inputs_verified"]
    for change, found in (
        ({"global_input_sha256": digest("other")}, ("BLOCKED", "inputs_differ", "inputs", 3)),
        ({"global_input_sha256": ""}, ("BLOCKED", "inputs_unknown", "inputs", 3)),
        ({"grad_norm_post_clip": 0.5}, ("FAIL", "out_of_tolerance", "grad_norm_post_clip", 3)),
    ):
        assert outline(curves(ROWS, save(edited(ROWS, 3, **change)))) == [found]


def test_case_rows_found_deeper_down_keep_their_hashes(tmp_path):
    write(tmp_path / "a/logs/metrics.jsonl", ROWS)
    write(tmp_path / "b/logs/metrics.jsonl", edited(ROWS, 2, global_input_sha256=OTHER_BATCH))
    assert parity_cli.compare_curves(tmp_path / "a", tmp_path / "b").verdict == "BLOCKED"


@pytest.mark.parametrize("rows", [ROWS, ROWS[:5]])
def test_an_incomplete_recording_neither_passes_nor_fails_for_its_length(tmp_path, rows):
    write(tmp_path / "a/metrics.jsonl", ROWS)
    write(tmp_path / "b/metrics.jsonl", rows)
    write(tmp_path / "b/recording.json", json.dumps({"format_version": 1, "status": "running"}))
    report = parity_cli.compare_curves(tmp_path / "a", tmp_path / "b")
    assert report.verdict == "BLOCKED"
    assert "incomplete" in [found.code for found in report.findings]


@pytest.mark.parametrize(
    "tier",
    [
        {"loss_max_abz": 1},
        {"loss_max_abs": -1},
        {"loss_max_rel": math.nan},
        {"combination": "most"},
        {"combination": None},
    ],
)
def test_a_bad_tolerance_is_a_usage_error(curves, tier):
    with pytest.raises(parity_cli.UsageError):
        curves(ROWS, ROWS, policy=accepting(**tier))


def test_a_null_tier_or_summary_is_undeclared(curves):
    policy = {"acceptance": {"same_topology": None, "parameters": {"summary": None}}}
    assert curves(ROWS, ROWS, policy=policy).verdict == "PASS"
    assert curves(ROWS, edited(ROWS, 1, loss=8.001), policy=policy).verdict == "FAIL"


def test_a_long_failing_run_gives_a_small_report_that_keeps_its_landmarks(curves):
    rows = case_rows(range(1, 6001))
    drifting = edited(edited(rows, range(1234, 6001), loss=8.5), 4321, loss=99.0)
    result = curves(rows, drifting)
    plot = result.curves[0]
    assert (len(result.findings), plot.points, plot.first_failure) == (1, 6000, 1234)
    assert len(plot.steps) <= 1000
    assert {1, 1233, 1234, 4321, 6000} <= set(plot.steps)
