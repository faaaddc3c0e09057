"""Run every speed and memory benchmark, one after another."""

import subprocess
from pathlib import Path

from benchmarks.harness import PYTHON

for file in sorted(Path(__file__).parent.glob("[a-z]*.py")):
    if file.stem != "harness":
        print(f"\n== {file.stem}", flush=True)
        subprocess.run([PYTHON, "-m", f"benchmarks.{file.stem}"], check=True)
