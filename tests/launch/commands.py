import shlex
import sys
from pathlib import Path

SCRIPTS = Path(__file__).parent / "scripts"
LOOP, SHAPES = (shlex.join([sys.executable, f"{SCRIPTS}/{name}.py"]) for name in ("loop", "shapes"))


def torchrun(command):
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    loopback = "--rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    python, script = command.split(" ", 1)
    return f"{python} {launcher} {loopback} {script}"


def place(report):
    first = report.first_divergence
    return report.verdict, first.step, first.stage, first.name


def codes(report):
    return {found.code for found in report.findings}


def unchecked(report):
    parts = (report, *report.checks)
    return {item.name: item.reason for part in parts for item in part.not_checked}
