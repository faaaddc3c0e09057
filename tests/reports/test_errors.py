"""What a run leaves behind and says, where it ends without a verdict."""

import errno
import json
import os
import subprocess
import sys

import pytest

import parity_cli
from parity_cli.reports.formats import FORMATS
from parity_cli.terms.options import Options
from tests.capped import run_capped
from tests.command import FIXTURES

SIDES = [FIXTURES / "cases/baseline", FIXTURES / "cases/rerun"]


@pytest.fixture
def earlier(tmp_path):
    """The flags that ask for every format, each of which holds an earlier PASS."""
    files = {format: tmp_path / f"report.{format}" for format in FORMATS}
    assert parity_cli.report(parity_cli.compare_configs(*SIDES), **files).passed
    return [word for format, file in files.items() for word in (f"--{format}", file)]


def raising(monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(Options, "__post_init__", fail)


@pytest.mark.parametrize(
    "words",
    [
        ["compare", SIDES[0], "absent"],
        ["compare", SIDES[0]],
        ["compare", *SIDES, "--no-such-flag"],
        ["compare", *SIDES, "--policy", "absent.toml"],
        ["compar", *SIDES],
        ["report", FIXTURES / "policy.toml"],
    ],
)
def test_a_mistake_leaves_no_earlier_report(parity, tmp_path, earlier, words):
    joined = f"{earlier[0]}={earlier[1]}"
    assert parity(*words, joined, *earlier[2:]).code in (2, 3)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("error", "code", "words"),
    [
        (KeyboardInterrupt(), 130, ""),
        (ZeroDivisionError(), 4, "Internal error"),
        (MemoryError(), 3, "Out of memory"),
        (RuntimeError("can't start new thread"), 3, "Out of memory"),
        (OSError(errno.ENOMEM, "x"), 3, "Out of memory"),
        (OSError(errno.EDQUOT, "Disk quota exceeded", "spill"), 2, "'spill': Disk quota"),
    ],
)
def test_a_crash_is_named_and_leaves_no_earlier_report(
    parity, monkeypatch, tmp_path, earlier, error, code, words
):
    raising(monkeypatch, error)
    run = parity("compare", *SIDES, *earlier)
    assert run.code == code and words in run.err
    assert not list(tmp_path.iterdir())


def test_the_python_function_leaves_no_earlier_report(earlier):
    with pytest.raises(parity_cli.EvidenceError):
        parity_cli.report(FIXTURES / "policy.toml", json=earlier[1])
    assert not earlier[1].exists()


def test_inputs_and_step_summaries_are_kept(parity, monkeypatch, earlier):
    saved, summary = earlier[1], earlier[5]
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    assert parity("report", saved, "--json", saved).code == 2
    assert parity("report", "--json", saved).code == 2
    assert parity("compare", *SIDES, f"--policy={saved}", "--json", saved).code == 2
    assert parity("compare", "--help", "--json", saved).code == 0
    assert parity("compare", "--markdown", summary).code == 2
    assert saved.exists() and summary.exists()


@pytest.mark.parametrize(
    "content",
    [
        json.dumps({"schema_version": 1, "loss": 2.0}, indent=1),
        '<?xml version="1.0" encoding="UTF-8"?>\n<testsuites name="pytest"/>',
        "## parity notes\n",
        "<!doctype html>\n<title>Home</title>",
    ],
)
def test_a_file_that_is_no_report_is_kept(parity, tmp_path, content):
    (file := tmp_path / "mine").write_text(content)
    assert parity("compare", SIDES[0], "absent", "--json", file).code == 2
    assert file.read_text() == content


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("flags", [[], ["--json", "-"], ["--junit", "/dev/full"]])
def test_a_full_disk_is_named_and_is_no_verdict(flags):
    command = [sys.executable, "-m", "parity_cli", "compare-configs", *SIDES, *flags]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
        assert done.returncode == 2 and "No space left" in done.stderr
        assert subprocess.run(command, stdout=full, stderr=full).returncode == 2


def test_a_real_lack_of_memory_is_blocked(tmp_path):
    (file := tmp_path / "report.json").write_text(f"[{'[],' * 5_000_000}[]]")
    run = run_capped("report", file, mib=128, short_of_memory=True)
    assert run.code == 3 and "Internal" not in run.err
