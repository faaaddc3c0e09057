"""The guide's commands print what it says they print."""

import re
import shlex

from benchmarks.faults.forking import forked_commands
from examples import train
from tests.command import ROOT

GUIDE = (ROOT / "docs/guide.md").read_text(encoding="utf-8")
_COMMAND = re.compile(r"^\$ (.*)\n((?:[^$`].*\n)*)", re.MULTILINE)
_MEASURED = re.compile(r"\d[\d.]*e-\d+|\d+\.\d+")
# These also name whichever tensor or step the machine's rounding singles out.
_MACHINE_DEPENDENT = (
    "smallest visible",
    "grad_norm: ",
    "gap 4.66e-10",
    "later differences",
    "1,481",
)


def without_measurements(text):
    return [" ".join(_MEASURED.sub("#", line).split()) for line in text.splitlines()]


def test_every_command_prints_the_lines_that_are_quoted(tmp_path, monkeypatch, parity):
    monkeypatch.chdir(tmp_path)
    quoted = 0
    for command, shown in _COMMAND.findall(GUIDE):
        setting, is_training, arguments = command.partition("python -m examples.train")
        if is_training:
            monkeypatch.setenv("PARITY_CONTROL", setting.partition("=")[2].strip())
            monkeypatch.setattr("sys.argv", ["train", *shlex.split(arguments)])
            train.main()
            continue
        with forked_commands():
            printed = without_measurements(parity(*shlex.split(command)[1:]).out)
        for line in shown.splitlines():
            if not any(part in line for part in _MACHINE_DEPENDENT):
                assert without_measurements(line)[0] in printed
                quoted += 1

    assert quoted >= 15


def test_the_readme_leads_with_the_guides_example():
    assert _COMMAND.findall((ROOT / "README.md").read_text())[0] == _COMMAND.findall(GUIDE)[0]
