"""Running one command with the Recorder attached, and ending all that it started."""

import fcntl
import os
import re
import shlex
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import msgspec

from parity_cli.model.attachment import PLAN_VARIABLE, Plan, Seen

Command = str | Sequence[str]  # for a shell, or a program and its arguments
_SITE = str(Path(__file__).with_name("site"))
_SETS_PATH = re.compile(r"(?<![\w${-])PYTHONPATH=")
_POLL = 0.05
_TO_LEAVE = 5.0  # seconds that a process has to end by itself
_TO_LEAVE_AFTER_STOP = 30.0  # the script's own clean-up runs in these


@dataclass(frozen=True)
class Ending:
    exit_code: int | None  # None: it was ended from here
    seen: list[Seen]
    attached: bool  # whether any process imported torch
    timed_out: bool = False


def spelt(command: Command) -> str:
    return command if isinstance(command, str) else shlex.join(command)


def execute(
    command: Command,
    plan: Plan,
    *,
    environment: dict[str, str],
    log: IO[bytes] | None,
    timeout: float | None,
    on_news: Callable[[list[Seen]], None],
) -> Ending:
    """Without a log, the command has the terminal."""
    mailbox = Path(plan.mailbox)
    paths = filter(None, (_SITE, environment.get("PYTHONPATH")))
    own = {"PYTHONPATH": os.pathsep.join(paths), PLAN_VARIABLE: msgspec.json.encode(plan).decode()}
    process = start(_arguments(command), environment | own, log)
    farewell = signal.SIGTERM
    try:
        with _interrupted_by_signals():
            return _wait(process, mailbox, timeout, on_news)
    except KeyboardInterrupt:
        farewell = signal.SIGINT
        raise
    finally:
        _end(process, mailbox, farewell)


def start(
    arguments: list[str], environment: dict[str, str], log: IO[bytes] | None
) -> "subprocess.Popen[bytes]":
    stdin = None if log is None else subprocess.DEVNULL
    return subprocess.Popen(
        arguments, env=environment, stdin=stdin, stdout=log, stderr=log, start_new_session=True
    )


def _arguments(command: Command) -> list[str]:
    """A PYTHONPATH that the command line sets keeps the folder that attaches."""
    if isinstance(command, str):
        script = _SETS_PATH.sub(lambda found: f"{found[0]}{shlex.quote(_SITE)}:", command)
        return [shutil.which("bash") or "sh", "-c", script]
    return [_SETS_PATH.sub(lambda found: f"{found[0]}{_SITE}:", word) for word in command]


def read_mailbox(mailbox: Path) -> list[Seen]:
    files = sorted(mailbox.glob("[0-9]*.json"))
    return [msgspec.json.decode(file.read_bytes(), type=Seen) for file in files]


def _wait(
    process: "subprocess.Popen[bytes]",
    mailbox: Path,
    timeout: float | None,
    on_news: Callable[[list[Seen]], None],
) -> Ending:
    started = time.monotonic()
    while True:
        code = process.poll()
        on_news(seen := read_mailbox(mailbox))
        attached = any(mailbox.glob("*.alive"))
        recording = [each for each in seen if each.rank is not None]
        if any(each.problem for each in seen):
            return Ending(code, seen, attached)
        if recording and all(each.stopped for each in recording):
            _until(lambda: process.poll() is not None or not _living(mailbox), _TO_LEAVE_AFTER_STOP)
            _until(lambda: process.poll() is not None, _TO_LEAVE)
            return Ending(process.poll(), seen, attached)
        if code is not None:
            return Ending(code, seen, attached)
        if timeout is not None and time.monotonic() - started > timeout:
            return Ending(None, seen, attached, timed_out=True)
        time.sleep(_POLL)


def _until(done: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not done() and time.monotonic() < deadline:
        time.sleep(_POLL)


def _living(mailbox: Path) -> list[int]:
    """The processes that attached. torchrun puts its workers out of the command's group."""
    living = []
    for file in mailbox.glob("*.alive"):
        with file.open("rb") as stream:
            try:
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                living.append(int(file.stem))
    return living


def _end(process: "subprocess.Popen[bytes]", mailbox: Path, farewell: signal.Signals) -> None:
    def send(number: signal.Signals) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, number)
        for pid in _living(mailbox):
            with suppress(ProcessLookupError):
                if os.getpgid(pid) != process.pid:
                    os.kill(pid, number)

    try:
        send(farewell)
        _until(lambda: process.poll() is not None and not _living(mailbox), _TO_LEAVE)
    finally:  # a second Ctrl-C does not wait
        send(signal.SIGKILL)
        process.wait()


@contextmanager
def _interrupted_by_signals() -> Iterator[None]:
    """The command has a session of its own, so it would outlive a parity that is terminated."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGHUP) if on_main_thread else ()
    unhandled = [number for number in numbers if signal.getsignal(number) is signal.SIG_DFL]
    for number in unhandled:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)
