"""Commands that start as a user's do, from a shell and a fresh Python."""

import os
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import pytest

import parity_cli
from tests.command import run_process
from tests.launch.commands import LOOP


def test_it_changes_no_number_and_keeps_the_users_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import torch\ntorch.manual_seed(5)\nprint('mine')")
    command = f"PYTHONPATH={tmp_path} {LOOP} bf16 draws evaluate --dropout 0.1 --steps 3"

    alone = subprocess.run(command, shell=True, capture_output=True, text=True, check=True)
    recorded = run_process("record", tmp_path / "run", "--", "sh", "-c", command)

    assert alone.stdout.startswith("mine\nloss ")
    assert (recorded.code, recorded.out) == (0, alone.stdout)
    assert parity_cli.compare(tmp_path / "run", tmp_path / "run").check("curves").compared == 3


def test_a_python_without_parity_is_told_how_to_get_it(parity, tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    (tmp_path / "torch.py").touch()
    (tmp_path / "train.py").write_text("import torch")

    done = parity(
        "record", tmp_path / "run", "--", tmp_path / "other/bin/python", tmp_path / "train.py"
    )

    assert done.code == 3
    assert f"{tmp_path}/other/bin/python -m pip install parity-cli" in done.err


@pytest.mark.parametrize(("command", "text"), [("true", "never trained"), ("./absent", "started")])
def test_a_command_that_is_no_training_is_blocked(parity, tmp_path, command, text):
    done = parity("record", tmp_path, "--", command)

    assert done.code == 3
    assert text in done.err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_stops_the_children(tmp_path, number):
    script = f"sleep 600 & echo $! > {tmp_path}/new; mv {tmp_path}/new {tmp_path}/pid; wait"
    command = [sys.executable, "-m", "parity_cli", "run", script, script, "--out", tmp_path / "out"]
    with subprocess.Popen(
        command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as parity:
        while not (tmp_path / "pid").exists():
            assert parity.poll() is None
            time.sleep(0.05)
        parity.send_signal(number)

    assert parity.returncode == 130
    state = Path(f"/proc/{int((tmp_path / 'pid').read_text())}/stat")
    time.sleep(0.2)
    assert not os.path.exists(state) or state.read_text().split()[2] == "Z"
