"""GGUF and ONNX files hold what their own packages read from them."""

import pickle
import struct
import sys

import gguf
import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import save_file

from parity_cli import compare_checkpoints
from parity_cli.numerics.decoding import values_of
from parity_cli.numerics.views import cut
from parity_cli.readers.stores.locate import locate
from parity_cli.readers.tensors import read_tensors
from tests.storage.files import TYPES, findings, weights, write_gguf

MODEL = {"a.weight": weights(0), "b.weight": weights(1), "norm": weights(2)[0]}


@pytest.fixture
def plain(tmp_path):
    save_file(MODEL, tmp_path / "plain.safetensors")
    return tmp_path / "plain.safetensors"


@pytest.mark.parametrize("kind", [kind.name for kind in gguf.quants._type_traits])
def test_any_box_of_each_type_is_what_the_package_dequantises(tmp_path, kind):
    block, size = gguf.GGML_QUANT_SIZES[TYPES[kind]]
    stored = np.random.default_rng(0).integers(0, 120, (5, 512 // block * size), dtype="u1")
    path = write_gguf(tmp_path / "m.gguf", {"w": stored}, kind)
    expected = gguf.dequantize(stored, TYPES[kind])

    tensor = pickle.loads(pickle.dumps(read_tensors(locate(path)).tensors["w"]))

    np.testing.assert_array_equal(values_of(tensor), expected)
    np.testing.assert_array_equal(values_of(cut(tensor, (1, 7), (3, 300))), expected[1:4, 7:307])
    assert kind == "BF16" or tensor.pieces[0].source.grid is not None


def test_a_split_model_is_read_from_any_part_and_needs_them_all(tmp_path, plain):
    (folder := tmp_path / "split").mkdir()
    write_gguf(folder / "m.gguf", MODEL, split_max_tensors=1)
    parts = sorted(folder.iterdir())
    assert len(parts) == 3
    for side in (folder, parts[0], parts[2]):
        assert compare_checkpoints(plain, side).checks[0].compared == 3
        assert compare_checkpoints(plain, side).verdict == "PASS"

    parts[2].unlink()
    assert compare_checkpoints(folder, folder).verdict == "BLOCKED"
    alone = parts[0].rename(tmp_path / "renamed.gguf")
    assert compare_checkpoints(alone, alone).verdict == "BLOCKED"


def test_big_endian_gguf(tmp_path, plain):
    path = write_gguf(tmp_path / "m.gguf", MODEL, endianess=gguf.GGUFEndian.BIG)
    assert compare_checkpoints(plain, path).verdict == "PASS"


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda data: data[:-200], "truncated"),
        (lambda data: data[:60], "truncated"),
        (lambda data: data[:4] + b"\4" + data[5:], "newer_version"),
        (lambda data: data[:8] + struct.pack("<Q", 1 << 40) + data[16:], "over_limit"),
        (lambda data: data[:24] + struct.pack("<QIIQ", 0, 9, 8, 1 << 40), "over_limit"),
    ],
)
def test_a_damaged_gguf_file_is_blocked(tmp_path, change, code):
    path = write_gguf(tmp_path / "m.gguf", MODEL, "Q8_0")
    path.write_bytes(change(path.read_bytes()))
    report = compare_checkpoints(path, path)
    assert (report.verdict, findings(report)[0][0]) == ("BLOCKED", code)


def write_onnx(path, initializers, **options):
    *outer, inner = initializers
    branch = helper.make_graph([], "branch", [], [], [inner])
    graph = helper.make_graph(
        [helper.make_node("If", [], [], then_branch=branch)], "g", [], [], outer
    )
    onnx.save(helper.make_model(graph), path, **options)
    return path


def initializers(tensors):
    return [numpy_helper.from_array(tensor, name) for name, tensor in tensors.items()]


@pytest.mark.parametrize("external", [False, True])
def test_onnx_initializers_pass_or_fail_at_their_element(tmp_path, plain, external):
    wrong = {**MODEL, "b.weight": MODEL["b.weight"].copy()}
    wrong["b.weight"][3, 5] += 1
    for name, tensors in (("right", MODEL), ("wrong", wrong)):
        (tmp_path / name).mkdir()
        options = {"save_as_external_data": external, "location": "model.onnx_data"}
        write_onnx(tmp_path / name / "model.onnx", initializers(tensors), **options)

    assert compare_checkpoints(plain, tmp_path / "right").verdict == "PASS"
    (found,) = compare_checkpoints(plain, tmp_path / "wrong").checks[0].findings
    assert (found.name, tuple(found.data["index"])) == ("b.weight", (3, 5))

    cut_short = tmp_path / "right" / ("model.onnx_data" if external else "model.onnx")
    cut_short.write_bytes(cut_short.read_bytes()[:-9])
    assert compare_checkpoints(plain, tmp_path / "right").verdict == "BLOCKED"


def test_onnx_values_that_are_listed_and_not_raw(tmp_path):
    kinds = {"f2": TensorProto.FLOAT16, "i8": TensorProto.INT64, "f4": TensorProto.FLOAT}
    kinds[ml_dtypes.bfloat16] = TensorProto.BFLOAT16
    arrays = {f"t{kind}": np.array([[1, -2, 3]]).astype(dtype) for dtype, kind in kinds.items()}
    listed = [helper.make_tensor(n, int(n[1:]), a.shape, a.ravel()) for n, a in arrays.items()]
    raw = write_onnx(tmp_path / "raw.onnx", initializers(arrays))
    report = compare_checkpoints(raw, write_onnx(tmp_path / "listed.onnx", listed))
    assert (report.verdict, report.checks[0].compared) == ("PASS", 4)


def test_external_data_stays_inside_the_folder(tmp_path, plain):
    first, *rest = initializers(MODEL)
    onnx.external_data_helper.set_external_data(first, "../plain.safetensors")
    first.ClearField("raw_data")
    (tmp_path / "in").mkdir()
    path = write_onnx(tmp_path / "in/model.onnx", [first, *rest])
    assert findings(compare_checkpoints(plain, path)) == [("unsafe_path", "a.weight")]


def test_a_missing_package_names_its_extra(tmp_path, plain, monkeypatch):
    path = write_onnx(tmp_path / "m.onnx", initializers(MODEL))
    monkeypatch.setitem(sys.modules, "onnx", None)
    (found,) = compare_checkpoints(plain, path).checks[0].findings
    assert "parity-cli[onnx]" in found.details["next"]
