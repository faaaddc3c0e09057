"""Report files, `parity report` and `parity init`."""

import json
import math
import re
import tomllib
from pathlib import Path

import pytest

import parity_cli
from parity_cli.reports.formats import render
from parity_cli.terms.loading import parse_policy, read_policy
from parity_cli.terms.policy import Policy
from tests.reports import samples


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("verdict", "code"), [("PASS", 0), ("FAIL", 1), ("BLOCKED", 3)])
def test_a_saved_report_renders_the_same_without_its_evidence(parity, logs, verdict, code):
    def flags(folder):
        formats = ("json", "junit", "markdown", "html")
        return [word for format in formats for word in (f"--{format}", f"{folder}/{format}")]

    first = parity("compare-curves", logs["PASS"], logs[verdict], *flags("first"))
    for log in logs.values():
        log.unlink()
    again = parity("report", "first/json", *flags("again"))

    assert (again.code, again.out) == (code, first.out)
    for written in Path("first").iterdir():
        assert Path("again", written.name).read_bytes() == written.read_bytes()


def test_a_matrix_with_non_finite_numbers_survives_saving():
    matrix = samples.matrix()
    matrix.cases[1].report.check("curves").curves[0].gap[50:52] = math.nan, math.inf
    parity_cli.report(matrix, json="saved.json")

    assert render(parity_cli.report("saved.json"), "html") == render(matrix, "html")


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda saved: saved.update(schema_version=2), "upgrade parity"),
        (lambda saved: saved.pop("checks"), "not a parity report"),
        (lambda saved: saved.update(verdict="PASS"), "a part of it is worse"),
        (lambda saved: saved.update(verdict="PASS", checks=[]), "holds no check"),
        (lambda saved: saved["checks"][1].update(verdict="PASS"), "a finding is worse"),
        (lambda saved: saved["checks"][1].update(verdict="PASS", findings=[]), "curve that fails"),
        (lambda saved: saved["checks"][0].update(compared=0), "compared nothing"),
        (lambda saved: saved["checks"][1]["curves"][0]["gap"].pop(), "differ in length"),
        (lambda saved: saved["checks"][0].update(compared="many"), "checks[0].compared"),
    ],
)
def test_a_damaged_report_is_blocked(parity, damage, said):
    saved = json.loads(render(samples.failing(), "json"))
    damage(saved)
    Path("saved.json").write_text(json.dumps(saved))

    run = parity("report", "saved.json", "--html", "page.html")

    assert (run.code, Path("page.html").exists()) == (3, False)
    assert said in run.err and "saved.json" in run.err


@pytest.mark.parametrize(
    "flags",
    [
        ["--html", "good"],
        ["--html", "good/metrics.jsonl/page.html"],
        ["--html", "x" * 300],
        ["--json", "good/metrics.jsonl"],
        ["--html", "out", "--junit", "./out"],
        ["--html", "-", "--junit", "/dev/stdout"],
    ],
)
def test_a_bad_report_path_is_refused_before_the_work(parity, logs, flags):
    before = logs["PASS"].read_bytes()

    run = parity("compare", "good", "bad", "--markdown", "other.md", *flags)

    assert (run.code, run.out, Path("other.md").exists()) == (2, "", False)
    assert logs["PASS"].read_bytes() == before


def test_an_earlier_report_within_a_run_is_replaced(parity, logs):
    codes = [parity("compare-curves", "good", "bad", "--html", "bad/r.html").code for _ in "12"]

    assert codes == [1, 1]


def test_standard_output_holds_only_the_report(parity, logs):
    out = parity("compare-curves", logs["PASS"], logs["FAIL"], "--junit", "-").out

    assert out.startswith("<?xml") and out.endswith("</testsuites>\n")


@pytest.mark.parametrize("used", [10, 2**20 - 300])
def test_the_step_summary_is_appended_to_and_stays_under_its_limit(parity, logs, monkeypatch, used):
    summary = Path("summary")
    summary.write_text("x" * used)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary.absolute()))

    parity("compare-curves", logs["PASS"], logs["FAIL"], "--markdown", summary)

    assert summary.read_bytes().startswith(b"x" * used + "\n\n## parity: ❌ FAIL".encode())
    assert summary.stat().st_size < 2**20


def test_the_starter_policy_suits_the_evidence_and_loosens_nothing(parity, logs):
    assert parity("init").code == 0

    text = Path("parity.toml").read_text()
    assert "Found in good: curves" in text and "loss_max_rel" in text and "[ops]" not in text
    assert read_policy("parity.toml")[0] == Policy()


def test_every_setting_of_the_starter_policy_loads_once_uncommented():
    text = re.sub(r"^#(?=\S)", "", parity_cli.init().read_text(), flags=re.MULTILINE)

    policy = parse_policy(tomllib.loads(text), "starter")

    assert policy.rules and policy.renames and policy.performance.has_budget


def test_a_folder_name_cannot_add_a_setting(logs):
    run = logs["PASS"].parent.rename('a\nignore = ["*"]\n#')

    assert read_policy(parity_cli.init(run))[0] == Policy()


@pytest.mark.parametrize(
    ("name", "content"),
    [("parity.toml", "# mine\n"), ("pyproject.toml", '[tool.parity]\nrequired = ["ops"]\n')],
)
def test_init_never_replaces_or_hides_a_policy(parity, name, content):
    Path(name).write_text(content)

    assert parity("init").code == 2
    assert {path.name: path.read_text() for path in Path().iterdir()} == {name: content}
