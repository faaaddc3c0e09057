"""Run every speed and memory benchmark, one after another."""

import subprocess
from pathlib import Path

from benchmarks.harness import PYTHON

# These need the frameworks of `make integration`.
WITH_FRAMEWORKS = ("zero", "models", "device")
FRAMEWORKS_PYTHON = Path(__file__).parents[1] / ".venv-integration/bin/python"

for file in sorted(Path(__file__).parent.glob("[a-z]*.py")):
    if file.stem != "harness":
        print(f"\n== {file.stem}", flush=True)
        python = FRAMEWORKS_PYTHON if file.stem in WITH_FRAMEWORKS else PYTHON
        subprocess.run([python, "-m", f"benchmarks.{file.stem}"], check=True)
