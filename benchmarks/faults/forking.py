"""Starting `python SCRIPT` or `python -m MODULE` as a fork of a process that has imported torch.

Each run still has a fresh process, to which parity attaches as usual. It only saves the imports.
"""

import multiprocessing
import os
import runpy
import shlex
import sys
from pathlib import Path
from unittest.mock import patch

from parity_cli.launch import process

_CONTEXT = multiprocessing.get_context("forkserver")


def forked_commands(*preloaded):
    """A context in which `parity record` and `parity run` start their commands that way."""
    _CONTEXT.set_forkserver_preload(["parity_cli.capture.public", __name__, *preloaded])
    return patch.object(process, "start", _Fork)


class _Fork:
    def __init__(self, arguments, environment, log):
        words = shlex.split(arguments[2]) if arguments[1] == "-c" else arguments
        child = (words[1:], environment, log and os.path.abspath(log.name))
        self._process = _CONTEXT.Process(target=_main, args=child)
        self._process.start()
        self.pid, self.wait = self._process.pid, self._process.join

    def poll(self):
        return self._process.exitcode


def _main(arguments, environment, log):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    for stream in (1, 2) if log else ():
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    site = Path(environment["PYTHONPATH"].partition(os.pathsep)[0])
    exec((site / "sitecustomize.py").read_text(), {"__file__": str(site / "sitecustomize.py")})
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__")
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
