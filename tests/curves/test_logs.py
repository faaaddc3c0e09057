"""The rules for other tools' logs."""

import json
import math

import numpy as np
import pytest

import parity_cli
from tests.curves.runs import case_rows, edited, log_rows, loss_at, outline, trainer_state, write

ROWS = log_rows()
LOSSES = [row["loss"] for row in ROWS]


def csv(**columns):
    rows = zip(*columns.values(), strict=True)
    return "\n".join([",".join(columns), *(",".join(map(str, row)) for row in rows)]) + "\n"


def printed(values, form):
    return csv(step=range(1, len(values) + 1), loss=[format(value, form) for value in values])


def test_logs_are_judged_on_their_numbers_and_say_so(curves):
    result = curves(ROWS, ROWS)
    assert (result.verdict, result.compared) == ("PASS", 40)
    assert any(note.startswith("inputs not verified") for note in result.notes)
    assert curves(ROWS, ROWS, require_inputs=True).verdict == "BLOCKED"


@pytest.mark.parametrize("name", ["loss", "grad_norm", "lr"])
def test_all_three_are_gates_but_only_the_loss_is_required(curves, name):
    wrong = edited(ROWS, 9, **{name: 0.5})
    assert outline(curves(ROWS, wrong)) == [("FAIL", "out_of_tolerance", name, 9)]
    result = curves(ROWS, edited(ROWS, range(41), **{name: ...}))
    assert result.verdict == ("BLOCKED" if name == "loss" else "PASS")
    assert (name, "only in the baseline") in [(n.name, n.reason) for n in result.not_checked]


def test_a_bound_that_dwarfs_a_curve_is_pointed_out(curves):
    assert "the limit on lr exceeds its every value" in " ".join(
        curves(ROWS, ROWS, atol=0.01).notes
    )
    assert "exceeds" not in " ".join(curves(ROWS, ROWS, rtol=0.01).notes)


def test_a_case_compares_with_a_log(curves):
    log = [{"step": row["step"], "train/loss": 8.0, "grad_norm": 2.0} for row in case_rows()]
    assert curves(case_rows(), log).verdict == "PASS"
    assert outline(curves(edited(log, 3, grad_norm=4.0), case_rows()))[0][2:] == ("grad_norm", 3)
    assert curves(edited(case_rows(), 8, loss=None), log).verdict == "BLOCKED"


def test_several_losses_are_listed_until_one_is_chosen(curves):
    rows = [{"step": step, "g_loss": 1.0 * step, "d_loss": 2.0} for step in range(1, 5)]
    result = curves(rows, rows)
    assert (result.verdict, result.findings[0].code) == ("BLOCKED", "ambiguous")
    assert "g_loss, d_loss" in result.findings[0].message
    other = edited(rows, 2, d_loss=3.0)
    assert curves(rows, other, metric="g_loss").verdict == "PASS"
    assert outline(curves(rows, other, metric="d_loss")) == [
        ("FAIL", "out_of_tolerance", "loss", 2)
    ]


def test_a_chosen_metric_is_added_and_required(curves):
    first, second = edited(ROWS, range(41), acc=0.5), edited(ROWS, range(41), top1=0.5)
    assert curves(first, second, metric="acc=top1").verdict == "PASS"
    assert curves(first, edited(second, 4, top1=0.6), metric="acc=top1").findings[0].name == "acc"
    assert curves(first, edited(second, 4, loss=0.6), metric="acc=top1").verdict == "FAIL"
    assert curves(first, second, metric="acc").verdict == "BLOCKED"
    assert curves(first, second, policy={"curves": {"metrics": ["acc"]}}).verdict == "BLOCKED"


def test_several_runs_in_one_file_need_a_choice(curves):
    export = csv(Step=[1, 2], **{"old - loss": [3.0, 2.0], "new - loss": [3.0, 2.5]})
    assert "--run" in curves(export, export).findings[0].details["next"]
    assert curves(export, export, run="old").verdict == "PASS"
    assert outline(curves(export, export, run="old=new")) == [
        ("FAIL", "out_of_tolerance", "loss", 2)
    ]


def test_a_pattern_reads_any_log(curves):
    log = "".join(f"<{row['step']}> cost {row['loss']!r}\n" for row in ROWS)
    pattern = r"<(?P<step>\d+)> cost (?P<loss>\S+)"
    assert curves(ROWS, log, pattern=pattern).verdict == "PASS"
    assert curves(edited(ROWS, 7, loss=1.0), log, pattern=pattern).findings[0].step == 7


