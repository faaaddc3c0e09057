"""The entry point. Only a FAIL may end in exit code 1."""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from parity_cli.model.debug import DEBUG_FLAG
from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.model.urls import without_credentials
from parity_cli.model.verdict import EXIT_BUG, EXIT_USAGE, Verdict
from parity_cli.reports.text import printable

EXIT_INTERRUPTED = 128 + signal.SIGINT


def main() -> NoReturn:
    # Comparing does no matrix algebra, and starting a thread pool for it costs time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports and evidence make many objects and few cycles, so collecting often only costs time.
    gc.set_threshold(100_000)
    code = run(sys.argv[1:])
    gc.freeze()  # or Python would search them all once more at exit
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError:  # or Python would flush again at exit, and change the code
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(code)


def run(arguments: Sequence[str]) -> int:
    """Run one command line, and return its exit code."""
    flag = DEBUG_FLAG.set("--debug" in arguments)
    try:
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
        return _complain(
            f"Internal error, not a verdict: {type(error).__name__}: {error}. "
            "Run again with --debug for the traceback.",
            EXIT_BUG,
        )
    finally:
        DEBUG_FLAG.reset(flag)


def _complain(message: str, code: int) -> int:
    print(printable(without_credentials(message)), file=sys.stderr)
    return code
