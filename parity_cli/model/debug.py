"""Whether an internal error is raised even where a verdict could outlive it."""

import os
from contextvars import ContextVar

DEBUG_FLAG = ContextVar("--debug", default=False)


def is_debugging() -> bool:
    return DEBUG_FLAG.get() or os.environ.get("PARITY_DEBUG", "") not in ("", "0")
