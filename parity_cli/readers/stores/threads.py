"""Many requests in flight at once."""

import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def concurrently(work: Callable[[Item], Result], items: list[Item], threads: int) -> list[Result]:
    """On daemon threads, unlike an executor's, so that Ctrl-C does not wait for a stuck read."""
    from concurrent.futures import Future

    outcomes: list[Future[Result]] = [Future() for _ in items]
    pending = deque(zip(items, outcomes, strict=True))

    def drain() -> None:
        while True:
            try:
                item, outcome = pending.popleft()
            except IndexError:
                return
            try:
                outcome.set_result(work(item))
            except Exception as error:
                outcome.set_exception(error)

    try:
        for _ in range(min(threads, len(items))):
            threading.Thread(target=drain, daemon=True).start()
        return [outcome.result() for outcome in outcomes]
    finally:
        pending.clear()
