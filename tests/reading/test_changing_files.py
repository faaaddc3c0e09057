"""A file that changes while it is read gives no verdict. One that only grows still does."""

import json
import os
import pickle
import shutil

import numpy as np
import pytest
from safetensors.numpy import save

import parity_cli
from parity_cli import testing
from parity_cli.checks.tensors import engine
from parity_cli.readers import text
from parity_cli.readers.stores.locate import locate
from tests.command import FIXTURES
from tests.tensor_files.servers import s3_environment, s3_server, web_server


def weights(first=0.0, second=0.0, size=8):
    return save({"a": np.full(size, first, "f4"), "b": np.full(size, second, "f4")})


def replaced(path, content):
    path.with_name("draft").write_bytes(content)
    path.with_name("draft").replace(path)


def rewritten(path, content):
    before = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` does


def appended(path, content):
    with path.open("ab") as stream:
        stream.write(content)


@pytest.fixture
def after_headers(monkeypatch):
    """Run a function once the headers are read, just before the tensors are."""

    def arrange(change):
        measure, pending = engine.measure_pairs, [change]

        def change_then_measure(*arguments):
            while pending:
                pending.pop()()
            return measure(*arguments)

        monkeypatch.setattr(engine, "measure_pairs", change_then_measure)

    return arrange


def assert_changed(report, name):
    assert report.verdict == "BLOCKED"
    assert [found.code for found in report.findings] == ["changed"] * len(report.findings)
    assert report.findings[0].file.endswith(name) and report.first_divergence is None


@pytest.mark.parametrize("compare", [parity_cli.compare, testing.compare_values])
@pytest.mark.parametrize("size", [8, 1 << 17], ids=["read", "mapped"])
@pytest.mark.parametrize("becomes", [0.0, 2.0], ids=["passing", "failing"])
@pytest.mark.parametrize("change", [replaced, rewritten])
def test_changed_weights_are_blocked(tmp_path, after_headers, compare, size, becomes, change):
    a, b = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    a.write_bytes(weights(size=size))
    b.write_bytes(weights(1.0, size=size))
    after_headers(lambda: change(b, weights(becomes, size=size)))
    assert_changed(compare(a, b), b.name)
    assert compare(a, b).verdict == ("FAIL" if becomes else "PASS")


def test_a_changed_shard_beside_the_named_index_is_blocked(tmp_path, after_headers):
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": dict.fromkeys("ab", "part.safetensors")}))
    (tmp_path / "part.safetensors").write_bytes(weights(1.0))
    (tmp_path / "good.safetensors").write_bytes(weights())
    after_headers(lambda: replaced(tmp_path / "part.safetensors", weights()))
    assert_changed(parity_cli.compare(tmp_path / "good.safetensors", index), "part.safetensors")


def test_a_golden_that_changes_under_gates_is_blocked_and_freezes_none(tmp_path, after_headers):
    path, taps = tmp_path / "golden.npz", {"x": np.arange(4.0)}
    testing.save_goldens(path, {"x": -taps["x"]})
    gates = testing.GateRegistry(tmp_path / "gates.json", {"x": 0.99}, write=True)
    after_headers(lambda: testing.save_goldens(path, taps))
    assert_changed(testing.compare_taps(testing.load_goldens(path), taps, gates), path.name)
    assert not (tmp_path / "gates.json").exists()


def rows(wrong_at=None, steps=range(1, 41)):
    lines = (json.dumps({"step": n, "loss": 2.5 if n == wrong_at else 1.5}) for n in steps)
    return "".join(f"{line}\n" for line in lines).encode()


@pytest.mark.parametrize(
    ("change", "content", "verdict"),
    [
        (rewritten, rows(wrong_at=2), "BLOCKED"),
        (rewritten, rows(wrong_at=2) + b"\n", "BLOCKED"),
        (replaced, rows(wrong_at=2), "BLOCKED"),
        (appended, rows(steps=[41]), "FAIL"),
    ],
    ids=["rewritten", "rewritten-longer", "replaced", "appended"],
)
def test_a_log_that_changes_between_its_blocks(tmp_path, monkeypatch, change, content, verdict):
    a, b = tmp_path / "a.jsonl", tmp_path / "b.jsonl"
    a.write_bytes(rows())
    b.write_bytes(rows(wrong_at=39))
    blocks, pending = text.raw_blocks, [content]

    def changing(file, size):
        for block in blocks(file, size):
            yield block
            while file.name == b.name and pending:
                change(b, pending.pop())

    monkeypatch.setattr(text, "raw_blocks", changing)
    report = parity_cli.compare_curves(a, b, steps="1:40")
    assert not pending and report.verdict == verdict
    assert report.findings[0].code == ("changed" if verdict == "BLOCKED" else "out_of_tolerance")


@pytest.mark.parametrize(
    ("name", "change", "passes"),
    [
        ("trainer_state.json", lambda path: replaced(path, b"{}"), False),
        ("config.json", lambda path: rewritten(path, b"{}"), False),
        ("config.json", os.unlink, False),
        ("model.safetensors", lambda path: appended(path, b" "), False),
        ("trainer_state.json", lambda path: appended(path, b"\n"), True),
        ("new.txt", lambda path: path.write_text("not read"), True),
    ],
)
def test_a_change_during_another_check(tmp_path, monkeypatch, name, change, passes):
    from parity_cli.readers.stores.local import LocalLocation

    run = shutil.copytree(FIXTURES / "formats/trainer/a/checkpoint-12", tmp_path / "b")
    ask, pending = LocalLocation.failures, [change]

    def change_then_ask(self):
        while pending:
            pending.pop()(run / name)
        return ask(self)

    monkeypatch.setattr(LocalLocation, "failures", change_then_ask)
    report = parity_cli.compare(FIXTURES / "formats/trainer/a/checkpoint-12", run)
    assert report.passed == passes
    if not passes:
        assert_changed(report, name)


@pytest.fixture(params=["web", "undated", "s3"])
def publish(request, tmp_path, monkeypatch):
    """Returns the URL of the folder, as it is now."""
    if request.param != "s3":
        with web_server(tmp_path) as server:
            server.dates = request.param == "web"
            yield lambda: server.url
        return
    with s3_server() as server:
        for name, value in s3_environment(server.url).items():
            monkeypatch.setenv(name, value)
        yield lambda: server.upload(tmp_path, "changing")


def test_a_remote_file_that_changes_is_blocked(tmp_path, publish, after_headers):
    a, b = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    a.write_bytes(weights(size=4096))
    b.write_bytes(weights(second=1.0, size=4096))
    os.utime(b, (0, 0))  # a web server gives the time in whole seconds
    url = f"{publish()}/{b.name}"
    after_headers(lambda: (b.write_bytes(a.read_bytes()), publish()))
    assert_changed(parity_cli.compare(a, url), b.name)
    assert parity_cli.compare(a, url).passed


def test_a_remote_log_may_grow_but_not_be_rewritten(tmp_path, publish):
    log = tmp_path / "log.jsonl"
    log.write_bytes(rows())
    folder = locate(publish())
    text.read_text(folder / log.name)
    for content, codes in ((rows(steps=range(1, 50)), []), (rows(2, range(1, 60)), ["changed"])):
        log.write_bytes(content)
        publish()
        assert [failure.code for failure in folder.failures()] == codes


@pytest.mark.parametrize("lent", [False, True])
def test_a_store_without_versions_is_read_again(tmp_path, lent):
    path = tmp_path / "w.safetensors"
    path.write_bytes(weights(size=1 << 18))
    with web_server(tmp_path) as server:
        server.dates = False
        file = locate(f"{server.url}/{path.name}")
        (pickle.loads(pickle.dumps(file)) if lent else file).read(1 << 20, 4096)
        assert file.failures() == []
        path.write_bytes(weights(second=1.0, size=1 << 18))
        assert [failure.code for failure in file.failures()] == ["changed"]
