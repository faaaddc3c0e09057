"""The entry point. Only a FAIL may end in exit code 1."""

import errno
import gc
import os
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from parity_cli.model.debug import DEBUG_FLAG
from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.model.urls import without_credentials
from parity_cli.model.verdict import EXIT_BUG, EXIT_USAGE, Verdict
from parity_cli.reports.text import printable

EXIT_INTERRUPTED = 128 + signal.SIGINT
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# How a lack of memory shows where a thread is started or a library is loaded.
_NO_MEMORY = re.compile("can't start new thread|failed to map segment|[Cc]annot allocate memory")


def main() -> NoReturn:
    # Comparing does no matrix algebra, and starting a thread pool for it costs time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports and evidence make many objects and few cycles, so collecting often only costs time.
    gc.set_threshold(1_000_000)
    code = run(sys.argv[1:])
    gc.freeze()  # or Python would search them all once more at exit
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # or Python would flush again at exit, and change the code
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(code)


def run(arguments: Sequence[str]) -> int:
    """Run one command line, and return its exit code."""
    flag = DEBUG_FLAG.set("--debug" in arguments)
    try:
        _discard_earlier_reports(arguments)
        from parity_cli.cli.app import invoke

        return invoke(arguments)
    except KeyboardInterrupt:
        return _complain("Interrupted.", EXIT_INTERRUPTED)
    except UsageError as error:
        return _complain(f"Error: {error}", EXIT_USAGE)
    except EvidenceError as error:
        return _complain(f"BLOCKED  {error.with_next_step}", Verdict.BLOCKED.exit_code)
    except (Exception, SystemExit) as error:
        if DEBUG_FLAG.get():
            import traceback

            traceback.print_exc()
        if shortage := _shortage(error):
            return _complain(*shortage)
        return _complain(
            f"Internal error, not a verdict: {type(error).__name__}: {error}. "
            "Run again with --debug for the traceback.",
            EXIT_BUG,
        )
    finally:
        DEBUG_FLAG.reset(flag)


def _discard_earlier_reports(arguments: Sequence[str]) -> None:
    """Before the command line is parsed, since a mistyped flag ends the run there."""
    from parity_cli.reports.destinations import discard_earlier_reports
    from parity_cli.reports.formats import FORMATS

    targets: list[str] = []
    others: list[str] = []
    words = iter(arguments)
    for word in words:
        flag, equals, value = word.partition("=")
        if word == "--":
            others += words
        elif flag.startswith("--") and flag[2:] in FORMATS:
            targets.append(value if equals else next(words, ""))
        else:
            others.append(value if equals and flag.startswith("--") else word)
    # In `parity report --json FILE`, the file was surely meant as the input.
    forgot_input = [word for word in others if not re.match("-.", word)] == ["report"]
    if not forgot_input and not {"-h", "--help", "--version"} & set(others):
        discard_earlier_reports(targets, others)


def _shortage(error: BaseException) -> tuple[str, int] | None:
    """The message and the exit code, where the machine ran short and parity is not at fault."""
    number = error.errno if isinstance(error, OSError) else None
    if isinstance(error, OSError) and number in _NO_ROOM:
        place = "the output" if error.filename is None else repr(error.filename)
        return f"Error: Cannot write {place}: {error.strerror}. Make room there.", EXIT_USAGE
    if isinstance(error, MemoryError) or number == errno.ENOMEM or _NO_MEMORY.search(str(error)):
        advice = "give parity more memory, or compare less at once with --only or --threads 1"
        return (
            f"BLOCKED  Out of memory before a verdict. Next: {advice}.",
            Verdict.BLOCKED.exit_code,
        )
    return None


def _complain(message: str, code: int) -> int:
    with suppress(OSError):  # a full disk may hold the log too, and a traceback would exit 1
        print(printable(without_credentials(message)), file=sys.stderr)
    return code
