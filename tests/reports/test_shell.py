"""The CI recipes and tab completion, in real shells."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tests.command import ROOT

RECIPES = (ROOT / "docs" / "ci.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", RECIPES, re.DOTALL)


def shell(*command, cwd, programs=Path(sys.executable).parent, **environment):
    path = f"{programs}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "HOME": str(cwd), **environment}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("candidate", "code", "said"),
    [("good", 0, "agree"), ("bad", 1, "differ"), ("no", 2, "bad command"), ("cut", 3, "settle")],
)
def test_the_shell_recipe_keeps_each_exit_code(tmp_path, logs, candidate, code, said):
    run = shell("sh", "-c", blocks("sh")[0], "check-parity.sh", "good", candidate, cwd=tmp_path)

    assert run.returncode == code
    assert said in run.stdout.splitlines()[-1]
    assert len(list((tmp_path / "parity-reports").iterdir())) == (0 if code == 2 else 3)


def test_the_shell_recipe_is_not_green_after_an_internal_error(tmp_path):
    (tmp_path / "parity").write_text("#!/bin/sh\nexit 4\n")
    (tmp_path / "parity").chmod(0o755)

    run = shell("sh", "-c", blocks("sh")[0], cwd=tmp_path, programs=tmp_path)

    assert (run.returncode, run.stdout) == (4, "parity: no verdict (exit code 4)\n")


def test_the_github_step_fails_and_fills_the_summary(tmp_path, logs):
    steps, _ = map(YAML(typ="safe").load, blocks("yaml"))
    (tmp_path / "runs").mkdir()
    logs["PASS"].parent.rename(tmp_path / "runs" / "baseline")
    logs["FAIL"].parent.rename(tmp_path / "runs" / "candidate")

    run = shell("bash", "-e", "-c", steps[0]["run"], cwd=tmp_path, GITHUB_STEP_SUMMARY="summary")

    assert run.returncode == 1 and "::error title=parity FAIL" in run.stdout
    assert "step 2" in (tmp_path / "summary").read_text(encoding="utf-8")


def test_installed_completion_offers_commands_flags_and_choices(tmp_path):
    script = """
        parity --install-completion >/dev/null && source ~/.bashrc
        offer() {
            COMP_WORDS=(parity "$@"); COMP_CWORD=$#
            _parity_completion parity; echo "${COMPREPLY[*]}"
        }
        offer compare-cu; offer compare a b --ju; offer compare --topology c; offer compare ru
    """

    run = shell("bash", "-c", script, cwd=tmp_path)

    # Where nothing is offered, bash completes file names.
    assert run.stdout.splitlines() == ["compare-curves", "--junit", "cross", ""]


def test_fish_is_told_quietly_to_offer_file_names(parity, monkeypatch):
    monkeypatch.setenv("_PARITY_COMPLETE", "complete_fish")
    monkeypatch.setenv("_TYPER_COMPLETE_FISH_ACTION", "is-args")
    monkeypatch.setenv("_TYPER_COMPLETE_ARGS", "parity compare ru")

    run = parity()

    assert run.code != 0 and run.err == ""
