"""Weights that are there, but unread or held twice, do not go unnoticed."""

import json
import pickle

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from parity_cli import compare, compare_checkpoints, compare_tensors

W = np.arange(4, dtype="f4")
CURVE = "step,loss\n1,3.0\n2,2.5\n3,2.25\n"


def put(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        file.write_text(content)
    elif file.suffix == ".bin":
        torch.save({name: torch.from_numpy(array) for name, array in content.items()}, file)
    else:
        save_file(content, file)


@pytest.fixture
def sides(tmp_path):
    return tmp_path / "a", tmp_path / "b"


def on_both(sides, files):
    for side in sides:
        for path, content in files.items():
            put(side / path, content)


def left_out(report):
    return str([*report.not_checked, *(i for check in report.checks for i in check.not_checked)])


@pytest.mark.parametrize("beside", [{"config.json": '{"lr": 1}'}, {"taps.safetensors": {"x": W}}])
@pytest.mark.parametrize(
    "path",
    [
        "model.ggml",
        "export/Net.TFLITE",
        "final/tf_model.h5",
        "params.pkl",
        "model.safetensors.gz",
        "model.tar.gz",
        "variables/variables.data-00000-of-00001",
    ],
)
def test_unread_weights_block_unless_curves_or_the_user_take_their_place(sides, beside, path):
    on_both(sides, {path: "opaque", **beside})
    [finding] = compare(*sides).findings
    assert (finding.verdict, finding.code) == ("BLOCKED", "unknown_format")
    assert finding.file == str(sides[0] / path)
    assert compare_checkpoints(*sides).verdict == "BLOCKED"
    assert compare(*sides, skip="checkpoints").verdict == "PASS"
    ignored = compare(*sides, ignore=path)
    assert (ignored.verdict, path in left_out(ignored)) == ("PASS", True)

    on_both(sides, {"metrics.csv": CURVE})
    report = compare(*sides)
    assert (report.verdict, path in left_out(report)) == ("PASS", True)
    assert compare(*sides, skip="curves").verdict == "BLOCKED"
    assert compare(*sides, values=True).verdict == "BLOCKED"


@pytest.mark.parametrize(
    ("read", "unread", "verdict"),
    [
        ("model.safetensors", "onnx/model.onnx", "PASS"),
        ("model.safetensors", "tf_model.h5", "PASS"),
        ("model.safetensors", "checkpoint-5/model.h5", "PASS"),
        ("model.safetensors", "ema.h5", "BLOCKED"),
        ("model.safetensors", "vae/model.h5", "BLOCKED"),
        ("model.safetensors", "vae/model.tflite", "BLOCKED"),
        ("unet/model.safetensors", "unet/model.onnx", "PASS"),
        ("unet/model.safetensors", "vae/model.tflite", "BLOCKED"),
    ],
)
def test_an_export_is_listed_only_beside_weights_that_were_read(sides, read, unread, verdict):
    on_both(sides, {read: {"w": W}})
    put(sides[1] / unread, "opaque")
    report = compare(*sides)
    assert (report.verdict, unread in left_out(report)) == (verdict, True)


@pytest.mark.parametrize(
    ("content", "verdict"),
    [
        (pickle.dumps({"w": W}), "BLOCKED"),
        (b"\x89HDF\r\n\x1a\n", "BLOCKED"),
        (pickle.dumps({"seconds": 3}), "PASS"),
    ],
)
def test_unread_weights_are_known_by_their_content_under_any_name(sides, content, verdict):
    on_both(sides, {"model.safetensors": {"w": W}})
    for side in sides:
        (side / "critic.out1").write_bytes(content)
    assert compare(*sides).verdict == "PASS"  # the same bytes hold the same weights
    (sides[1] / "critic.out1").write_bytes(content + b".")
    assert compare(*sides).verdict == verdict


@pytest.mark.parametrize("folder", ["final", "checkpoint-500", "saves/best"])
@pytest.mark.parametrize("beside", [{"config.json": '{"lr": 1}'}, {"taps.safetensors": {"x": W}}])
def test_nested_weights_are_compared_where_they_are_the_only_ones(sides, folder, beside):
    on_both(sides, beside)
    put(sides[0] / folder / "model.safetensors", {"w": W})
    assert compare(*sides).verdict == "BLOCKED"
    put(sides[1] / folder / "model.safetensors", {"w": W})
    assert compare(*sides).check("checkpoints").verdict == "PASS"
    put(sides[1] / folder / "model.safetensors", {"w": W + 1})
    for command in (compare, compare_checkpoints):
        report = command(*sides)
        assert (report.verdict, report.first_divergence.name.endswith("w")) == ("FAIL", True)

    on_both(sides, {"metrics.csv": CURVE})
    report = compare(*sides)
    assert (report.verdict, folder in left_out(report)) == ("PASS", True)


def shards(tensors, *, index):
    name = "model-00001-of-00001.safetensors"
    listing = json.dumps({"weight_map": dict.fromkeys(tensors, name)})
    return {name: tensors} | ({"model.safetensors.index.json": listing} if index else {})


COPIES = {
    "indexed shards": lambda tensors: shards(tensors, index=True),
    "bare shards": lambda tensors: shards(tensors, index=False),
    "another format": lambda tensors: {"pytorch_model.bin": tensors},
}


@pytest.mark.parametrize("command", [compare, compare_checkpoints, compare_tensors])
@pytest.mark.parametrize("folder", ["", "unet/", "final/"])
@pytest.mark.parametrize("holder", [0, 1])
@pytest.mark.parametrize("copy", COPIES)
def test_a_second_copy_of_the_weights_must_agree_too(sides, command, folder, holder, copy):
    on_both(sides, {f"{folder}model.safetensors": {"w": W}})
    for values, codes in ((W, []), (W + 1, ["ambiguous"])):
        for name, content in COPIES[copy]({"w": values}).items():
            put(sides[holder] / folder / name, content)
        report = command(*sides)
        assert [finding.code for finding in report.findings] == codes
        assert all(finding.file.startswith(str(sides[holder])) for finding in report.findings)


@pytest.mark.parametrize(
    ("copy", "verdict"), [("bare shards", "BLOCKED"), ("another format", "PASS")]
)
def test_only_another_format_may_hold_further_tensors(sides, copy, verdict):
    on_both(sides, {"model.safetensors": {"w": W}})
    on_both(sides[1:], COPIES[copy]({"w": W, "more": W}))
    assert compare(*sides).verdict == verdict
    assert compare(sides[0] / "model.safetensors", sides[1]).verdict == verdict
    assert compare(*(side / "model.safetensors" for side in sides)).verdict == "PASS"


@pytest.mark.parametrize(
    "path", ["net.raw", "blob", "out/w.bin", "final/train.data", "weights.txt"]
)
@pytest.mark.parametrize("dtype", ["f4", "f2", "i1"])
def test_raw_weights_under_any_name_leave_a_config_nothing_to_rest_on(sides, path, dtype):
    on_both(sides, {"config.json": '{"lr": 1}', path: ""})
    values = (np.random.default_rng(0).normal(size=64) * 20).astype(dtype)
    for side in sides:
        values.tofile(side / path)
    assert compare(*sides).verdict == "PASS"
    values[::-1].tofile(sides[1] / path)
    [finding] = compare(*sides).findings
    assert (finding.verdict, finding.file) == ("BLOCKED", str(sides[0] / path))
    assert compare(*sides, ignore=path).verdict == "PASS"

    on_both(sides, {"model.safetensors": {"w": W}})
    report = compare(*sides)
    assert (report.verdict, path in left_out(report)) == ("PASS", True)


@pytest.mark.parametrize(
    "content",
    [b"\x89PNG\r\n\x1a\n\0", b"\x1b[1mdone\x08\r\n", "é\n".encode("utf-16"), b"caf\xe9\n"],
)
def test_pictures_and_text_are_no_weights(sides, content):
    on_both(sides, {"config.json": '{"lr": 1}'})
    (sides[1] / "output").write_bytes(content)
    assert compare(*sides).verdict == "PASS"
