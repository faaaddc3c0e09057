import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.export import Dim, ExportedProgram

from parity_cli import UsageError
from parity_cli.capture import ExportError, check_export
from tests.command import ROOT
from tests.ops import export_models as models
from tests.ops.export_models import Apply, batch_is, example, mlp
from tests.ops.models import line_of

FACTORIES = "tests.ops.export_models"


def codes(result):
    return [found.code for found in result.findings]


def notes(result):
    return "\n".join(result.report.check("export").notes)


def test_a_faithful_export_passes_at_several_sizes_and_gives_its_program():
    model = mlp()

    result = check_export(model, example(), dynamic_shapes=batch_is(Dim("batch", max=16)))

    assert result.verdict == "PASS"
    assert "batch is 6; also ran 1, 5, 7, 13, 16" in notes(result)
    assert result.report.check("export").compared == 6
    assert isinstance(result.program, ExportedProgram)
    assert torch.equal(result.program.module()(*example(3)), model(*example(3)))
    result.raise_on_failure()


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (models.calls_unfaked, "missing_fake_kernel"),
        (models.branches_on_values, "data_dependent_error"),
        (models.narrows_the_batch, "guard_added"),
        (models.calls_misfaked, "mismatched_fake_kernel"),
        (models.goes_through_numpy, "data_dependent_error"),
    ],
)
def test_a_capture_failure_is_a_finding_at_its_source_line(function, kind):
    result = check_export(mlp(function), example(), dynamic_shapes=batch_is(Dim("batch")))

    first = result.findings[0]
    assert (result.verdict, first.code) == ("FAIL", kind)
    # A graph's nodes know only the lines of `forward` methods.
    line = line_of(Apply.forward if "kernel" in kind else function)
    assert (Path(first.file).name, first.line) == ("export_models.py", line)
    with pytest.raises(ExportError, match=kind):
        result.raise_on_failure()


@pytest.mark.parametrize(
    ("expect", "verdict"),
    [
        ("missing_fake_kernel", "PASS"),
        ("missing_fake_kernel:*unfaked*", "PASS"),
        ("missing_fake_kernel:*other*", "FAIL"),
        ("guard_added", "FAIL"),
    ],
)
def test_only_the_declared_failure_is_accepted(expect, verdict):
    result = check_export(mlp(models.calls_unfaked), example(), expect=expect)

    assert result.verdict == verdict
    assert len(result.expected) == (verdict == "PASS")
    assert ("did not occur" in notes(result)) == (verdict == "FAIL")


def test_an_expected_failure_that_leaves_no_program_is_blocked():
    model = mlp(models.goes_through_numpy)

    result = check_export(model, example(), expect="data_dependent_error")

    assert (result.verdict, codes(result), result.program) == (
        "BLOCKED",
        ["nothing_compared"],
        None,
    )


def test_suggested_fixes_narrow_a_dimension():
    shapes = batch_is(Dim("batch", max=16))
    failed = check_export(mlp(models.narrows_the_batch), example(), dynamic_shapes=shapes)

    fixed = failed.apply_suggested_fixes()

    assert "input.size()[0] > 4" in failed.findings[0].message
    assert "min=5" in failed.findings[0].details["fix"]
    assert fixed.verdict == "PASS"
    assert fixed.dynamic_shapes[0][0].min == 5


def test_a_fix_that_makes_a_dimension_static_is_reported_as_a_loss():
    model, shapes = mlp(models.fixes_the_batch), batch_is(Dim("batch"))

    result = check_export(model, example(), dynamic_shapes=shapes, apply_fixes=True)

    assert result.verdict == "PASS"
    assert "no longer dynamic" in result.report.check("export").not_checked[0].reason


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_model_that_computes_something_else_when_captured_fails_at_that_module(backend):
    result = check_export(mlp(models.differs_when_captured), example(), compile=backend)

    assert (result.verdict, codes(result)[0]) == ("FAIL", "out_of_tolerance")
    assert result.report.first_divergence.name == "1/aten::mul.Tensor"
    assert result.findings[0].line == line_of(models.differs_when_captured)


def test_a_difference_that_shows_only_at_another_size_fails():
    def truncates(x):
        return x[:6].sum(0) if torch.compiler.is_compiling() else x.sum(0)

    shapes = batch_is(Dim("batch", min=6))

    assert check_export(Apply(truncates), example()).verdict == "PASS"
    result = check_export(Apply(truncates), example(), dynamic_shapes=shapes)
    assert result.verdict == "FAIL"
    assert any("batch=7" in found.message for found in result.findings)


