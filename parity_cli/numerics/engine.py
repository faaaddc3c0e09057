"""Measuring many pairs of tensors in one pass, on local threads or on a Dask cluster."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import reduce
from queue import SimpleQueue

from parity_cli.model.errors import EvidenceError
from parity_cli.numerics import tiling
from parity_cli.numerics.measurement import Index
from parity_cli.numerics.request import Measured, Request
from parity_cli.numerics.task import Result, measure_tiles
from parity_cli.numerics.tiling import Tile, is_sequential, request_bytes, tiles

Results = Generator[tuple[Tile, Result], None, None]

# Each thread holds two tiles, so this bounds the memory. --threads overrides it.
_MOST_CORES = 8
_BATCH_TILES = 512
# Under this much for each pair the time goes to Python, and threads only contend for it.
_THREADED_PAIR_BYTES = 128 << 10
CLUSTER_BATCH_BYTES = 512 << 20
_CLUSTER_BATCHES = 256  # small inputs are still spread over this many tasks


@dataclass(frozen=True, kw_only=True)
class Workers:
    """Where tiles are measured. The results are the same for every choice."""

    threads: int | None = None
    scheduler: str | None = None
    progress: Callable[[int, int], None] | None = None  # called on the calling thread


def measure_pairs(requests: Sequence[Request], workers: Workers | None = None) -> list[Result]:
    """One result for each request: its measurement, or why its bytes could not be read."""
    workers = workers or Workers()
    total, done = sum(map(request_bytes, requests)), 0
    merged: list[Result] = [Measured()] * len(requests)
    parts: dict[int, list[tuple[Index, Result]]] = defaultdict(list)
    failed: set[int] = set()
    with closing(_run(requests, workers, total, failed)) as results:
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
    return merged


def _merge(results: list[Result]) -> Result:
    measured = []
    for result in results:
        if isinstance(result, EvidenceError):
            return result
        measured.append(result)
    return reduce(Measured.merge, measured)


def _run(requests: Sequence[Request], workers: Workers, total: int, failed: set[int]) -> Results:
    if workers.scheduler and total:
        from parity_cli.numerics.cluster import measure_on_cluster

        size = max(4 * tiling.TILE_BYTES, min(CLUSTER_BATCH_BYTES, total // _CLUSTER_BATCHES))
        return measure_on_cluster(workers.scheduler, _batches(requests, failed, size))
    batches = _batches(requests, failed, tiling.TILE_BYTES)
    threads = workers.threads or _default_threads(requests, total)
    if threads == 1 or total <= tiling.TILE_BYTES:
        return (pair for batch in batches for pair in zip(batch, measure_tiles(batch), strict=True))
    return _measure_on_threads(batches, threads)


def _default_threads(requests: Sequence[Request], total: int) -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    if total < _THREADED_PAIR_BYTES * len(requests):
        cores = 1
    sides = (side for request in requests for side in (request.baseline, request.candidate))
    in_flight = {side.pieces[0].source.concurrency for side in sides if side.pieces}
    return max([min(cores, _MOST_CORES), *in_flight])


def _batches(requests: Sequence[Request], failed: set[int], size: int) -> Iterator[list[Tile]]:
    """Runs of tiles of about `size` bytes. A compressed tensor stays within one."""
    batch: list[Tile] = []
    held = 0
    for number, request in enumerate(requests):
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


def _measure_on_threads(batches: Iterator[list[Tile]], count: int) -> Results:
    finished: SimpleQueue[list[tuple[Tile, Result]] | BaseException | None] = SimpleQueue()
    turn, stopped = threading.Lock(), threading.Event()

    def work() -> None:
        try:
            while not stopped.is_set():
                with turn:
                    batch = next(batches, None)
                if batch is None:
                    break
                measured = []
                for tile, result in zip(batch, measure_tiles(batch), strict=True):
                    measured.append((tile, result))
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
