"""Timing whole processes, and printing each result beside its target."""

import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

PYTHON = sys.executable
PARITY = str(Path(PYTHON).with_name("parity"))

# A child starts with its parent's peak memory, so a small process stands between.
_LAUNCHER = """
import os, sys, time
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
started = time.perf_counter()
quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
_, status, usage = os.wait4(child, 0)
print(os.waitstatus_to_exitcode(status), time.perf_counter() - started,
      usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    mib: float

    def __str__(self):
        return f"{self.seconds:.2f} s ({self.cpu_seconds:.2f} s of CPU), {self.mib:.0f} MiB"


def measure(*command, exit_code=0, repeats=3):
    """The best time and the worst peak memory of a process that must end in `exit_code`."""
    costs = []
    for _ in range(repeats):
        launch = [PYTHON, "-S", "-c", _LAUNCHER, *map(str, command)]
        code, *cost = subprocess.check_output(launch, text=True).split()
        if int(code) != exit_code:
            sys.exit(f"{command} ended in {code}, not {exit_code}")
        costs.append(list(map(float, cost)))
    seconds, cpu_seconds, mib = zip(*costs, strict=True)
    return Cost(min(seconds), min(cpu_seconds), max(mib))


def best_seconds(work, repeats=3):
    """The best time of a call in this process."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def show(label, value, *, at_least=None, at_most=None):
    target = ""
    if at_least is not None:
        target = f"  (target >= {at_least:g}: {'met' if value >= at_least else 'MISSED'})"
    if at_most is not None:
        target = f"  (target <= {at_most:g}: {'met' if value <= at_most else 'MISSED'})"
    text = f"{value:.3g}" if isinstance(value, float) else value
    print(f"{label}: {text}{target}", flush=True)
