"""What a Dask task costs on a loopback cluster of two workers, and a projection from that."""

import tempfile
from pathlib import Path
from unittest.mock import patch

from benchmarks.checkpoints import write_pair
from benchmarks.harness import best_seconds, show
from parity_cli.numerics import engine, tiling
from parity_cli.numerics.engine import Workers, measure_pairs
from parity_cli.numerics.request import Request
from parity_cli.readers.stores.locate import locate
from parity_cli.readers.tensors import read_tensors
from tests.tensors.dask_cluster import dask_cluster

TASKS = 100
PROJECTED_BYTES, PROJECTED_WORKERS = 2e12, 32
ASSUMED_READ_RATES = (1e9, 3e9)  # bytes a second that one worker gets from its storage


def requests_for(files):
    baseline, candidate = (read_tensors(locate(file)).tensors for file in files)
    return [Request(baseline[name], candidate[name]) for name in baseline]


def seconds_per_task(folder, workers, tiles):
    """Tiles this small take no time to measure, so what remains is making and sending them."""
    shape = (tiles, 64)
    requests = requests_for(write_pair(folder, count=TASKS, shape=shape))
    with (
        patch.object(tiling, "TILE_BYTES", 2 * shape[1]),
        patch.object(engine, "_CLUSTER_BATCHES", TASKS),
    ):
        connecting = best_seconds(lambda: measure_pairs(requests[:1], workers))
        return (best_seconds(lambda: measure_pairs(requests, workers)) - connecting) / TASKS


def main():
    tiles = engine.CLUSTER_BATCH_BYTES // (2 * tiling.TILE_BYTES)
    with tempfile.TemporaryDirectory() as folder, dask_cluster(Path(folder)) as cluster:
        workers = Workers(scheduler=cluster.address)
        per_task = seconds_per_task(folder, workers, tiles)
        show(f"a task of {tiles} tiles, without its reading, ms", 1e3 * per_task)

        files = write_pair(folder, count=16)
        requests, gigabytes = requests_for(files), sum(f.stat().st_size for f in files) / 1e9
        for label, where in (("two threads", Workers(threads=2)), ("two workers", workers)):
            seconds = best_seconds(lambda where=where: measure_pairs(requests, where))
            show(f"cached files on {label}, GB/s", gigabytes / seconds)

    # As if no task's overhead overlapped with another's, or with reading.
    overhead = PROJECTED_BYTES / engine.CLUSTER_BATCH_BYTES * per_task
    show("projection: overhead of the tasks for 2 x 1 TB, s", overhead)
    for rate in ASSUMED_READ_RATES:
        label = f"{PROJECTED_WORKERS} workers that each read {rate / 1e9:g} GB/s"
        reading = PROJECTED_BYTES / PROJECTED_WORKERS / rate
        show(f"projection: 2 x 1 TB on {label}, s", overhead + reading)


if __name__ == "__main__":
    main()
