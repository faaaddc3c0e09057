"""Measuring batches of tiles on a Dask cluster. Workers read the files themselves."""

import asyncio
import math
import time
from collections.abc import Generator, Iterator
from concurrent.futures import CancelledError
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any

from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.model.version import VERSION
from parity_cli.numerics.task import Result, measure_tiles
from parity_cli.numerics.tiling import Tile

CONNECT_SECONDS = 10
WORKERLESS_SECONDS = 60  # how long a cluster may be without workers, as while they restart
_POLL_SECONDS = 1
_FETCH_SECONDS = 3
_TASKS_PER_THREAD = 4


def measure_batch(batch: list[Tile]) -> list[Result]:
    return list(measure_tiles(batch))


def _installed_version() -> str:
    return VERSION


def _trouble(address: str, problem: str, next_step: str) -> EvidenceError:
    scheme, _, host = address.rpartition("://")
    name = f"{scheme or 'tcp'}://{host.rpartition('@')[2]}"
    return EvidenceError(name, problem, f"{next_step}, or leave out --scheduler", code="cluster")


def measure_on_cluster(
    address: str, batches: Iterator[list[Tile]]
) -> Generator[tuple[Tile, Result], None, None]:
    """Dask runs a lost worker's tasks again. Losing the cluster raises EvidenceError."""
    try:
        import distributed
    except ImportError as error:
        raise UsageError("--scheduler needs Dask: pip install 'parity-cli[dask]'.") from error
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (ValueError, TypeError) as error:
        raise UsageError(f"--scheduler takes an address like tcp://HOST:8786: {error}") from error
    except OSError as error:
        raise _trouble(address, "no Dask scheduler answers", "check the address") from error
    try:
        _require_same_version(client, address)
        yield from _gather(client, address, batches)
    except (OSError, CancelledError, distributed.KilledWorker) as error:
        problem = f"the cluster lost the work ({type(error).__name__})"
        raise _trouble(address, problem, "read the logs of the cluster") from error
    finally:
        client.close(timeout=CONNECT_SECONDS)


def _require_same_version(client: Any, address: str) -> None:
    for worker, version in client.run(_installed_version, on_error="return").items():
        if version != VERSION and not isinstance(version, OSError):
            problem = f"the worker {worker} does not have parity {VERSION}"
            raise _trouble(address, problem, "install that version on every worker")


def _gather(
    client: Any, address: str, batches: Iterator[list[Tile]]
) -> Iterator[tuple[Tile, Result]]:
    """Keeps a few tasks queued for each of the workers' threads, which may come and go."""
    running: dict[Any, list[Tile]] = {}
    finished: SimpleQueue[Any] = SimpleQueue()
    threads, counted_at, staffed_at = 0, -math.inf, time.monotonic()
    while True:
        if (now := time.monotonic()) - counted_at >= _POLL_SECONDS:
            threads, counted_at = sum(client.nthreads().values()), now
            staffed_at = now if threads else staffed_at
            if now - staffed_at >= WORKERLESS_SECONDS:
                raise _trouble(address, "the cluster has no workers", "start some")
        for batch in islice(batches, max(0, _TASKS_PER_THREAD * max(threads, 1) - len(running))):
            future = client.submit(measure_batch, batch, pure=False)
            running[future] = batch
            future.add_done_callback(finished.put)
        if not running:
            return
        try:
            future = finished.get(timeout=_POLL_SECONDS)
            results = client.sync(_fetch, client, future)
        except Empty:
            continue
        except TimeoutError:  # its worker died with the result, which is computed again
            finished.put(future)
            continue
        yield from zip(running.pop(future), results, strict=True)


async def _fetch(client: Any, future: Any) -> Any:
    return await asyncio.wait_for(client.gather(future, asynchronous=True), _FETCH_SECONDS)
