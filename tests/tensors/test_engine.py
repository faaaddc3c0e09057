"""Tiles, threads, and files that change under the engine."""

import os
import signal
import subprocess
import sys
import threading
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import parity_cli
from parity_cli.model.errors import EvidenceError
from parity_cli.numerics import backend, kernel, tiling, views
from parity_cli.numerics.dtypes import decode
from parity_cli.numerics.engine import Workers, measure_pairs
from parity_cli.numerics.loading import load, reshape
from parity_cli.numerics.request import Request
from parity_cli.readers.stores.local import MemoryLocation
from parity_cli.readers.tensors import from_array
from tests.command import run_process
from tests.tensors.arrays import measure, sharded


def load_array(tensor):
    return decode(load(tensor), tensor.dtype)


@st.composite
def layouts(draw, shape):
    cuts = [draw(st.sets(st.integers(0, size), max_size=4)) for size in shape]
    return {"cuts": cuts, "order": draw(st.sampled_from("CF"))}


shapes = st.lists(st.integers(1, 13), min_size=1, max_size=3).map(tuple)


@pytest.mark.usefixtures("small_tiles")
@given(data=st.data(), shape=shapes, dtype=st.sampled_from(["<f4", ">f4", ">i2", ">c8"]))
def test_any_sharding_against_any_other_names_the_global_index(data, shape, dtype):
    b = (100 * np.random.default_rng(0).normal(size=shape)).astype(dtype)
    c, index = b.copy(), tuple(data.draw(st.integers(0, size - 1)) for size in shape)
    c[index] += 3
    sides = [sharded(side, **data.draw(layouts(shape))) for side in (b, c)]
    measured = measure(*sides)
    assert (measured.elements, measured.differing, measured.worst.index) == (b.size, 1, index)
    assert measured.baseline_norm == pytest.approx(np.linalg.norm(b), rel=1e-6)
    assert measure(*sides, threads=3) == measured


@given(data=st.data(), shape=shapes)
def test_views_agree_with_numpy(data, shape):
    array = np.random.default_rng(0).normal(size=shape)
    axes = data.draw(st.permutations(range(len(shape))))
    flat = reshape(views.permute(sharded(array, **data.draw(layouts(shape))), axes), (array.size,))
    start = data.draw(st.integers(0, array.size - 1))
    length = data.draw(st.integers(1, array.size - start))
    expected = array.transpose(axes).reshape(-1)[start : start + length]
    assert np.array_equal(load_array(views.narrow(flat, 0, start, length)), expected)


def test_a_view_of_float4_may_start_inside_a_byte():
    array = np.random.default_rng(0).integers(-4, 5, (6, 5)).astype(ml_dtypes.float4_e2m1fn)
    view = reshape(views.permute(views.cut(from_array(array), (1, 0), (3, 5)), (1, 0)), (15,))
    assert np.array_equal(load_array(view), array[1:4].T.reshape(-1).astype("f4"))


@pytest.mark.parametrize("dtype", ["f4", "c8", ml_dtypes.bfloat16])
def test_lazy_negation_and_conjugation_are_applied(dtype):
    array = (np.arange(1, 5) * (1 + 2j if dtype == "c8" else 1)).astype(dtype)
    stored = from_array(array)
    flagged = replace(stored, pieces=(replace(stored.pieces[0], negate=True, conjugate=True),))
    assert measure(flagged, -array.conj() if dtype == "c8" else -array).differing == 0


@dataclass(frozen=True)
class Distant(MemoryLocation):
    reads: list = field(default_factory=list, compare=False)
    concurrency = 4

    def read(self, offset, length):
        self.reads.append(length)
        return super().read(offset, length)


def test_resharded_remote_bytes_are_fetched_once(monkeypatch):
    monkeypatch.setattr(tiling, "TILE_BYTES", 4096)
    array = np.random.default_rng(0).normal(size=(200, 90))
    sides = [sharded(array, cuts, source=Distant) for cuts in ([(70, 150), ()], [(), (30, 61)])]
    assert measure(*sides, threads=None).differing == 0
    for side in sides:
        assert sum(sum(piece.source.reads) for piece in side.pieces) == array.nbytes


