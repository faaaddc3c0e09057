"""Sides given as URLs, served on loopback."""

import base64
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.numpy import save_file

from parity_cli.model.errors import EvidenceError
from parity_cli.model.urls import parse_url, without_credentials
from parity_cli.readers import limits
from parity_cli.readers.stores.drivers import explain
from parity_cli.readers.stores.locate import locate
from parity_cli.readers.stores.recent import RecentRanges
from parity_cli.readers.stores.remote import ATTEMPTS
from parity_cli.readers.text import read_text
from tests.command import run_process
from tests.tensor_files.loading import content, read
from tests.tensor_files.servers import s3_environment, s3_server, web_server

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
STORED = ["model", "dcp", "state.pt", "step 1+.npz", "arrays"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The same weights in each format, and `flipped`, which differs in one bit."""
    root = tmp_path_factory.mktemp("runs")
    random = np.random.default_rng(0)
    weights = {name: random.normal(size=(256, 256)).astype("f4") for name in ("a", "b")}
    for folder in ("model", "arrays", "flipped"):
        (root / folder).mkdir()
    shards = {name: f"shard-{name}.safetensors" for name in weights}
    for name, array in weights.items():
        save_file({name: array}, root / "model" / shards[name])
        np.save(root / f"arrays/{name}.npy", array)
    (root / "model/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    state = {name: torch.from_numpy(array) for name, array in weights.items()}
    dcp.save(state, checkpoint_id=root / "dcp", no_dist=True)
    torch.save(state, root / "state.pt")
    np.savez_compressed(root / "step 1+.npz", **weights)
    weights["b"].view("u4")[200, 3] ^= 1
    save_file(weights, root / "flipped/model.safetensors")
    (root / "empty.txt").touch()
    return root


@pytest.fixture
def web(runs):
    with web_server(runs) as server:
        yield server


@pytest.fixture(scope="module")
def s3(runs):
    with s3_server() as server, pytest.MonkeyPatch.context() as patch:
        for name, value in s3_environment(server.url).items():
            patch.setenv(name, value)
        server.root = server.upload(runs, "all")
        yield server


@pytest.fixture(params=["web", "s3"])
def store(request):
    server = request.getfixturevalue(request.param)
    return server, getattr(server, "root", server.url)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setenv("PARITY_REMOTE_TIMEOUT", "0.2")


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr("parity_cli.readers.stores.remote._FIRST_PAUSE", 0)


def measured(run):
    [check] = run.json["checks"]
    return run.code, check["compared"], check["tensors"], run.json["first_divergence"]["name"]


@pytest.mark.parametrize("name", STORED)
def test_a_url_gives_the_local_result_and_fetches_each_byte_once(name, store, runs, parity):
    server, root = store
    local = parity("compare-checkpoints", runs / name, runs / "flipped", "--json", "-")
    server.sent.clear()

    remote = parity("compare-checkpoints", f"{root}/{name}", runs / "flipped", "--json", "-")

    assert measured(remote) == measured(local)
    assert (remote.code, remote.json["first_divergence"]["name"]) == (1, "b")
    files = [runs / name, *(runs / name).glob("*")]
    assert sum(server.sent) < 1.1 * sum(file.stat().st_size for file in files if file.is_file())


def test_a_hub_repository_is_read_by_range_and_resolved_once(runs, tmp_path):
    """The real driver, against a stand-in for the Hub's two listing calls."""
    files = list(shutil.copytree(runs / "model", tmp_path / "cdn").iterdir())
    refusals = [(429, {"RateLimit": '"resolvers";r=0;t=1'})]
    tree = [{"type": "file", "path": f.name, "size": f.stat().st_size, "oid": "0"} for f in files]

    def api(path):
        if path.startswith("/api/models/org/model"):
            return json.dumps(tree if "/tree/" in path else {"id": "org/model"}).encode()
        moved = 302, {"Location": f"{cdn.url}/{path.rpartition('/')[2]}"}
        return refusals.pop() if refusals else moved

    with web_server(tmp_path) as server, web_server(tmp_path / "cdn") as cdn:
        server.fault = api
        hub = {"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "home")}
        quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_TOKEN": "hf_test", "no_proxy": "127.0.0.1"}

        run = run_process(
            "compare", "hf://org/model@main", runs / "flipped", env=os.environ | hub | quiet
        )

    assert (run.code, run.err) == (1, "")
    assert "[200, 3]" in run.out
    assert sum(cdn.sent) < 1.1 * sum(file.stat().st_size for file in files)
    resolved = [path for path, _ in server.requests if "/resolve/" in path]
    assert len(resolved) == len(set(resolved)) + 1 < len(cdn.requests)
    assert {token for _, token in cdn.requests} == {None}


@pytest.mark.parametrize(("seconds", "requests"), [(7, ATTEMPTS + 2), (601, 1)])
def test_a_rate_limit_is_waited_out_within_reason(web, monkeypatch, seconds, requests):
    refusals, waits = [(429, {"Retry-After": str(seconds)})] * (ATTEMPTS + 1), []
    monkeypatch.setattr("parity_cli.readers.stores.remote.time.sleep", waits.append)
    monkeypatch.setattr(web, "fault", lambda path: refusals.pop() if refusals else None)
    before = len(web.requests)
    with suppress(EvidenceError):
        locate(f"{web.url}/state.pt")
    assert (len(web.requests) - before, waits) == (requests, [seconds] * (requests - 1))


def test_a_403_from_google_is_final():
    """gcsfs raises it as a bare OSError."""
    assert explain(OSError("Forbidden: b/runs/o\nno access")).kind == "lasting"
    assert explain(OSError("broken pipe")).kind == "passing"


def test_pieces_can_be_sent_to_another_process(store, runs):
    found = pickle.loads(pickle.dumps(read(f"{store[1]}/step 1+.npz").tensors))

    assert content(read(runs / "model")).keys() == found.keys()
    piece = found["b"].pieces[0]
    assert piece.source.read(piece.offset, piece.length) == content(read(runs / "model"))["b"][2]


def test_a_remote_folder_behaves_like_a_local_one(store, runs):
    folder = locate(store[1] + "/")

    assert [child.name for child in folder.children()] == sorted(os.listdir(runs))
    assert (folder / "model").is_dir() and not (folder / "model").is_file()
    assert not (folder / "absent").is_dir() and not (folder / "absent/file").is_file()
    assert read_text(folder / "empty.txt") == ""
    assert "weight_map" in read_text((folder / "dcp").parent / "model/model.safetensors.index.json")


def test_a_url_that_does_not_exist_is_a_usage_error(store, runs, parity):
    run = parity("compare", f"{store[1]}/absent", runs / "model")

    assert run.code == 2
    assert "does not exist" in run.err


@pytest.mark.parametrize("fault", ["silence", 500, 403])
@pytest.mark.parametrize("failing", ["/model", "index.json", "shard-b"])
def test_a_failed_read_is_blocked_and_never_absence(fault, failing, web, runs, parity, impatient):
    web.fault = lambda path: fault if failing in path else None

    run = parity("compare", runs / "model", f"{web.url}/model", "--json", "-")

    assert (run.code, run.json["verdict"]) == (3, "BLOCKED")
    assert "cannot be read" in run.out


def test_a_file_whose_kind_could_not_be_told_blocks(runs, tmp_path, parity, no_pauses):
    shutil.copytree(runs / "model", tmp_path / "model")
    (tmp_path / "model/train.log").write_text("starting\n")
    with web_server(tmp_path) as server:
        sides = runs / "model", f"{server.url}/model"
        assert parity("compare", *sides).code == 0
        server.fault = lambda path: 500 if "train.log" in path else None

        run = parity("compare", *sides)

    assert run.code == 3
    assert "train.log" in run.out


def test_a_control_that_was_fetched_in_part_sets_no_limits(tmp_path, parity, no_pauses):
    weights = np.linspace(1, 2, 64, dtype="f4")
    for name, scale in (("baseline", 1), ("candidate", 1 + 2e-7), ("control", 1 - 2e-7)):
        (tmp_path / name).mkdir()
        save_file({"w": weights * scale}, tmp_path / name / "model.safetensors")
        (tmp_path / name / "train.log").write_text("starting\n")
    with web_server(tmp_path) as server:
        command = ["compare", tmp_path / "baseline", tmp_path / "candidate"]
        command += ["--control", f"{server.url}/control"]
        assert parity(*command).code == 0
        server.fault = lambda path: 500 if "train.log" in path else None

        run = parity(*command)

    assert run.code == 3
    assert "control/train.log" in run.out


def test_an_s3_server_that_stops_answering_is_blocked(web, runs, parity, monkeypatch, impatient):
    web.fault = lambda path: "silence"
    for name, value in s3_environment(web.url).items():
        monkeypatch.setenv(name, value)

    run = parity("compare-checkpoints", runs / "model", "s3://runs/all/model")

    assert run.code == 3
    assert "stopped answering" in run.out + run.err


def test_ctrl_c_does_not_wait_for_a_silent_server(web, runs):
    stuck = threading.Event()
    web.fault = lambda path: (stuck.set() or "silence") if "shard-b" in path else None
    index = f"{web.url}/model/model.safetensors.index.json"
    process = subprocess.Popen(
        [sys.executable, "-m", "parity_cli", "compare-checkpoints", index, runs / "model"],
        env=os.environ | {"PARITY_REMOTE_TIMEOUT": "3600"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    try:
        assert stuck.wait(120)
        process.send_signal(signal.SIGINT)

        assert process.wait(120) == 130
    finally:
        process.kill()


def test_retries_ride_out_a_hiccup_and_are_bounded(web, no_pauses):
    file = locate(f"{web.url}/state.pt")
    answers = iter([503] * (ATTEMPTS - 1) + [None] + [503] * ATTEMPTS + [None])
    web.fault = lambda path: next(answers)

    assert len(file.read(1000, 10)) == 10
    with pytest.raises(EvidenceError, match="status 503"):
        file.read(2000, 10)
    assert list(answers) == [None]


def test_a_remote_file_that_shrinks_is_reported(runs, tmp_path):
    shutil.copy(runs / "state.pt", tmp_path)
    with web_server(tmp_path) as server:
        piece = read(f"{server.url}/state.pt").tensors["b"].pieces[0]
        os.truncate(tmp_path / "state.pt", piece.offset + 8)

        with pytest.raises(EvidenceError, match="shrank"):
            piece.source.read(piece.offset, piece.length)


def test_a_server_without_ranges_serves_up_to_the_limit(web, runs, monkeypatch):
    web.ranges = False

    assert content(read(f"{web.url}/dcp")) == content(read(runs / "model"))
    monkeypatch.setattr(limits, "UNRANGED_BYTES", limits.Limit(limits.UNRANGED_BYTES.name, 1000))
    with pytest.raises(EvidenceError, match=limits.UNRANGED_BYTES.name):
        read(f"{web.url}/state.pt")


@pytest.mark.parametrize("fault", [None, 403, 404])
def test_credentials_reach_the_server_and_no_report(fault, runs, tmp_path, parity):
    shutil.copytree(runs / "model", tmp_path / "model")
    (tmp_path / "policy.toml").write_text("")
    reports = {kind: tmp_path / f"out.{kind}" for kind in ("json", "html", "junit", "markdown")}
    flags = [word for kind, path in reports.items() for word in (f"--{kind}", path)]
    with web_server(tmp_path) as server:
        server.fault = lambda path: fault if "model" in path else None
        signed = server.url.replace("//", "//reader:SECRET1@") + "/{}?signature=SECRET2"
        side, policy = signed.format("model"), signed.format("policy.toml")

        run = parity("compare", side, side, "--policy", policy, "--control", side, *flags)

    written = [path.read_text() for path in reports.values() if path.exists()]
    assert run.code == {None: 0, 403: 3, 404: 2}[fault]
    assert "SECRET" not in "".join([run.out, run.err, *written])
    login = "Basic " + base64.b64encode(b"reader:SECRET1").decode()
    assert all("SECRET2" in path and sent == login for path, sent in server.requests)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://KEY:se/cr+et@bucket/run", "s3://bucket/run"),
        ("https://user:p@ss@host:8443/a@b?sig=1", "https://host:8443/a@b"),
        ("https://token@host/a", "https://host/a"),
        ("http://host:8080/a@b", "http://host:8080/a@b"),
        ("hf://gpt2@main/model.safetensors", "hf://gpt2@main/model.safetensors"),
        ("hf://org/model@v1", "hf://org/model@v1"),
    ],
)
def test_a_url_is_shown_without_its_credentials(url, shown):
    assert str(parse_url(url)) == shown
    assert without_credentials(f"see '{url}' now") == f"see '{shown}' now"


@pytest.mark.parametrize(("scheme", "extra"), [("s3", "s3"), ("gs", "gcs"), ("hf", "hf")])
def test_a_missing_driver_names_its_extra(scheme, extra, runs, parity, monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)

    run = parity("compare", f"{scheme}://bucket/run", runs)

    assert run.code == 2
    assert f"parity-cli[{extra}]" in run.err


def test_recent_ranges_serve_only_what_they_hold_and_forget_the_oldest():
    recent = RecentRanges(8)
    recent.keep("a", 10, b"0123")
    recent.keep("b", 10, b"4567")

    assert (recent.find("a", 11, 3), recent.find("b", 10, 2)) == (b"123", b"45")
    assert recent.find("a", 9, 2) is recent.find("a", 11, 4) is recent.find("c", 10, 1) is None
    recent.keep("a", 0, b"8")
    assert (recent.find("a", 10, 1), recent.find("b", 10, 1)) == (None, b"4")
