"""Two folders that each hold many runs."""

import json

import pytest

from parity_cli import compare, compare_configs, compare_curves
from tests.curves.runs import as_csv, case_rows, edited, log_rows, write
from tests.formats.encoding import event, simple

ROWS = log_rows()
OFF = edited(ROWS, 7, loss=9.0)


def golden(rows):
    values = {str(row["step"]): round(row["loss"], 5) for row in rows}
    return json.dumps({"lm loss": {"start_step": 1, "step_interval": 1, "values": values}})


def folders(root, baseline, candidate):
    for side, files in (("a", baseline), ("b", candidate)):
        for path, content in files.items():
            render = as_csv if path.endswith(".csv") else golden if path.endswith(".json") else list
            write(root / side / path, content if isinstance(content, str) else render(content))
    return root / "a", root / "b"


def rows_of(report):
    return {case.name: str(case.report.verdict) for case in report.cases}


@pytest.mark.parametrize("command", [compare, compare_curves])
@pytest.mark.parametrize(
    ("first", "second", "names"),
    [
        ("x/metrics.jsonl", "y/metrics.jsonl", ("x", "y")),
        ("x.csv", "y.csv", ("x.csv", "y.csv")),
        ("x.json", "y.json", ("x.json", "y.json")),
        ("x/golden_values.json", "y/golden_values.json", ("x", "y")),
        ("gpt/x/golden_values.json", "t5/y/golden_values.json", ("gpt/x", "t5/y")),
        ("x/golden_values_a.json", "x/golden_values_b.json", None),
        ("x/metrics.jsonl", "y/train.csv", ("x", "y")),
    ],
)
def test_runs_pair_by_their_path(tmp_path, command, first, second, names):
    one, other = names or (first, second)
    files = {first: ROWS, second: OFF}
    report = command(*folders(tmp_path, files, files))
    assert (report.verdict, rows_of(report)) == ("PASS", {one: "PASS", other: "PASS"})

    report = command(*folders(tmp_path, files, {second: edited(OFF, 9, loss=1.0)}))
    assert (report.verdict, rows_of(report)) == ("FAIL", {one: "PASS", other: "FAIL"})
    assert (report.findings[0].step, report.cases[1].report.first_divergence.step) == (9, 9)


@pytest.mark.parametrize("order", [1, -1])
def test_a_run_on_one_side_is_blocked_until_it_is_ignored(tmp_path, order):
    sides = folders(tmp_path, {"x.csv": ROWS, "y.csv": OFF}, {"x.csv": ROWS})[::order]
    report = compare_curves(*sides)
    assert (report.verdict, rows_of(report)) == ("BLOCKED", {"x.csv": "PASS", "y.csv": "BLOCKED"})
    assert compare_curves(*sides, ignore="y.csv").passed
    assert compare_curves(*sides, ignore="*.csv").verdict == "BLOCKED"


def test_an_emptied_run_is_blocked(tmp_path):
    sides = folders(tmp_path, {"x.csv": ROWS, "y.csv": OFF}, {"x.csv": ROWS, "y.csv": ""})
    assert rows_of(compare_curves(*sides)) == {"x.csv": "PASS", "y.csv": "BLOCKED"}


@pytest.mark.parametrize(("path", "row"), [("config.yaml",) * 2, ("x/config.yaml", "x")])
def test_the_configs_of_the_runs_and_beside_them_count(tmp_path, path, row):
    runs = {"x/metrics.jsonl": case_rows(), "y/metrics.jsonl": ROWS, "notes.txt": "hello"}
    report = compare(*folders(tmp_path, runs | {path: "lr: 1"}, runs | {path: "lr: 2"}))
    assert [name for name, verdict in rows_of(report).items() if verdict != "PASS"] == [row]
    assert (report.verdict, [item.name for item in report.not_checked]) == ("FAIL", ["notes.txt"])


def test_one_run_stays_one_run(tmp_path):
    copies = {"tb/metrics.jsonl": ROWS, "console/train.csv": ROWS}
    logged_twice = {"train.csv": ROWS, "out/metrics.jsonl": ROWS}
    table = "id,a,b\n1,0.5,0.7\n2,0.6,0.1\n3,0.3,0.2\n"
    with_results = {"metrics.jsonl": ROWS, "results/a.csv": table, "results/b.csv": table}
    for number, files in enumerate((copies, logged_twice, with_results)):
        report = compare_curves(*folders(tmp_path / str(number), files, files))
        assert (report.verdict, report.cases) == ("PASS", [])


def test_runs_of_other_names_are_chosen_with_the_flag(tmp_path):
    sides = folders(tmp_path, {"x.csv": ROWS, "y.csv": OFF}, {"v.csv": ROWS, "w.csv": OFF})
    assert "--run" in compare_curves(*sides).findings[0].details["next"]
    assert compare_curves(*sides, run="x.csv=v.csv").passed