def test_small_remote_tensors_share_requests(tmp_path):
    np.savez(tmp_path / "a.npz", **{f"w{i}": np.full(100, i) for i in range(200)})
    side = Distant("a.npz", (tmp_path / "a.npz").read_bytes())
    tensors = parity_cli.readers.tensors.read_tensors(side).tensors.values()
    side.reads.clear()
    results = measure_pairs([Request(tensor, tensor) for tensor in tensors])
    assert [result.whole.baseline.mean for result in results] == list(range(200))
    assert len(side.reads) == 1


@pytest.mark.usefixtures("small_tiles")
def test_a_compressed_tensor_is_inflated_once_whatever_the_threads(tmp_path):
    array = np.asfortranarray(np.random.default_rng(0).normal(size=(60, 50)))
    np.savez_compressed(tmp_path / "a.npz", w=array)
    side = Distant("a.npz", (tmp_path / "a.npz").read_bytes())
    tensor = parity_cli.readers.tensors.read_tensors(side).tensors["w"]
    side.reads.clear()
    assert measure(array, tensor, threads=4).differing == 0
    assert sum(side.reads) < 1.1 * side.size()


@pytest.mark.usefixtures("small_tiles")
def test_progress_reaches_the_total_on_the_calling_thread():
    calls = []

    def progress(done, total):
        calls.append((done, total, threading.get_ident()))

    tensor = from_array(np.ones(1000))
    measure_pairs([Request(tensor, tensor)], Workers(threads=3, progress=progress))
    assert len(calls) > 3 and calls == sorted(calls)
    assert calls[-1] == (16_000, 16_000, threading.get_ident())


@pytest.mark.usefixtures("small_tiles")
def test_a_failed_read_spoils_only_its_own_tensor():
    whole = from_array(np.ones(1000))
    short = replace(whole.pieces[0], source=MemoryLocation("short", bytes(4000)))
    requests = [Request(whole, replace(whole, pieces=(short,))), Request(whole, whole)]
    failed, fine = measure_pairs(requests, Workers(threads=2))
    assert isinstance(failed, EvidenceError) and failed.file == "short"
    assert fine.whole.elements == 1000


@pytest.mark.parametrize("lost", [8, 1 << 19], ids=["within-a-page", "many-pages"])
@pytest.mark.skipif(not backend.VARIANTS, reason="only the C kernel maps files")
def test_a_file_that_shrinks_while_mapped_is_blocked(tmp_path, monkeypatch, lost):
    for side in "ab":
        np.save(tmp_path / f"{side}.npy", np.zeros(1 << 18, "f4"))
    size, scan = (tmp_path / "b.npy").stat().st_size, kernel.measure

    def shrink_then_scan(*arguments):
        os.truncate(tmp_path / "b.npy", size - lost)
        return scan(*arguments)

    monkeypatch.setattr(kernel, "measure", shrink_then_scan)
    report = parity_cli.compare_tensors(tmp_path / "a.npy", tmp_path / "b.npy")
    assert report.verdict == "BLOCKED"
    assert (report.findings[0].code, report.findings[0].file) == (
        "truncated",
        str(tmp_path / "b.npy"),
    )


STALLED_COMMAND = """
import sys, threading
from parity_cli.cli.main import main
from parity_cli.numerics import kernel, tiling

def stall(*arguments):
    print("measuring", flush=True)
    threading.Event().wait()

kernel.measure, tiling.TILE_BYTES = stall, 256
main()
"""


def test_ctrl_c_does_not_wait_for_a_stalled_thread_and_leaves_no_report(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(1000))
    arguments = ["compare-tensors", "a.npy", "a.npy", "--threads", "2", "--json", "report.json"]
    with subprocess.Popen(
        [sys.executable, "-c", STALLED_COMMAND, *arguments],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        try:
            assert process.stdout.read(9) == b"measuring"
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=60) == 130
        finally:
            process.kill()
    assert os.listdir(tmp_path) == ["a.npy"]


def test_the_twin_can_be_forced_and_the_version_says_so():
    assert "NumPy" in run_process("--version", env={**os.environ, "PARITY_KERNEL": "numpy"}).out
