import math

import pytest

import parity_cli
from tests.curves.runs import case_rows, jsonl, log_rows, write


def rows(times, memory=None):
    return [
        {
            "step": step,
            "step_time_seconds": seconds,
            "tokens_per_second": seconds and 1000 / seconds,
            "peak_memory_allocated_bytes": memory,
        }
        for step, seconds in enumerate(times, 1)
    ]


STEADY = rows([9.0, 1.0, 1.0, 1.0], memory=100)


@pytest.fixture
def cases(tmp_path):
    """Two cases with equal curves and these performance rows. None writes no file."""

    def make(*contents):
        for side, content in zip("ab", contents, strict=True):
            write(tmp_path / side / "cases/runtime/metrics.jsonl", case_rows())
            if content is not None:
                write(tmp_path / side / "cases/runtime/performance.jsonl", content)
        return tmp_path / "a", tmp_path / "b"

    return make


def performance(sides, **keys):
    return parity_cli.compare_performance(*sides, policy={"performance": keys}).checks[0]


def test_figures_leave_out_the_warm_up(cases):
    sides = cases(rows([99.0, *map(float, range(10, 0, -1))]), STEADY)
    figures = performance(sides).data["baseline"]
    assert figures["steady_steps"] == 10
    assert (figures["step_time_p50_seconds"], figures["step_time_p90_seconds"]) == (5.5, 9.0)
    assert figures["samples_per_second_p50"] is None
    assert performance(sides, warmup_steps=0).data["baseline"]["step_time_p90_seconds"] == 10.0
    assert performance(sides, warmup_steps=4).verdict == "BLOCKED"


@pytest.mark.parametrize("seconds", [None, math.nan])
def test_a_row_with_no_step_time_is_left_out_with_a_note(cases, seconds):
    result = performance(cases(STEADY, rows([9.0, 1.0, seconds, 3.0])))
    assert (result.verdict, result.data["candidate"]["step_time_p50_seconds"]) == ("PASS", 2.0)
    assert "candidate: 1 row with no usable step time left out" in result.notes


def test_memory_is_the_peak_over_all_ranks_and_rows_or_else_of_the_one_file(cases):
    sides = cases(STEADY, STEADY)
    write(sides[1] / "cases/runtime/performance_rank0.jsonl", STEADY)
    write(sides[1] / "cases/runtime/performance_rank10.jsonl", rows([1.0], 700) + STEADY[1:])
    data = performance(sides).data
    assert [data[side]["peak_memory_allocated_bytes"] for side in data] == [100, 700]


def test_a_negative_warm_up_is_a_usage_error(cases):
    with pytest.raises(parity_cli.UsageError):
        performance(cases(STEADY, STEADY), warmup_steps=-1)


def test_without_a_budget_nothing_is_gated(cases, parity):
    sides = cases(STEADY, rows([9.0, 50.0, 50.0]))
    run = parity("compare-performance", *sides)
    assert run.code == 0
    assert "nothing was gated" in run.out
    assert (performance(sides).gated, performance(sides).compared) == (False, 0)
    assert parity("compare", *sides, "--skip", "curves").code == 3


@pytest.mark.parametrize(
    ("budget", "on_the_limit", "beyond"),
    [
        ({"max_step_time_ratio": 1.25}, rows([9.0, 1.25, 1.25]), rows([9.0, 1.26, 1.26])),
        ({"max_step_time_p90_ratio": 2}, rows([9.0, 1.0, 1.0, 2.0]), rows([9.0, 1.0, 1.0, 2.1])),
        ({"min_throughput_ratio": 0.5}, rows([9.0, 2.0]), rows([9.0, 2.01])),
        ({"max_memory_ratio": 1.5}, rows([1.0, 1.0], 150), rows([1.0, 1.0], 151)),
    ],
)
def test_a_budget_gates(cases, budget, on_the_limit, beyond):
    within = performance(cases(STEADY, on_the_limit), **budget)
    assert (within.verdict, within.gated, within.compared) == ("PASS", True, 1)
    report = parity_cli.compare(*cases(STEADY, beyond), policy={"performance": budget})
    assert (report.verdict, report.findings[0].code) == ("FAIL", "over_budget")


def test_a_budget_with_nothing_to_measure_is_blocked(cases):
    sides = cases(STEADY, rows([1.0, 1.0]))
    assert performance(sides, max_step_time_ratio=2, max_memory_ratio=2).verdict == "BLOCKED"


@pytest.mark.parametrize("content", [None, "", jsonl(STEADY)[:-9]])
def test_missing_or_damaged_figures_block_only_where_they_were_asked_for(cases, content):
    sides = cases(STEADY, content)
    assert parity_cli.compare(*sides).verdict == "PASS"
    assert parity_cli.compare_performance(*sides).verdict == "BLOCKED"
    for policy in ({"required": ["performance"]}, {"performance": {"max_step_time_ratio": 9}}):
        assert parity_cli.compare(*sides, policy=policy).verdict == "BLOCKED"


def test_a_figure_logged_once_is_the_whole_runs(tmp_path):
    log = write(tmp_path / "log.jsonl", [*log_rows(), {"step": 40, "samples_per_second": 8.0}])
    result = performance((log, log))
    assert (result.verdict, result.data["baseline"]["samples_per_second_p50"]) == ("PASS", 8.0)


def test_a_logs_timing_column_is_read_in_its_unit(cases, tmp_path):
    log = write(tmp_path / "log.jsonl", [{**row, "step_time_ms": 1500.0} for row in log_rows()])
    result = performance((cases(STEADY, None)[0], log), max_step_time_ratio=1.4)
    assert (result.verdict, result.findings[0].data["candidate"]) == ("FAIL", 1.5)