def test_another_interval_compares_the_shared_steps_and_counts_them(curves):
    result = curves(log_rows(range(1, 45)), log_rows(range(5, 41, 5)))
    assert (result.verdict, result.compared) == ("PASS", 8)
    assert any("8 shared steps, of 44 in the baseline" in note for note in result.notes)


@pytest.mark.parametrize(
    ("whole", "part", "verdict", "step"),
    [
        pytest.param(range(1, 41), range(1, 40), "FAIL", 40, id="one-short"),
        pytest.param(range(1, 46), range(5, 41, 5), "FAIL", 41, id="one-log-short"),
        pytest.param([10, 20, 30, 40, 47], [10, 20, 30, 40, 43], "FAIL", 47, id="other-last-step"),
        pytest.param(range(1, 41), [1], "FAIL", 2, id="one-point"),
        pytest.param(range(1, 41), range(21, 41), "BLOCKED", 1, id="late-start"),
        pytest.param(range(1, 41), [*range(1, 9), *range(12, 41)], "BLOCKED", 9, id="hole"),
    ],
)
def test_steps_that_a_run_should_have_logged(curves, whole, part, verdict, step):
    for sides in ((whole, part), (part, whole)):
        assert outline(curves(*map(log_rows, sides))) == [(verdict, "missing_steps", None, step)]


def test_an_extra_first_log_is_no_late_start(curves):
    assert curves(log_rows([1, 10, 20, 30]), log_rows([10, 20, 30])).verdict == "PASS"


def test_steps_and_resume_narrow_the_range(curves):
    assert curves(ROWS, ROWS[:30], steps="1:30").compared == 30
    assert curves(ROWS, ROWS[:30], steps=":30").verdict == "PASS"
    assert curves(ROWS, ROWS[:30], steps="1:31").verdict == "FAIL"
    assert curves(ROWS, ROWS, steps="50:60").verdict == "BLOCKED"
    assert curves(ROWS, ROWS[20:], resume=True).verdict == "PASS"
    assert curves(ROWS, ROWS[20:30], resume=True).verdict == "BLOCKED"


@pytest.mark.parametrize(
    "options", [{"steps": "5"}, {"steps": "9:1"}, {"metric": "a="}, {"run": ["a", "b", "c"]}]
)
def test_a_malformed_flag_is_a_usage_error(curves, options):
    with pytest.raises(parity_cli.UsageError):
        curves(ROWS, ROWS, **options)


def test_no_shared_step_blocks_with_an_offset_that_fits(curves):
    baseline = log_rows(range(10, 41, 10))
    candidate = [{**row, "step": row["step"] - 1} for row in baseline]
    (found,) = curves(baseline, candidate).findings
    assert (found.verdict, found.code) == ("BLOCKED", "no_shared_step")
    assert found.details["next"].endswith("--step-offset 1")
    assert curves(baseline, candidate, step_offset=1).verdict == "PASS"


def test_counting_from_zero_fails_with_a_hint(curves):
    result = curves(ROWS, [{**row, "step": row["step"] - 1} for row in ROWS])
    assert result.verdict == "FAIL"
    assert "the steps would line up with --step-offset 1" in result.notes


def test_rows_with_no_step_pair_by_order_only_if_the_counts_are_equal(curves):
    rows = log_rows([10, 20, 30])
    bare = [{"loss": row["loss"]} for row in rows]
    assert curves(bare, rows).verdict == "PASS"
    assert curves(bare, edited(rows, 20, loss=1.0)).findings[0].step == 20
    assert outline(curves(rows, bare[:2])) == [("BLOCKED", "no_steps", "loss", None)]


def test_a_damaged_tail_is_no_early_end(curves):
    assert curves(ROWS, "".join(f"{json.dumps(row)}\n" for row in ROWS)[:-200]).verdict == "BLOCKED"


def test_a_non_finite_value_fails_at_a_step_that_only_one_side_logged(curves):
    result = curves(log_rows(range(5, 41, 5)), edited(ROWS, 7, loss=math.nan))
    assert outline(result) == [("FAIL", "non_finite", "loss", 7)]


