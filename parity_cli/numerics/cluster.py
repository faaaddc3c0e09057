"""Measuring batches of tiles on a Dask cluster. Workers read the files themselves."""

import asyncio
import math
import re
import time
from collections.abc import Generator, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any

from parity_cli.model.errors import EvidenceError, UsageError
from parity_cli.model.version import VERSION
from parity_cli.numerics.results import Result
from parity_cli.numerics.task import measure_tiles
from parity_cli.numerics.tiling import Tile

CONNECT_SECONDS = 10
WORKERLESS_SECONDS = 60  # how long a cluster may be without workers, as while they restart
_POLL_SECONDS = 1
_FETCH_SECONDS = 3
_TASKS_PER_THREAD = 8
_ADDRESS = re.compile(
    r"((?P<scheme>tcp|tls)://)?([\w.-]+|\[[0-9a-fA-F:.]+\]):(?P<port>[0-9]{1,5})/?"
)


def measure_batch(batch: list[Tile]) -> list[Result]:
    return list(measure_tiles(batch))


def _installed_version() -> str:
    return VERSION


def _trouble(address: str, problem: str, next_step: str) -> EvidenceError:
    return EvidenceError(address, problem, f"{next_step}, or leave out --scheduler", code="cluster")


def measure_on_cluster(
    address: str, batches: Iterator[list[Tile]]
) -> Generator[tuple[Tile, Result], None, None]:
    """Dask runs a lost worker's tasks again. Losing the cluster raises EvidenceError."""
    client = _connect(address)
    from distributed import KilledWorker

    try:
        _require_same_version(client, address)
        yield from _gather(client, address, batches)
    except (OSError, CancelledError, KilledWorker) as error:
        problem = f"the cluster lost the work ({type(error).__name__})"
        raise _trouble(address, problem, "read the logs of the cluster") from error
    finally:
        client.close(timeout=CONNECT_SECONDS)


def _connect(address: str) -> Any:
    # Checked here, since a client that fails in any other way hangs when it is collected.
    form = _ADDRESS.fullmatch(address)
    if form is None or int(form["port"]) > 65535:
        raise UsageError("--scheduler takes an address like tcp://HOST:8786.")
    try:
        from distributed import Client, Security
    except ImportError as error:
        raise UsageError("--scheduler needs Dask: pip install 'parity-cli[dask]'.") from error
    if form["scheme"] == "tls" and not Security().tls_ca_file:
        raise UsageError("A tls:// scheduler needs certificates in Dask's distributed.comm.tls.")
    try:
        return Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except OSError as error:
        raise _trouble(address, "no Dask scheduler answers", "check the address") from error


def _require_same_version(client: Any, address: str) -> None:
    try:
        versions = {"the scheduler": client.run_on_scheduler(_installed_version)}
    except ImportError:
        versions = {"the scheduler": None}
    workers = client.run(_installed_version, on_error="return")
    versions |= {f"the worker {worker}": version for worker, version in workers.items()}
    for member, version in versions.items():
        if version != VERSION and not isinstance(version, OSError):  # a lost worker does no harm
            problem = f"{member} does not have parity {VERSION}"
            raise _trouble(address, problem, "install that version on the whole cluster")


def _gather(
    client: Any, address: str, batches: Iterator[list[Tile]]
) -> Iterator[tuple[Tile, Result]]:
    """Keeps a few tasks queued for each of the workers' threads, which may come and go."""
    running: dict[Any, list[Tile]] = {}
    finished: SimpleQueue[Any] = SimpleQueue()
    done: list[Any] = []
    threads, counted_at, staffed_at = 0, -math.inf, time.monotonic()
    while True:
        if (now := time.monotonic()) - counted_at >= _POLL_SECONDS:
            threads, counted_at = sum(client.nthreads().values()), now
            staffed_at = now if threads else staffed_at
            if now - staffed_at >= WORKERLESS_SECONDS:
                raise _trouble(address, "the cluster has no workers", "start some")
        new = list(islice(batches, max(0, _TASKS_PER_THREAD * max(threads, 1) - len(running))))
        futures = client.map(measure_batch, new, pure=False) if new else []
        for future, batch in zip(futures, new, strict=True):
            running[future] = batch
            future.add_done_callback(finished.put)
        if not running:
            return
        with suppress(Empty):
            done += [finished.get(timeout=_POLL_SECONDS) for _ in range(finished.qsize() or 1)]
        try:
            fetched = client.sync(_fetch, client, done)
        except TimeoutError:  # a worker died with its result, which is being computed again
            continue
        for future, results in zip(done, fetched, strict=True):
            yield from zip(running.pop(future), results, strict=True)
        done.clear()


async def _fetch(client: Any, futures: list[Any]) -> Any:
    return await asyncio.wait_for(client.gather(futures, asynchronous=True), _FETCH_SECONDS)
