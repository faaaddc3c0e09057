"""The Triton kernels, without a GPU: run by Triton's interpreter, and compiled for one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.command import ROOT

TRITON = Path(sys.prefix) / "triton"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is made for Linux")


def run_with_triton(*arguments, **variables):
    path = os.pathsep.join(map(str, [ROOT, TRITON]))
    environment = os.environ | {"PYTHONPATH": path} | variables
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_interpreted_kernels_agree_with_the_cpu():
    file = "integration/recording/under_triton.py"

    assert " passed" in run_with_triton("pytest", "--quiet", file, TRITON_INTERPRET="1")


def test_the_kernels_compile_for_an_h100(tmp_path):
    module = "integration.recording.compile_kernels"
    built = run_with_triton(module, TRITON_CACHE_DIR=str(tmp_path)).split()

    assert set(built[::2]) == {"scan", "fold", "squares"}
    assert all(map(int, built[1::2]))
