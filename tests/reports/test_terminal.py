import io
import math
import sys

import pytest
from msgspec.structs import replace

from parity_cli import compare
from parity_cli.model.finding import blocked, fail
from parity_cli.model.report import conclude
from parity_cli.model.verdict import Verdict
from parity_cli.reports.inspection import print_inspection
from parity_cli.reports.plots import gap_plot
from parity_cli.reports.screen import plain
from parity_cli.reports.terminal import format_report, print_report
from tests.command import ROOT
from tests.reports import samples


class Screen(io.TextIOWrapper):
    def isatty(self):
        return True


@pytest.fixture
def printed(monkeypatch):
    def capture(report, *, terminal=False, encoding="utf-8", verbose=False, **environment):
        stream = (Screen if terminal else io.TextIOWrapper)(io.BytesIO(), encoding=encoding)
        with monkeypatch.context() as patch:
            for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
                patch.delenv(name, raising=False)
            for name, value in {"COLUMNS": "80", "TERM": "xterm", **environment}.items():
                patch.setenv(name, value)
            patch.setattr(sys, "stdout", stream)
            print_report(report, verbose=verbose)
        stream.seek(0)
        return stream.read()

    return capture


def test_the_last_lines_hold_the_verdict_the_divergence_and_the_cause():
    closing = format_report(samples.failing()).split("\n\n")[-1]

    assert closing.startswith("FAIL      the runs differ in curves, tensors and ops")
    assert "step 41, forward, model.layers.5.mlp" in closing
    assert "2 × baseline" in closing
    assert "batches (no evidence on either side)" in closing


def test_a_pass_says_what_was_compared_under_which_limit():
    text = format_report(samples.passing())

    for fact in ("200 values compared", "atol=0.001 (parity.toml)", "inputs not verified", "ops ("):
        assert fact in text


def test_a_flood_of_failures_fits_a_screen_and_hides_no_blocked():
    findings = [fail("differs", f"step {step} differs", step=step) for step in range(7, 500)]
    findings.append(blocked("damaged", "shard 3 is missing", "copy it"))
    report = samples.report_of(conclude("curves", findings, compared=10**6, unlisted=999_506))

    text = format_report(report)

    assert len(text.splitlines()) <= 24
    for fact in ("step 7 differs", "shard 3 is missing", "999,995 more findings"):
        assert fact in text
    assert "step 90 differs" in format_report(report, verbose=True)


def test_of_two_failing_checks_the_first_divergence_is_on_the_last_screen(printed):
    cases = ROOT / "fixtures/cases"
    report = compare(cases / "baseline", cases / "faulty", rtol=1e-5)

    lines = printed(report, terminal=True, NO_COLOR="1").splitlines()

    screen = "\n".join(lines[-24:])
    for fact in ("FAIL      probes", "first   step 3", "worst", "limit", "passes", "likely cause"):
        assert fact in screen
    assert len(lines) <= 40
    assert "\n".join(lines).count("mlp.weight, main_grad_before_clip") == 1


def test_a_later_finding_keeps_its_source_line():
    findings = [fail("differs", f"at {n}", details={"source": f"net.py:{n}"}) for n in (3, 9)]

    assert "net.py:9" in format_report(samples.report_of(conclude("ops", findings, compared=5)))


def test_repeated_layers_fold_with_the_worst_first():
    lines = format_report(samples.report_of(samples.tensors_check())).splitlines()

    folded = [line.split()[-1] for line in lines if line.startswith("  7/12")]
    assert folded == ["model.layers.11.mlp.down.weight", "model.layers.11.mlp.up.weight"]
    assert "  layers  0 ·····▆▇▇████ 11" in lines


@pytest.mark.parametrize("allowed", [1e-3, 0.0], ids=["bounded", "exact"])
def test_the_plot_rises_above_the_limit_where_the_curve_first_fails(allowed):
    rows = plain(gap_plot(samples.curve(steps=60, bad_from=31, allowed=allowed))).splitlines()

    limit = next(index for index, row in enumerate(rows) if "┼" in row)
    just_above = rows[limit - 1].partition("│")[2]
    assert (len(just_above) - len(just_above.lstrip()), len(just_above)) == (30, 60)


