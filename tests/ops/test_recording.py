import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._debug_mode import DebugMode, get_active_debug_mode
from torch.utils.checkpoint import checkpoint

from parity_cli import UsageError, compare_ops, inspect
from parity_cli.capture import annotate, log_digests, record_ops, save_debug_mode
from tests.ops.models import Net, batch, double, record_call, record_step


def entries(run):
    lines = (run / "ops/rank0.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines[1:-1]]


def named(run, name):
    return [entry for entry in entries(run) if entry["name"] == name]


def with_dirty_memory(fill):
    """Free blocks of many sizes that hold `fill`, for the next allocations to inherit."""
    return len([torch.full((size,), float(fill)) for size in range(1, 2000, 3) for _ in "ab"])


def test_recording_changes_no_result_and_draws_no_random_number(tmp_path):
    def train(model):
        torch.manual_seed(5)
        nn.functional.dropout(model(batch())).sum().backward()
        return model.blocks[0].up.weight.grad, torch.get_rng_state()

    expected, model = train(Net()), Net()
    with record_ops(tmp_path, model):
        found = train(model)

    assert all(map(torch.equal, expected, found))


def test_recording_leaves_storage_resizable_and_fused_paths_on(tmp_path):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    data = batch()
    with record_ops(tmp_path, layer), torch.no_grad():
        layer(data[None])

    data.untyped_storage().resize_(0)
    assert named(tmp_path, "aten::_transformer_encoder_layer_fwd")


def test_steps_phases_and_modules(tmp_path):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)

    def closure():
        checkpoint(model, batch(), use_reentrant=False).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    with record_ops(tmp_path, model, step=7):
        optimizer.step(closure)
        optimizer.step(closure)

    places = {(e["step"], e["phase"], e.get("module", "")) for e in entries(tmp_path)}
    for step in (7, 8):
        assert {(step, phase, "norm") for phase in ("forward", "backward", "optimizer")} <= places
        assert (step, "clip", "") in places


def fills_part(x):
    buffer = torch.empty(16, 8)
    buffer[:8] = x
    return buffer.view(8, 16).t().clone(), buffer[:8] * 2


def scatters(x):
    buffer = torch.empty(16, 8)
    buffer[torch.arange(8)] = x
    return torch.mul(x, 2, out=torch.empty_like(x)), torch.zeros_like(buffer)


def recurrent(x):
    torch.manual_seed(0)
    nn.LSTM(8, 8)(x[None])[0].sum().backward()


def bags(x):
    indices = torch.tensor([[0, 1], [2, 3]])
    nn.functional.embedding_bag(indices, x.requires_grad_(), mode="sum").sum().backward()


def aligns(x):
    scores = x.view(8, 2, 4).requires_grad_().log_softmax(2)
    nn.functional.ctc_loss(scores, torch.tensor([[1, 2], [3, 0]]), (8, 5), (2, 1)).backward()


def odd_tensors(x):
    x.to_sparse().mul(2), x.to(torch.float8_e4m3fn), (x * 1j).conj() + 1, x[:0] + 1
    x.to("meta") + 1, torch.equal(x, x), x.sum().item(), x[0, 0].expand(1) + 1
    torch.manual_seed(0)
    nn.LazyLinear(2)(x)


@pytest.mark.parametrize("function", [fills_part, scatters, recurrent, bags, aligns, odd_tensors])
def test_uninitialised_memory_is_not_compared(tmp_path, function):
    for fill in (1, 2):
        data = batch()
        with_dirty_memory(fill)
        record_call(tmp_path / str(fill), function, data)

    assert compare_ops(tmp_path / "1", tmp_path / "2").verdict == "PASS"


def test_what_was_written_into_an_empty_tensor_is_compared(tmp_path):
    record_call(tmp_path, fills_part, batch())

    (copy,), (clone,) = named(tmp_path, "aten::copy_"), named(tmp_path, "aten::clone")
    assert copy["outputs"][0]["digest"] == copy["inputs"][1]["digest"]
    assert clone["outputs"][0]["skipped"] == "undefined"