@pytest.mark.parametrize(("most", "verdict"), [(100, "PASS"), (101, "FAIL"), (None, "FAIL")])
def test_a_branch_taken_only_at_a_far_size_fails(most, verdict):
    def chunked(x):
        return x * 2 if not torch.compiler.is_compiling() and len(x) > 100 else x + 0

    shapes = batch_is(Dim("batch", max=most))

    assert check_export(Apply(chunked), example(), dynamic_shapes=shapes).verdict == verdict


def test_shared_and_derived_dimensions_are_resized_together():
    def function(x, *, y):
        return x + y[::2]

    rows = Dim("rows", max=32)
    shapes = {"x": {0: rows}, "y": {0: 2 * rows}}

    result = check_export(function, example(3), {"y": example(6)[0]}, dynamic_shapes=shapes)

    assert result.verdict == "PASS"
    assert "rows is 3; also ran 2, 4, 7, 32" in notes(result)


def test_an_automatic_dimension_that_torch_makes_static_is_listed_and_not_failed():
    model = mlp(models.fixes_the_batch)

    result = check_export(model, example(), dynamic_shapes=batch_is(Dim.AUTO))

    assert result.verdict == "PASS"
    assert "dim6=7" in [item.name for item in result.report.check("export").not_checked]


def two_faced(eager, captured):
    return Apply(lambda x: captured() if torch.compiler.is_compiling() else eager())


def tensor(*values, dtype=None):
    return lambda: torch.tensor(values, dtype=dtype)


@pytest.mark.parametrize(
    ("eager", "captured", "verdict"),
    [
        pytest.param(tensor(1.0, 2.0), tensor(math.nan, 99.0), "FAIL", id="nan"),
        pytest.param(tensor(math.inf, 1.0), tensor(0.0, 99.0), "FAIL", id="inf"),
        pytest.param(tensor(1e6, 1.0), tensor(1e6, 50.0), "FAIL", id="beside-a-large-value"),
        pytest.param(tensor(1e-5), tensor(-1e-5), "FAIL", id="small-values"),
        pytest.param(tensor(50000), tensor(50004), "FAIL", id="integers"),
        pytest.param(tensor(1.0), tensor(1.0, dtype=torch.float64), "FAIL", id="dtype"),
        pytest.param(lambda: {"a": torch.ones(1)}, lambda: {"b": torch.ones(1)}, "FAIL", id="keys"),
        pytest.param(tensor(1.0), tensor(1.00005), "PASS", id="within-the-default"),
        pytest.param(tensor(1.0), tensor(1.00007), "FAIL", id="beyond-the-default"),
        pytest.param(tensor(True, False), tensor(True, False), "PASS", id="bool"),
        pytest.param(tensor(), tensor(), "PASS", id="empty"),
        pytest.param(
            lambda: {"a": torch.ones(1), "b": torch.zeros(1)},
            lambda: {"b": torch.zeros(1), "a": torch.ones(1)},
            "PASS",
            id="reordered",
        ),
        pytest.param(lambda: None, lambda: None, "BLOCKED", id="no-outputs"),
    ],
)
def test_what_counts_as_agreement(eager, captured, verdict):
    assert check_export(two_faced(eager, captured), example()).verdict == verdict


@pytest.mark.parametrize(
    ("options", "verdict"),
    [
        ({"rtol": 0}, "FAIL"),
        ({"atol": 0.25}, "PASS"),
        ({"atol": 0.24}, "FAIL"),
        ({"policy": {"rules": [{"match": "output*", "rtol": 0.25}]}}, "PASS"),
    ],
)
def test_declared_bounds_replace_the_default(options, verdict):
    model = two_faced(tensor(1.0), tensor(1.25))

    assert check_export(model, example(), **options).verdict == verdict


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_dropout_and_running_statistics_agree_and_the_model_is_left_alone(backend):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.ReLU(inplace=True))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    generator = torch.get_rng_state()

    result = check_export(model, example(), compile=backend)

    assert result.verdict == "PASS"
    assert "buffer/1.running_mean" in [row.name for row in result.report.check("export").tensors]
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_lost_change_to_an_input_fails():
    def function(x):
        return x.sum() if torch.compiler.is_compiling() else x.sum() + 0 * x.zero_().sum()

    result = check_export(Apply(function), example())

    assert (result.verdict, result.findings[0].name) == ("FAIL", "input[0]")