@pytest.mark.parametrize(("gap", "mark"), [(math.nan, "!"), (math.nextafter(1e-3, 1), "█")])
def test_one_bad_step_among_many_is_plotted(gap, mark):
    curve = samples.curve(steps=5_000)
    curve.gap[2_500] = gap

    top_row = plain(gap_plot(replace(curve, verdict=Verdict.FAIL))).splitlines()[1]

    assert top_row.partition("│")[2] == " " * 30 + mark


def test_ungated_performance_never_says_pass():
    text = format_report(samples.report_of(samples.performance_check()))

    assert "nothing was gated" in text and "+10.0%" in text
    assert "PASS" not in text


def test_a_matrix_is_a_grid_of_cases_by_checks():
    rows = [line.split() for line in format_report(samples.matrix()).splitlines()]

    assert ["verdict", "configs", "curves", "tensors", "ops", "performance", "case"] in rows
    assert ["BLOCKED", "PASS", "BLOCKED", "-", "-", "-", "resumed"] in rows


def test_a_matrix_keeps_findings_that_belong_to_no_case():
    matrix = samples.matrix()
    stray = blocked("launch_failed", "tp8: the launch failed", "launch it again")
    check = conclude("matrix", [*matrix.findings, stray], compared=3)

    text = format_report(replace(matrix, checks=[check]))

    assert "tp8: the launch failed" in text and "tp2: it differs" not in text


def test_a_pipe_gets_whole_names_and_no_colour(printed):
    prefix = "very_long_module." * 12 + "layers"

    text = printed(samples.report_of(samples.tensors_check(prefix=prefix)))

    assert f"{prefix}.11.mlp.down.weight" in text
    assert "\x1b" not in text


@pytest.mark.parametrize("report", [samples.failing("long.name." * 20), samples.matrix()])
def test_a_terminal_of_80_columns_is_never_overrun(printed, report):
    text = printed(report, terminal=True, verbose=True, NO_COLOR="1")

    assert max(map(len, text.splitlines())) <= 80
    assert "\x1b" not in text


def test_a_terminal_gets_colour(printed):
    assert "\x1b[1;31mFAIL" in printed(samples.failing(), terminal=True)


@pytest.mark.parametrize("terminal", [False, True])
def test_an_ascii_output_gets_ascii_plots(printed, terminal):
    text = printed(samples.failing("größe"), terminal=terminal, encoding="ascii")

    assert "####" in text and "2 x baseline" in text and r"gr\xf6\xdfe" in text
    assert "\\u" not in text


@pytest.mark.parametrize("terminal", [False, True])
def test_markup_and_escape_codes_in_a_name_stay_text(printed, terminal):
    report = samples.failing(samples.HOSTILE)

    text = printed(report, terminal=terminal, verbose=True, NO_COLOR="1", COLUMNS="500")

    assert "[/x][bold]" in text and r"\x1b[31m\x00\n# h" in text
    assert not {"\x1b", "\x00", "\u202e"} & set(text)


def test_inspection_shows_known_and_unknown_sections(capsys):
    loss = {"source_key": "lm loss", "count": 50, "first_step": 1, "last_step": 50}
    tree = [{"depth": 1, "kind": "op", "text": "aten::mm", "source": "net.py:3"}]
    found = {
        "path": "runs/a",
        "curves": {"loss": {**loss, "first": 10.9, "last": "nan"}},
        "tensors": {f"h.{n}.weight": {"shape": [8, 4], "dtype": "bfloat16"} for n in range(50)},
        "ops": [{"rank": 0, "tree": tree, "tree_total": 3}],
        "novel": {"ranks": [0, 1], "inner": {"deeper": {"key": "[/x]"}}},
        "problems": [{"message": "a.npz: cut short", "next": "copy it"}],
    }

    print_inspection(found)
    text = capsys.readouterr().out
    print_inspection(found, verbose=True)

    for fact in ("loss (read from lm loss)", "h.*.weight (50 tensors)", "    aten::mm  net.py:3"):
        assert fact in text
    for fact in ("ranks: 0, 1", "deeper: key [/x]", "BLOCKED   a.npz: cut short", "2 more lines"):
        assert fact in text
    assert "h.49.weight" in capsys.readouterr().out