def test_an_empty_tensor_that_foreign_code_fills_is_compared(tmp_path):
    for value in (3.25, 4.75):
        with record_ops(tmp_path / str(value)):
            buffer = torch.empty(64)
            buffer.numpy()[:] = value
            buffer.clone()

    assert compare_ops(tmp_path / "3.25", tmp_path / "4.75").findings[0].code == "input_differs"


def test_narrowing_keeps_the_chosen_modules_in_every_phase(tmp_path):
    record_step(tmp_path, modules="blocks.1")

    operators = [entry for entry in entries(tmp_path) if entry.get("kind") != "annotation"]
    assert {entry["phase"] for entry in operators} == {"forward", "backward", "optimizer"}
    modules = {entry["module"] for entry in operators if entry["phase"] != "optimizer"}
    assert modules == {"blocks.1", "blocks.1.up", "blocks.1.down"}
    with pytest.raises(UsageError, match=r"Did you mean 'blocks\.1'"):
        record_step(tmp_path, modules="block.1")


def test_hooks_hashes_ids_attributes_functions_and_annotations(tmp_path):
    data = batch()
    data.origin = "loader"
    with record_ops(
        tmp_path,
        pre_hooks=[lambda operator, args, kwargs: {"before": args[0][0, 0]}],
        hooks=[lambda operator, args, kwargs, result: {"after": result[0, 0]}],
        hash_fn=torch.Tensor.numel,
        ids=True,
        attributes="origin",
        functions=True,
    ):
        annotate("start")
        with torch.profiler.record_function("region", "its arguments"):
            data.zero_().exp()

    (zero,), (exp,) = named(tmp_path, "aten::zero_"), named(tmp_path, "aten::exp")
    assert exp["log"] == {"before": 0.0, "after": 1.0}
    assert exp["outputs"][0]["hash"] == "64"
    assert zero["outputs"][0]["id"] == exp["inputs"][0]["id"] != exp["outputs"][0]["id"]
    assert exp["inputs"][0]["attributes"] == {"origin": "loader"}
    assert named(tmp_path, "torch.Tensor.exp")[0]["index"] == exp["index"] - 1
    labels = [entry["name"] for entry in entries(tmp_path) if entry.get("kind") == "annotation"]
    assert labels == ["start", "region"]


def test_saved_outputs_are_copies(tmp_path):
    data = batch()
    record_call(tmp_path, lambda: (data * 2).zero_(), save_outputs=True)

    with np.load(tmp_path / "ops/rank0.outputs.npz") as saved:
        assert np.array_equal(saved["0/aten::mul.Tensor/out"], data * 2)


def test_operators_on_a_tensor_subclass_are_followed_by_their_parts(tmp_path):
    record_call(tmp_path, torch.sin, TwoTensor(batch(1), batch(2)))

    found = [(e.get("kind"), e.get("depth")) for e in named(tmp_path, "aten::sin")]
    assert found == [("subclass", None), (None, 1), (None, 1)]


def test_an_exception_leaves_an_incomplete_trace_and_no_mode_behind(tmp_path):
    with pytest.raises(UsageError, match="nested"), record_ops(tmp_path):
        batch().sin()
        record_call(tmp_path, batch)

    assert get_active_debug_mode() is None
    assert named(tmp_path, "aten::sin")
    assert compare_ops(tmp_path, tmp_path).verdict == "BLOCKED"


def test_compilation_stays_on_and_a_fault_in_the_graph_is_located(tmp_path):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for run, twist in (("a", double), ("b", double), ("c", lambda x: x * -2)):
        record_step(tmp_path / run, torch.compile(Net(twist), backend=backend, fullgraph=True))

    assert len(graphs) == 2
    assert compare_ops(tmp_path / "a", tmp_path / "b").verdict == "PASS"
    assert (
        compare_ops(tmp_path / "a", tmp_path / "c").findings[0].name == "blocks.1/aten::mul.Tensor"
    )
    assert "blocks.1.up" in {e.get("module") for e in entries(tmp_path / "a") if "node" in e}


