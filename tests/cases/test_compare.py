"""The whole job, on evidence from real training runs."""

import hashlib
import json
import os
import shutil
import subprocess
import sys

import pytest

from parity_cli import compare
from parity_cli.cli.app import build_app
from tests.cases.evidence import probe, write_case, write_probes
from tests.command import FIXTURES, run_process

CASES = FIXTURES / "cases"
BASELINE = CASES / "baseline"
POLICY = ("--policy", FIXTURES / "policy.toml")


@pytest.mark.parametrize(
    ("candidate", "flags", "verdict", "code"),
    [
        ("rerun", (), "PASS", 0),
        ("reordered", (), "FAIL", 1),
        ("reordered", POLICY, "PASS", 0),
        ("faulty", POLICY, "FAIL", 1),
        ("other_data", POLICY, "BLOCKED", 3),
        ("resumed", ("--resume",), "PASS", 0),
        ("resumed", (), "FAIL", 1),
    ],
)
def test_each_fixture_gets_its_verdict_and_exit_code(parity, candidate, flags, verdict, code):
    run = parity("compare", BASELINE, CASES / candidate, *flags, "--json", "-")
    assert (run.json["verdict"], run.code) == (verdict, code)


@pytest.mark.parametrize(
    ("file", "check"), [("metrics.jsonl", "curves"), ("parameter_probes/rank0.jsonl", "probes")]
)
def test_a_resume_owes_the_step_after_the_checkpoint_it_loaded(parity, tmp_path, file, check):
    late = shutil.copytree(CASES / "resumed", tmp_path / "late")
    rows = (late / file).read_text().splitlines(keepends=True)
    (late / file).write_text("".join(row for row in rows if json.loads(row)["step"] != 4))
    report = parity(f"compare-{check}", BASELINE, late, "--resume", "--json", "-").json
    assert (report["verdict"], report["checks"][0]["findings"][0]["step"]) == ("BLOCKED", 4)


@pytest.mark.parametrize(("steps", "verdict"), [(":2", "PASS"), (":3", "FAIL"), ("9:", "BLOCKED")])
def test_a_range_of_steps_narrows_probes_as_it_does_curves(steps, verdict):
    report = compare(BASELINE, CASES / "faulty", steps=steps, policy={})
    assert (report.check("curves").verdict, report.check("probes").verdict) == (verdict, verdict)


def test_the_planted_fault_is_located():
    first = compare(BASELINE, CASES / "faulty", policy=POLICY[1]).first_divergence
    assert (first.step, first.name) == (3, "mlp.weight")


@pytest.fixture
def sides(tmp_path):
    return write_case(tmp_path / "b"), write_case(tmp_path / "c")


@pytest.mark.parametrize("lost", ["trainer_config.resolved.json", "cases", "parameter_probes"])
def test_a_case_requires_configs_curves_and_probes(sides, lost):
    path = sides[1] / lost
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert compare(*sides).verdict == "BLOCKED"


def test_checks_can_be_chosen_skipped_and_required(sides):
    write_probes(sides[1], [probe((9.0, 9.0, 9.0, 9.0), step=step) for step in (1, 2, 3)])
    assert compare(*sides).verdict == "FAIL"

    skipped = compare(*sides, skip="probes")
    assert (skipped.verdict, "probes" in [item.name for item in skipped.not_checked]) == (
        "PASS",
        True,
    )
    assert compare(*sides, only="configs,curves").verdict == "PASS"
    assert compare(*sides, only="ops").verdict == "BLOCKED"
    assert compare(*sides, skip="probes", policy={"required": ["ops"]}).verdict == "BLOCKED"
    assert compare(*sides, skip="configs,curves,probes").verdict == "BLOCKED"


def test_two_empty_directories_are_blocked(parity, tmp_path):
    assert parity("compare", tmp_path, tmp_path).code == parity("inspect", tmp_path).code == 3


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        ("[acceptance.same_topology]\nloss_max_ab = 1", "'loss_max_abs'"),
        ("[acceptence]", "'acceptance'"),
        ("required = ['curve']", "'curves'"),
        ("[acceptance.parameters]\nmax_abs = -1", "max_abs"),
        ("[acceptance.parameters]\nmax_abs = nan", "max_abs"),
        ("[acceptance.parameters]\ncombination = 'either'", "combination"),
        ("version = 2", "version"),
        ("rtol = ", "line 1"),
    ],
)
def test_a_bad_policy_is_a_usage_error_that_says_how_to_mend_it(parity, tmp_path, policy, words):
    (tmp_path / "p.toml").write_text(policy + "\n")
    run = parity("compare", BASELINE, BASELINE, "--policy", tmp_path / "p.toml")
    assert (run.code, run.out, words in run.err, "p.toml" in run.err) == (2, "", True, True)


@pytest.mark.parametrize("name", ["parity.toml", "pyproject.toml"])
def test_the_working_directory_supplies_the_policy(tmp_path, monkeypatch, name):
    text = POLICY[1].read_text()
    table = text if name == "parity.toml" else text.replace("[accept", "[tool.parity.accept")
    (tmp_path / name).write_text(table)
    monkeypatch.chdir(tmp_path)
    assert compare(BASELINE, CASES / "reordered").verdict == "PASS"


@pytest.mark.parametrize(
    "arguments",
    [("nowhere",), (), (BASELINE, "--rtol", "-1"), (BASELINE, "--only", "curve"), (BASELINE, "-x")],
)
def test_bad_arguments_are_usage_errors(parity, arguments):
    run = parity("compare", BASELINE, *arguments)
    assert (run.code, "Traceback" in run.err) == (2, False)


def test_an_internal_error_is_not_a_fail(parity, monkeypatch):
    monkeypatch.setattr("parity_cli.checks.configs.load.run", lambda job: 1 / 0)
    plain, debug = (parity("compare", BASELINE, BASELINE, *flag) for flag in ((), ("--debug",)))
    assert (plain.code, plain.err.count("\n")) == (4, 1)
    assert (debug.code, "Traceback" in debug.err) == (4, True)


def test_a_closed_pipe_keeps_the_exit_code():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "parity_cli", "compare", BASELINE, CASES / "rerun"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_comparing_neither_imports_torch_nor_changes_the_evidence():
    def contents():
        files = (file for file in CASES.rglob("*") if file.is_file())
        return {file: hashlib.sha256(file.read_bytes()).digest() for file in files}

    before = contents()
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    run = run_process("compare", BASELINE, CASES / "faulty", env=environment)
    imported = {line.rpartition("|")[2].strip() for line in run.err.splitlines()}

    assert (run.code, "msgspec" in imported, "torch" in imported) == (1, True, False)
    assert contents() == before


def test_every_command_has_an_example_in_its_help(parity):
    for command in build_app().registered_commands:
        assert (
            f"parity {command.name} " in parity(command.name, "--help").out.partition("Example")[2]
        )
