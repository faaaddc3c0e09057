"""A real Dask cluster on loopback: a scheduler and worker processes, with no dashboard."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass

from distributed import Client

_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
_QUIET = {
    "DASK_LOGGING__DISTRIBUTED": "critical",
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
}


@dataclass
class Cluster:
    address: str
    scheduler: subprocess.Popen
    workers: list[subprocess.Popen]


def _address(scheduler, file):
    while scheduler.poll() is None:
        try:
            return json.loads(file.read_text())["address"]
        except (OSError, ValueError):
            time.sleep(0.05)
    raise RuntimeError("the Dask scheduler did not start")


@contextmanager
def dask_cluster(folder, workers=2):
    """The processes run in `folder`, which is not the caller's working directory."""
    processes = []

    def start(*arguments):
        command = [sys.executable, "-m", "dask", *arguments, *_LOOPBACK]
        processes.append(subprocess.Popen(command, cwd=folder, env=os.environ | _QUIET))
        return processes[-1]

    try:
        scheduler = start("scheduler", "--port", "0", "--scheduler-file", "scheduler.json")
        address = _address(scheduler, folder / "scheduler.json")
        for _ in range(workers):
            start("worker", address, "--nthreads", "1", "--no-nanny", "--local-directory", ".")
        with Client(address, set_as_default=False) as client:
            client.wait_for_workers(workers, timeout=120)
        yield Cluster(address, scheduler, processes[1:])
    finally:
        for process in processes:
            process.kill()
            process.wait()