def test_each_run_has_its_own_control(tmp_path, parity):
    def runs(factor):
        return {f"{n}.csv": [r | {"loss": n * factor * r["loss"]} for r in ROWS] for n in (1, 2)}

    sides = folders(tmp_path, runs(1), runs(1 + 1e-7))
    control, _ = folders(tmp_path / "control", runs(1 - 1e-7), {})
    assert parity("compare-curves", *sides).code == 1
    assert parity("compare-curves", *sides, "--control", control).code == 0


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [
        ("gpt/small/metrics.jsonl", "gpt/large/metrics.jsonl", "BLOCKED"),
        ("gpt/golden_values_a100.json", "gpt/golden_values_h100.json", "BLOCKED"),
        ("gpt/logs/version_0/metrics.csv", "gpt/logs/version_1/metrics.csv", "PASS"),
        ("gpt/job-1.csv", "gpt/job-2.csv", "PASS"),
    ],
)
def test_another_run_cannot_stand_in_for_the_only_one_of_a_group(tmp_path, ours, theirs, verdict):
    shared = {"t5/metrics.jsonl": OFF}
    sides = folders(tmp_path, shared | {ours: ROWS}, shared | {theirs: ROWS})
    assert compare_curves(*sides).verdict == verdict


@pytest.mark.parametrize("command", [compare, compare_curves])
@pytest.mark.parametrize(("log", "top"), [("metrics.jsonl", "."), ("train.csv", "train.csv")])
def test_a_log_at_the_top_does_not_hide_the_runs_below(tmp_path, command, log, top):
    files = {log: ROWS, f"x/{log}": OFF, f"y/{log}": OFF}
    for number, (path, row) in enumerate(((log, top), (f"y/{log}", "y"))):
        sides = folders(tmp_path / str(number), files, files | {path: edited(OFF, 9, loss=1.0)})
        assert rows_of(command(*sides)) == dict.fromkeys((top, "x", "y"), "PASS") | {row: "FAIL"}


@pytest.mark.parametrize("below", [OFF, log_rows(range(41, 61))], ids=["another", "later"])
@pytest.mark.parametrize(
    ("top", "log"),
    [("metrics.jsonl",) * 2, ("train.csv",) * 2, ("train.csv", "metrics.jsonl")],
)
def test_a_log_at_the_top_and_one_run_below_both_count(tmp_path, top, log, below):
    files = {top: ROWS, f"x/{log}": below}
    assert compare(*folders(tmp_path, files, files)).passed
    for path, rows in files.items():
        step = rows[8]["step"]
        report = compare(*folders(tmp_path, files, files | {path: edited(rows, step, loss=1.0)}))
        assert (report.verdict, report.findings[0].step) == ("FAIL", step)


@pytest.mark.parametrize("name", ["x", "2031-03-04"])
def test_a_run_below_counts_though_its_loss_is_that_of_the_top(tmp_path, name):
    files = {"metrics.jsonl": ROWS, f"{name}/metrics.jsonl": ROWS}
    changed = {f"{name}/metrics.jsonl": edited(ROWS, 7, grad_norm=9.0)}
    report = compare_curves(*folders(tmp_path, files, files | changed))
    assert (rows_of(report), report.findings[0].step) == ({".": "PASS", name: "FAIL"}, 7)


def test_the_log_of_a_job_beside_its_run_is_named(tmp_path):
    run = {"out/metrics.jsonl": ROWS}
    report = compare_curves(*folders(tmp_path, run | {"job-1.csv": OFF}, run | {"job-2.csv": OFF}))
    assert (report.verdict, "and not job-1.csv" in str(report.checks[0].notes)) == ("PASS", True)


def test_configs_alone_have_a_row_for_each_run(tmp_path):
    runs = {"x/train.csv": ROWS, "y/train.csv": OFF, "z/train.csv": OFF, "x/config.yaml": "lr: 1"}
    sides = folders(tmp_path, runs | {"y/config.yaml": "lr: 1"}, runs | {"y/config.yaml": "lr: 2"})
    report = compare_configs(*sides)
    assert rows_of(report) == {"x": "PASS", "y": "FAIL"}
    assert [item.name for item in report.not_checked] == ["z"]


def test_the_launches_that_a_tracker_kept_are_parts_of_the_run(tmp_path):
    for side in "ab":
        write(tmp_path / side / "metrics.jsonl", ROWS)
        for launch in (1, 2):
            path = tmp_path / side / f"runs/{side}{launch}/events.out.tfevents.{launch}.host"
            write(path, b"".join(event(step, simple("loss", launch / step)) for step in (1, 2, 3)))
    report = compare(tmp_path / "a", tmp_path / "b")
    assert (report.verdict, report.cases) == ("PASS", [])
