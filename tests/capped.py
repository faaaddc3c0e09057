"""Running the `parity` command under a cap on memory and processor time."""

import json
import subprocess
import sys

from tests.command import Run

_PROGRAM = """
import json, resource, sys
mib, seconds = json.loads(sys.argv.pop(1))
resource.setrlimit(resource.RLIMIT_DATA, (mib << 20, mib << 20))
resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
from parity_cli.cli.main import main
main()
"""


def run_capped(*arguments, mib=512, cpu_seconds=10, short_of_memory=False, **options):
    """Past a cap the process dies, or the test fails. Load on the machine does not count."""
    caps = json.dumps([mib, cpu_seconds])
    command = [sys.executable, "-c", _PROGRAM, caps, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert short_of_memory == ("Out of memory" in done.stderr), done.stderr
    return Run(done.returncode, done.stdout, done.stderr)
