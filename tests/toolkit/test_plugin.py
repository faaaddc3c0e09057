"""The pytest plugin, in real pytest runs."""

import os
import subprocess
import sys
from importlib.metadata import entry_points

SUITE = """
import os, sys
import pytest

@pytest.mark.parametrize("case", ["a/b", "a:b"])
def test_golden(parity_golden, case):
    parity_golden({"x": [1.0, float(os.environ["VALUE"])], "case": case}, atol=0.5)
    parity_golden([len(case)])
    assert "torch" not in sys.modules

def test_fixture(assert_parity):
    assert_parity([2.0], [float(os.environ["VALUE"])], atol=0.5)
"""
BYSTANDER = """
import sys

def test_nothing_heavy():
    assert not {"numpy", "torch", "typer", "rich", "msgspec", "filelock"} & set(sys.modules)
    assert len([name for name in sys.modules if name.startswith("parity_cli")]) in range(1, 7)
"""


def run_pytest(folder, *flags, value=2.0):
    """Other installed plugins stay out, since they have heavy imports of their own."""
    [plugin] = entry_points(group="pytest11", name="parity")
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST")}
    environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "VALUE": str(value)}
    command = [sys.executable, "-m", "pytest", "-q", "-p", plugin.value, *flags]
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True
    ).stdout


def test_a_golden_must_exist_and_changes_only_on_request(tmp_path):
    (tmp_path / "test_model.py").write_text(SUITE)
    output = run_pytest(tmp_path)
    assert ("2 failed, 1 passed" in output, "--parity-update-goldens" in output) == (True, True)
    assert not (tmp_path / "goldens").exists()

    assert "so not checked: 4" in run_pytest(tmp_path, "--parity-update-goldens")
    written = {file: file.read_bytes() for file in (tmp_path / "goldens/test_model").iterdir()}
    assert "3 passed" in run_pytest(tmp_path, value=2.5)

    output = run_pytest(tmp_path, value=2.75)
    assert "3 failed" in output
    assert "[1]  baseline 2  candidate 2.75  gap 0.75, allowed 0.5" in output
    assert "comparisons.py" not in output
    assert written == {file: file.read_bytes() for file in written}


def test_other_projects_pay_for_no_import(tmp_path):
    (tmp_path / "test_other.py").write_text(BYSTANDER)
    assert "1 passed" in run_pytest(tmp_path)
