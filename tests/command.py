"""Running the `parity` command from tests."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "fixtures"


@dataclass
class Run:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def run_process(*arguments, **options):
    """Run the command as a whole process. Options are those of `subprocess.run`."""
    command = [sys.executable, "-m", "parity_cli", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    return Run(done.returncode, done.stdout, done.stderr)
