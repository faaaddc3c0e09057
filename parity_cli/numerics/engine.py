"""Measuring many pairs of tensors in one pass, on local threads or on a Dask cluster."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import reduce
from queue import SimpleQueue
from typing import TypeVar

import numpy as np
from msgspec import Struct

from parity_cli.model.errors import EvidenceError
from parity_cli.numerics import small, tiling
from parity_cli.numerics.dtypes import Array
from parity_cli.numerics.measurement import Index
from parity_cli.numerics.request import Measured, Request
from parity_cli.numerics.results import Result, Results
from parity_cli.numerics.scans import Scans
from parity_cli.numerics.task import measure_tiles
from parity_cli.numerics.tiling import Tile, is_sequential, request_bytes, tiles

TileResults = Generator[tuple[Tile, Result], None, None]
Job = TypeVar("Job")
Done = TypeVar("Done")

# Each thread holds two tiles, so this bounds the memory. --threads overrides it.
_MOST_CORES = 8
_BATCH_TILES = 512
# Under this much for each pair the time goes to Python, and threads only contend for it.
_THREADED_PAIR_BYTES = 128 << 10
CLUSTER_BATCH_BYTES = 512 << 20
_NOTHING = Measured()
_CLUSTER_BATCHES = 256  # small inputs are still spread over this many tasks


class Workers(Struct, frozen=True, kw_only=True):
    """Where tiles are measured. The results are the same for every choice."""

    threads: int | None = None
    scheduler: str | None = None
    progress: Callable[[int, int], None] | None = None  # called on the calling thread


def measure_pairs(
    requests: Sequence[Request],
    workers: Workers | None = None,
    take_run: Callable[[Scans], None] = lambda run: None,
) -> Results:
    """One result for each request: its measurement, or why its bytes could not be read.

    `take_run` gets each run of small pairs on the calling thread, while others are measured.
    """
    workers = workers or Workers()
    runs, single = [], np.ones(len(requests), bool)
    total, done = sum(map(request_bytes, requests)) if workers.progress else 0, 0
    with closing(_measure_small(requests, workers)) as measured:
        for numbers, rows in measured:
            first = requests[numbers[0]]
            dtypes = first.baseline.dtype, first.candidate.dtype
            # Copied on this thread, into the memory that reading the headers has left free.
            runs.append(run := Scans(np.array(numbers), rows, first.baseline.shape, dtypes))
            single[run.numbers] = False
            take_run(run)
            if workers.progress:
                workers.progress(done := done + len(numbers) * request_bytes(first), total)
    left = {at: requests[at] for at in np.flatnonzero(single).tolist()}
    merged: dict[int, Result] = dict.fromkeys(left, _NOTHING)
    parts: dict[int, list[tuple[Index, Result]]] = defaultdict(list)
    failed: set[int] = set()
    with closing(_run(left, workers, failed)) as results:
        for tile, result in results:
            if tile.corner:
                parts[tile.number].append((tile.corner, result))
            else:
                merged[tile.number] = result
            if isinstance(result, EvidenceError):
                failed.add(tile.number)
            if workers.progress:
                workers.progress(done := done + tile.bytes, total)
    for number, found in parts.items():
        merged[number] = _merge([result for _, result in sorted(found)])
    return Results(merged, sorted(runs, key=lambda run: run.numbers[0]))


def _merge(results: list[Result]) -> Result:
    measured = []
    for result in results:
        if isinstance(result, EvidenceError):
            return result
        measured.append(result)
    return reduce(Measured.merge, measured)


def _measure_small(
    requests: Sequence[Request], workers: Workers
) -> Generator[tuple[small.Run, Array], None, None]:
    def measure(run: small.Run) -> Iterator[tuple[small.Run, Array]]:
        if (rows := small.measure_run([requests[number] for number in run])) is not None:
            yield run, rows

    runs = [] if workers.scheduler else list(small.runs_among(requests))
    if (threads := min(workers.threads or _cores(), len(runs))) > 1:
        return _on_threads(measure, iter(runs), threads)
    return (done for run in runs for done in measure(run))


def _measure_batch(batch: list[Tile]) -> Iterator[tuple[Tile, Result]]:
    return zip(batch, measure_tiles(batch), strict=True)


def _run(requests: dict[int, Request], workers: Workers, failed: set[int]) -> TileResults:
    total = sum(map(request_bytes, requests.values()))
    if workers.scheduler and total:
        from parity_cli.numerics.cluster import measure_on_cluster

        size = max(4 * tiling.TILE_BYTES, min(CLUSTER_BATCH_BYTES, total // _CLUSTER_BATCHES))
        return measure_on_cluster(workers.scheduler, _batches(requests, failed, size))
    batches = _batches(requests, failed, tiling.TILE_BYTES)
    threads = workers.threads or _default_threads(list(requests.values()), total)
    if threads == 1 or total <= tiling.TILE_BYTES:
        return (pair for batch in batches for pair in _measure_batch(batch))
    return _on_threads(_measure_batch, batches, threads)


def _cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return min(len(affinity(0)) if affinity else os.cpu_count() or 1, _MOST_CORES)


def _default_threads(requests: Sequence[Request], total: int) -> int:
    cores = 1 if total < _THREADED_PAIR_BYTES * len(requests) else _cores()
    sides = (side for request in requests for side in (request.baseline, request.candidate))
    in_flight = {side.pieces[0].source.concurrency for side in sides if side.pieces}
    return max([cores, *in_flight])


def _batches(requests: dict[int, Request], failed: set[int], size: int) -> Iterator[list[Tile]]:
    """Runs of tiles of about `size` bytes. A compressed tensor stays within one."""
    batch: list[Tile] = []
    held = 0
    for number, request in requests.items():
        divisible = True
        for position, tile in enumerate(tiles(number, request)):
            if position == 1:
                divisible = not any(map(is_sequential, (request.baseline, request.candidate)))
            if divisible and (held >= size or len(batch) >= _BATCH_TILES):
                yield batch
                batch, held = [], 0
            if number in failed:
                break
            batch.append(tile)
            held += tile.bytes
    if batch:
        yield batch


def _on_threads(
    measure: Callable[[Job], Iterable[Done]], batches: Iterator[Job], count: int
) -> Generator[Done, None, None]:
    finished: SimpleQueue[list[Done] | BaseException | None] = SimpleQueue()
    turn, stopped = threading.Lock(), threading.Event()

    def work() -> None:
        try:
            while not stopped.is_set():
                with turn:
                    batch = next(batches, None)
                if batch is None:
                    break
                measured = []
                for result in measure(batch):
                    measured.append(result)
                    if stopped.is_set():
                        return
                finished.put(measured)
            finished.put(None)
        except BaseException as error:
            finished.put(error)

    try:
        for _ in range(count):
            # Daemons, so that Ctrl-C does not wait for a read that hangs.
            threading.Thread(target=work, name="parity-measure", daemon=True).start()
        while count:
            message = finished.get()
            if isinstance(message, BaseException):
                raise message
            count -= message is None
            yield from message or ()
    finally:
        stopped.set()