def test_a_faithful_backend_passes_with_gradients():
    shapes = batch_is(Dim("batch", min=6, max=7))

    result = check_export(mlp(), example(), dynamic_shapes=shapes, compile="aot_eager")

    names = {row.name for row in result.report.check("export").tensors}
    assert result.verdict == "PASS"
    assert {"output", "grad/0.weight", "grad/input[0]"} <= names


def test_a_miscompiled_forward_pass_is_located():
    result = check_export(mlp(), example(), compile=models.relu_as_gelu)

    assert result.verdict == "FAIL"
    assert result.report.first_divergence.name == "1/aten::gelu"


def test_a_miscompiled_backward_pass_is_located():
    def wrong_threshold(graph, inputs):
        for node in graph.graph.nodes:
            if node.target is torch.ops.aten.threshold_backward.default:
                node.update_arg(2, 0.5)
        graph.recompile()
        return graph.forward

    backend = aot_autograd(fw_compiler=lambda graph, _: graph.forward, bw_compiler=wrong_threshold)

    result = check_export(mlp(), example(), compile=backend)

    divergence = result.report.first_divergence
    assert {found.name for found in result.findings} == {
        "grad/0.weight",
        "grad/0.bias",
        "grad/input[0]",
    }
    assert (divergence.stage, divergence.name) == ("backward", "1/aten::threshold_backward")


def test_a_backend_that_raises_is_a_finding():
    def broken(graph, inputs):
        raise NotImplementedError("no lowering for relu")

    result = check_export(mlp(), example(), compile=broken)

    assert codes(result) == ["backend_error"]
    assert "no lowering for relu" in result.findings[0].message


def test_eager_against_eager_is_never_a_pass():
    with torch.compiler.set_stance("force_eager"):
        result = check_export(mlp(), example(), compile="eager")

    assert (result.verdict, codes(result)[0]) == ("BLOCKED", "not_compiled")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compile": "aot_eagre"}, "Did you mean 'aot_eager'"),
        ({"expect": "guard"}, "guard_added"),
        ({"dynamic_shapes": {"y": {0: Dim("n")}}}, "'y'"),
        ({"dynamic_shapes": {"y": {0: Dim("n")}}, "compile": "eager"}, "'y'"),
    ],
)
def test_bad_arguments_are_usage_errors(options, message):
    with pytest.raises(UsageError, match=message):
        check_export(mlp(), example(), **options)


@pytest.mark.parametrize(
    ("arguments", "code", "finding"),
    [
        ("good", 0, None),
        (f"good --compile {FACTORIES}:relu_as_gelu", 1, "out_of_tolerance"),
        ("with_keywords", 0, None),
        ("lone_input", 0, None),
        ("narrowing", 1, "guard_added"),
        ("narrowing --apply-fixes", 0, None),
        ("narrowing --expect guard_added", 0, None),
        ("wrong_inputs", 3, "eager_failed"),
        ("raising", 3, "factory_failed"),
    ],
)
def test_the_command(parity, arguments, code, finding):
    run = parity("check-export", *f"{FACTORIES}:{arguments}".split(), "--json", "-")

    found = [item["code"] for item in run.json["checks"][0]["findings"]]
    assert (run.code, found[:1]) == (code, [finding] if finding else [])


@pytest.mark.parametrize(
    "factory",
    [
        "no_such_module:make",
        f"{FACTORIES}:absent",
        FACTORIES,
        f"{FACTORIES}:only_a_model",
        "a.py:b",
    ],
)
def test_a_factory_that_cannot_be_used_is_a_usage_error(parity, factory):
    run = parity("check-export", factory)

    assert (run.code, run.out) == (2, "")
    assert factory.partition(":")[0] in run.err


def test_the_command_locates_a_fault_among_torch_modules_and_shows_only_their_operators():
    factory, backend = f"{FACTORIES}:only_torch_modules", f"{FACTORIES}:relu_as_gelu"
    command = "-m", "parity_cli", "check-export", factory, "--compile", backend, "--json", "-"

    # In a process of its own, as a test's frames would pass for the user's code.
    run = subprocess.run([sys.executable, *command], cwd=ROOT, capture_output=True, check=False)

    report = json.loads(run.stdout)
    assert report["first_divergence"]["name"] == "1/aten::gelu"
    assert [line["module"] for line in report["checks"][0]["operators"][0]["lines"]] == [*"0112"]


def test_a_factory_may_be_in_a_file(parity, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "restored")
    file = tmp_path / "exported_relu.py"
    file.write_text("import torch\ndef make():\n    return torch.nn.ReLU(), torch.ones(2)\n")

    run = parity("check-export", f"{file}:make")

    assert (run.code, run.out.split()[0]) == (0, "PASS")
