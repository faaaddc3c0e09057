"""What a flag asks for, or a run declares, is held against what was found."""

import json

import pytest

import parity_cli
from tests.curves.runs import as_csv, case_rows, edited, log_rows, loss_at, outline, write
from tests.formats.encoding import event, simple

ROWS = log_rows()
LABELLED = edited(ROWS, range(41), run="old")
EXPORT = "Step,old - loss,new - loss,new2 - loss\n1,2.5,,2.5\n2,2.25,,2.25\n"


@pytest.mark.parametrize("content", [ROWS, LABELLED, EXPORT, case_rows()], ids=range(4))
@pytest.mark.parametrize("run", ["old=new", "new", "=new"])
def test_a_run_that_logged_nothing_has_no_stand_in(curves, content, run):
    assert curves(content, content, run=[run]).verdict == "BLOCKED"


def test_a_run_may_be_chosen_on_one_side(curves):
    both = LABELLED + edited(ROWS, range(41), run="other", loss=1.0)
    assert curves(both, ROWS, run=["old"]).verdict == "PASS"
    assert curves(both, ROWS, run=["old="]).verdict == "PASS"
    assert curves(both, ROWS, run=["old=new"]).verdict == "BLOCKED"
    assert curves(both, edited(ROWS, range(41), rank=0), run=["old"]).verdict == "PASS"


def test_two_names_do_not_choose_one_run(tmp_path):
    file = write(tmp_path / "runs.jsonl", edited(ROWS, range(41), run="run10"))
    assert parity_cli.compare_curves(file, file, run=["run1=run10"]).verdict == "BLOCKED"


def test_a_folder_must_hold_the_run(tmp_path):
    write(tmp_path / "version_0/metrics.csv", as_csv(ROWS))
    verdicts = [
        parity_cli.compare_curves(tmp_path, tmp_path, run=[run]).verdict
        for run in ("version_0", "version_0=version_1")
    ]
    assert verdicts == ["PASS", "BLOCKED"]


def test_a_budget_is_not_met_by_another_run(tmp_path):
    file = write(tmp_path / "runs.jsonl", edited(ROWS, range(41), step_time=1.0))
    policy = {"performance": {"max_step_time_ratio": 1.05}}
    report = parity_cli.compare_performance(file, file, policy=policy, run=["old=new"])
    assert report.verdict == "BLOCKED"


def test_a_metric_cannot_be_asked_for_and_ignored(curves):
    result = curves(ROWS, ROWS, metric=["grad_norm"], ignore=["grad*"])
    assert outline(result) == [("BLOCKED", "nothing_compared", "grad_norm", None)]


def state(reached, logged_to=40):
    history = [{"step": step, "loss": loss_at(step)} for step in range(10, logged_to + 1, 10)]
    declared = {"global_step": reached, "max_steps": 45, "logging_steps": 10}
    return json.dumps({**declared, "log_history": history}, indent=1)


def test_a_trainer_that_stops_between_two_logs_ends_early(curves):
    assert outline(curves(state(45), state(44))) == [("FAIL", "missing_steps", None, 45)]
    assert outline(curves(state(41), state(45))) == [("FAIL", "missing_steps", None, 42)]
    assert curves(state(45), state(44), resume=True).verdict == "BLOCKED"
    assert curves(state(45), state(44), steps=":44").verdict == "PASS"
    assert curves(state(44), state(44)).verdict == "PASS"


def test_a_trainers_events_end_with_its_runtime(curves):
    scalars = {"train/loss": 2.5, "train/epoch": 0.5, "train/learning_rate": 0.125}
    killed = b"".join(event(s, *map(simple, scalars, scalars.values())) for s in (10, 20, 30, 40))
    stopped, complete = (killed + event(s, simple("train/train_runtime", 9)) for s in (42, 45))
    assert outline(curves(complete, killed)) == [("FAIL", "missing_steps", None, 41)]
    assert outline(curves(complete, stopped)) == [("FAIL", "missing_steps", None, 43)]
    assert curves(complete, complete).verdict == "PASS"


def test_a_history_must_reach_the_step_that_its_state_declares(curves):
    assert curves(state(45, 30), state(45, 30)).verdict == "BLOCKED"
    assert curves(state(39, 30), state(39, 30)).verdict == "PASS"


@pytest.mark.parametrize(
    ("candidate", "verdict"),
    [
        (lambda rows: edited(rows, range(3, 41), step_time=float("nan")), "BLOCKED"),
        (lambda rows: edited(rows, range(30, 41), step_time=float("inf")), "BLOCKED"),
        (lambda rows: edited(rows, range(3, 41), step_time=None), "BLOCKED"),
        (lambda rows: edited(rows, range(2, 41), step_time=...), "BLOCKED"),
        (lambda rows: rows[:3], "BLOCKED"),
        (lambda rows: edited(rows, [5, 6, 7, 8], step_time=float("nan")), "BLOCKED"),
        (lambda rows: edited(rows, [5, 6, 7], step_time=float("nan")), "PASS"),
        (lambda rows: edited(rows, [s for s in range(41) if s % 10], step_time=None), "PASS"),
        (lambda rows: rows[:19], "BLOCKED"),
        (lambda rows: rows[:20], "PASS"),
        (lambda rows: rows[-4:], "BLOCKED"),
    ],
)
def test_a_few_steps_do_not_meet_a_budget(tmp_path, candidate, verdict):
    rows = edited(ROWS, range(41), step_time=1.0)
    sides = write(tmp_path / "a.jsonl", rows), write(tmp_path / "b.jsonl", candidate(rows))
    policy = {"performance": {"max_step_time_ratio": 1.05}}
    assert parity_cli.compare_performance(*sides, policy=policy).verdict == verdict
