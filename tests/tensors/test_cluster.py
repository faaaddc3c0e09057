"""--scheduler, on a real cluster. The later tests take it apart, so they run in this order."""

import os
import shutil
import socket

import numpy as np
import pytest
from safetensors.numpy import save_file

import parity_cli
from parity_cli.numerics import cluster as on_cluster
from parity_cli.numerics import engine, tiling
from tests.tensors.dask_cluster import dask_cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with dask_cluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """Compares two files, named by relative paths, in some thirty tasks."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tiling, "TILE_BYTES", 8_000)
    random = np.random.default_rng(0)
    baseline = {f"w{i}": random.normal(size=(100, 80)).astype("f4") for i in range(30)}
    candidate = {name: array * np.float32(1.0001) for name, array in baseline.items()}
    candidate["w7"][60, 3] += 1
    save_file(baseline, "a.safetensors")
    np.savez_compressed("b.npz", **candidate)

    def run(**options):
        report = parity_cli.compare_checkpoints("a.safetensors", "b.npz", rtol=1e-3, **options)
        return report.checks[0]

    return run


def test_a_file_that_is_replaced_under_the_workers_is_blocked(cluster, compare, monkeypatch):
    gather = on_cluster._gather

    def replace_then_gather(*arguments):
        os.replace(shutil.copy("a.safetensors", "draft"), "a.safetensors")
        return gather(*arguments)

    monkeypatch.setattr(on_cluster, "_gather", replace_then_gather)
    result = compare(scheduler=cluster.address)
    assert (result.verdict, result.findings[0].code) == ("BLOCKED", "changed")


def test_a_cluster_gives_the_local_result(cluster, compare):
    local = compare()
    assert [(found.name, found.data["index"]) for found in local.findings] == [("w7", (60, 3))]
    assert compare(scheduler=cluster.address) == local


def test_a_file_that_workers_cannot_read_is_blocked(cluster, compare, tmp_path):
    def remove(done, total):
        (tmp_path / "b.npz").unlink(missing_ok=True)

    result = compare(scheduler=cluster.address, progress=remove, ignore="w7")
    assert (result.verdict, result.findings[0].file) == ("BLOCKED", str(tmp_path / "b.npz"))


def test_killing_a_worker_changes_nothing(cluster, compare):
    result = compare(scheduler=cluster.address, progress=lambda *_: cluster.workers[0].kill())
    assert cluster.workers[0].wait() < 0
    assert result == compare()


def test_losing_every_worker_is_blocked(cluster, compare, monkeypatch):
    monkeypatch.setattr(on_cluster, "WORKERLESS_SECONDS", 1)
    result = compare(
        scheduler=cluster.address, progress=lambda *_: [w.kill() for w in cluster.workers]
    )
    assert result.verdict == "BLOCKED" and "no workers" in result.findings[0].message


def test_losing_the_scheduler_is_blocked(cluster, compare, monkeypatch):
    def first_then_lose_it(*arguments):
        batches = make_batches(*arguments)
        yield next(batches)
        cluster.scheduler.kill()
        yield from batches

    make_batches = engine._batches
    monkeypatch.setattr(engine, "_batches", first_then_lose_it)
    result = compare(scheduler=cluster.address)
    assert (result.verdict, result.findings[0].code) == ("BLOCKED", "cluster")


@pytest.mark.parametrize("address", ["http://127.0.0.1:1", "127.0.0.1", "tcp://127.0.0.1:99999"])
def test_a_malformed_address_is_rejected(compare, address):
    with pytest.raises(parity_cli.UsageError, match="tcp://HOST"):
        compare(scheduler=address)


def test_a_scheduler_that_does_not_answer_is_blocked(compare, monkeypatch):
    monkeypatch.setattr(on_cluster, "CONNECT_SECONDS", 0.2)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        result = compare(scheduler=f"tcp://127.0.0.1:{reserved.getsockname()[1]}")
    assert (result.verdict, result.findings[0].code) == ("BLOCKED", "cluster")
