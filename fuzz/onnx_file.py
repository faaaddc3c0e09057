"""ONNX models."""

from fuzz._tensor_files import check
from parity_cli.readers.stores.local import MemoryLocation
from parity_cli.readers.tensors import read_tensors


def seeds():
    import numpy as np
    from onnx import TensorProto, external_data_helper, helper, numpy_helper

    raw, outside = (numpy_helper.from_array(np.ones((2, 3), "f4"), name) for name in "ab")
    external_data_helper.set_external_data(outside, "data", 0, 24)
    listed = helper.make_tensor("c", TensorProto.FLOAT16, [2], [1.0, 2.0])
    branch = helper.make_graph([], "branch", [], [], [listed])
    node = helper.make_node("If", ["a"], ["y"], then_branch=branch)
    graph = helper.make_graph([node], "model", [], [], [raw, outside])
    return [helper.make_model(graph).SerializeToString()]


def parse(data):
    check(read_tensors(MemoryLocation("input.onnx", data)))