@pytest.mark.parametrize("other", [ROWS, trainer_state(LOSSES, 5), trainer_state(LOSSES, 4)])
def test_interval_means_are_averaged_again(curves, other):
    result = curves(trainer_state(LOSSES, 10), other)
    assert result.verdict == "PASS"
    assert any("averaged to match" in note for note in result.notes)
    wrong = [loss + 1e-3 * (index == 12) for index, loss in enumerate(LOSSES)]
    assert outline(curves(other, trainer_state(wrong, 10)))[0][::3] == ("FAIL", 20)


def test_means_against_sparse_single_values_are_blocked(curves):
    result = curves(trainer_state(LOSSES, 10), log_rows(range(5, 41, 5)))
    assert outline(result) == [("BLOCKED", "interval_mean", "loss", 10)]


def test_a_resumed_trainer_compares_its_means(curves):
    state = json.loads(trainer_state(LOSSES, 5))
    resumed = json.dumps({**state, "log_history": state["log_history"][4:]})
    for baseline, compared in ((trainer_state(LOSSES, 5), 4), (trainer_state(LOSSES, 10), 2)):
        result = curves(baseline, resumed, resume=True)
        assert (result.verdict, result.compared) == ("PASS", compared)


@pytest.mark.parametrize(
    ("form", "unit", "said"), [(".4f", 1e-4, "4 decimals"), (".5E", 1e-5, "6 significant digits")]
)
def test_a_printed_value_equals_the_full_one_that_rounds_to_it(curves, form, unit, said):
    text = printed(LOSSES, form)
    shown = float(format(LOSSES[9], form))
    result = curves(text, edited(ROWS, 10, loss=shown + 0.45 * unit))
    assert result.verdict == "PASS"
    assert any(said in note for note in result.notes)
    assert curves(text, edited(ROWS, 10, loss=shown + 0.55 * unit)).findings[0].step == 10
    assert curves(text, printed([*LOSSES[:9], shown + unit, *LOSSES[10:]], form)).verdict == "FAIL"


def test_two_printed_precisions_agree(curves):
    assert curves(printed(LOSSES, ".3f"), printed(LOSSES, ".5f")).verdict == "PASS"


def test_float32_equals_the_full_value_but_not_its_neighbour(curves):
    narrow = [{**row, "loss": float(np.float32(row["loss"]))} for row in ROWS]
    assert curves(ROWS, narrow).verdict == "PASS"
    neighbour = float(np.nextafter(np.float32(loss_at(5)), np.float32(9)))
    assert curves(ROWS, edited(narrow, 5, loss=neighbour)).verdict == "FAIL"
    assert curves(narrow, edited(narrow, 5, loss=neighbour)).verdict == "FAIL"


def test_one_value_with_few_digits_sets_no_precision(curves):
    assert curves(edited(ROWS, 3, loss=8.0), edited(ROWS, 3, loss=8.001)).verdict == "FAIL"


def test_a_guessed_precision_does_not_excuse_a_copy_with_one_value_nudged(curves):
    rounded = [{**row, "loss": round(row["loss"], 3)} for row in ROWS]
    assert curves(rounded, ROWS).verdict == "PASS"
    assert curves(rounded, edited(rounded, 5, loss=rounded[4]["loss"] + 1.23e-7)).verdict == "FAIL"


def test_case_evidence_has_no_stored_precision(curves):
    full = [{**row, "loss": loss_at(row["step"])} for row in case_rows(range(1, 41))]
    rounded = [{**row, "loss": round(row["loss"], 4)} for row in full]
    assert curves(rounded, ROWS, ignore=["grad_norm", "lr"]).verdict == "FAIL"
    assert curves(rounded, full).verdict == "FAIL"


def test_inspect_lists_every_scalar_under_its_role_or_its_key(tmp_path):
    rows = [{"step": step, "lm loss": 9.0 - step, "acc": 0.5} for step in (1, 2, 3)]
    found = parity_cli.inspect(write(tmp_path / "log.jsonl", rows))["curves"]
    facts = {"source_key": "lm loss", "count": 3, "first_step": 1, "last_step": 3}
    assert list(found) == ["loss", "acc"]
    assert found["loss"].items() >= {**facts, "first": 8.0, "last": 6.0}.items()
    case = write(tmp_path / "case/metrics.jsonl", edited(case_rows(), 8, acc=0.5)).parent
    found = parity_cli.inspect(case)["curves"]
    assert (found["grad_norm"]["source_key"], found["acc"]["count"]) == ("grad_norm_pre_clip", 1)