def test_an_inductor_region_is_compared_and_said_to_hide_its_operators(tmp_path):
    # A lone matrix product needs no C++ compiler.
    compiled = torch.compile(lambda x: x @ x, options={"cpp.vec_isa_ok": False})
    a, b = (record_call(tmp_path / run, compiled, batch()) for run in "ab")

    result = compare_ops(a, b).check("ops")

    assert result.verdict == "PASS"
    assert named(a, "inductor::region")[0]["outputs"][0]["digest"]
    assert result.not_checked[0].name == "operators inside inductor kernels"


def test_a_triton_launch_is_recorded_through_the_calls_that_inductor_makes(tmp_path):
    for value in (1, 2):
        output = np.zeros(4, np.float32)
        arguments = {"in_ptr0": batch(), "out_ptr0": torch.from_numpy(output), "xnumel": 4}
        with record_ops(tmp_path / str(value)):
            launch = get_active_debug_mode().record_triton_kernel(
                kernel_name="add", kwargs=arguments
            )
            output[:] = value
            launch.finalize(None)

    found = compare_ops(tmp_path / "1", tmp_path / "2").findings[0]
    assert (found.code, found.name) == ("output_differs", "triton::add")


def test_inspect_prints_an_indented_tree(parity, tmp_path):
    record_step(tmp_path)

    tree = [(line["depth"], line["text"]) for line in inspect(tmp_path)["ops"][0]["tree"]]

    assert tree[:5] == [*enumerate(["step 1", "forward", "blocks", "blocks.0", "blocks.0.up"])]
    assert (4, "aten::mul.Tensor(float32[8,8], other=2) -> float32[8,8]") in tree
    assert "        aten::addmm(" in parity("inspect", tmp_path).out


def debug_session(run, values, twist=double):
    model, data = Net(twist), batch()
    with DebugMode(record_nn_module=True, record_stack_trace=True) as mode, values(model):
        model(data).sum().backward()
    save_debug_mode(run, mode)
    return run


def norms(model):
    return DebugMode.log_tensor_hashes(hash_inputs=True)


@pytest.mark.parametrize("values", [log_digests, lambda model: DebugMode.record_outputs()])
def test_a_debug_mode_session_with_values_is_a_full_trace(tmp_path, values):
    a, b = debug_session(tmp_path / "a", values), debug_session(tmp_path / "b", values)
    flipped = debug_session(tmp_path / "c", values, lambda x: x * -2)

    found = compare_ops(a, flipped).findings[0]

    assert compare_ops(a, b).verdict == "PASS"
    assert (found.code, found.name) == ("output_differs", "blocks.1/aten::mul.Tensor")
    assert found.file.endswith("test_recording.py")


def test_norm_hashes_can_show_a_difference_but_prove_no_agreement(tmp_path):
    a, b = debug_session(tmp_path / "a", norms), debug_session(tmp_path / "b", norms)
    scaled = debug_session(tmp_path / "c", norms, lambda x: x * 3)

    assert [found.code for found in compare_ops(a, b).findings] == ["unproven"]
    assert compare_ops(a, b, policy={"ops": {"trust_hashes": True}}).verdict == "PASS"
    assert compare_ops(a, scaled).findings[0].name == "blocks.1/aten::mul.Tensor"


def test_text_hashes_are_compared(tmp_path):
    def text(model):
        return DebugMode.log_tensor_hashes(lambda tensor: str(tensor.tolist()))

    a, b = (
        debug_session(tmp_path / "a", text),
        debug_session(tmp_path / "b", text, lambda x: x * -2),
    )

    assert compare_ops(a, b).findings[0].name == "blocks.1/aten::mul.Tensor"


def test_a_session_without_hashes_is_blocked(tmp_path):
    run = debug_session(tmp_path, lambda model: torch.enable_grad())

    report = compare_ops(run, run)

    assert (report.verdict, report.findings[0].code) == ("BLOCKED", "no_digests")
    with pytest.raises(UsageError, match="takes a DebugMode"):
        save_debug_mode(tmp_path, "logs")
