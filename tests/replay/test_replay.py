"""What models do between and inside their modules, on small ones."""

import copy
import json
import re
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.ports.rewrites import rewrite
from parity_cli import UsageError
from parity_cli.capture import compare_models
from parity_cli.reports.page import render_page
from tests.command import ROOT
from tests.replay.judged import blames, passes

X = torch.randn(3, 20, 16, generator=torch.Generator().manual_seed(1))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act = nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU()
        self.down, self.drop = nn.Linear(32, 16), nn.Dropout(0.1)

    def forward(self, x):
        return x + self.drop(self.down(self.act(self.up(self.norm(x)))))


def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 16), Block(), Block(), nn.Linear(16, 5))


def changed(path, forward):
    model = net()
    rewrite(model.get_submodule(path), forward)
    return model


def scaled(factor):
    return lambda self, x: type(self).forward(self, x) * factor


def test_the_default_limit_and_those_of_flags_and_rules():
    passes(compare_models(net(), changed("1.up", scaled(1 + 4e-6)), X))
    wrong = changed("1.up", scaled(1 + 3e-5))
    blames(compare_models(net(), wrong, X), "1.up", cause="scaled")
    passes(compare_models(net(), wrong, X, rtol=1e-4))
    wrong = changed("1.up", scaled(1.01))
    passes(compare_models(net(), wrong, X, policy={"rules": [{"match": "1.up", "rel_l2": 0.02}]}))
    passes(compare_models(net(), wrong, X, ignore="1.up"))
    tight = {"rules": [{"match": "1.up", "rel_l2": 0.005}, {"match": "2.*", "rel_l2": 1}]}
    blames(compare_models(net(), wrong, X, policy=tight), "1.up")
    assert compare_models(net(), net(), X, ignore="*").verdict == "BLOCKED"


def test_the_limit_widens_only_where_the_baseline_is_inexact():
    baseline = changed("1.act", lambda _, x: (x + 3000) - 3000)
    assert "widened" in passes(compare_models(baseline, changed("1.act", lambda _, x: x), X))
    blames(compare_models(changed("1.act", lambda _, x: x), baseline, X), "1.act")


def test_models_gradients_inputs_and_generators_are_left_alone():
    torch.manual_seed(0)
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(20), Block()).bfloat16()
    other, x = copy.deepcopy(model), X.bfloat16()
    model[1].weight.grad = gradient = torch.ones(20).bfloat16()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    attributes = [dict(vars(module)) for module in model.modules()]
    torch.set_float32_matmul_precision("medium")
    try:
        passes(compare_models(model, other, x))
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model[1].weight.grad is gradient and model[1].bias.grad is None
    assert attributes == [vars(module) for module in model.modules()]
    assert torch.equal(torch.get_rng_state(), state) and torch.equal(x, X.bfloat16())


@pytest.mark.parametrize("renamed", [False, True])
def test_weights_that_differ_are_reported_as_that_and_first(renamed):
    candidate = changed("1.act", scaled(1.01))
    candidate[2].up.weight.data[3, 3] += 1e-3
    candidate = nn.Sequential(candidate) if renamed else candidate
    found = blames(compare_models(net(), candidate, X), "2.up", "1.act")
    assert found.code == "weights_differ" and "2.up.weight differs in 1 of 512" in found.message


def test_a_weight_that_differs_where_these_inputs_do_not_reach():
    baseline = nn.Sequential(nn.Embedding(10, 16), Block())
    candidate = copy.deepcopy(baseline)
    candidate[0].weight.data[[8, 9]] = candidate[0].weight.data[[9, 8]]
    blames(compare_models(baseline, candidate, torch.arange(5)), "0")
    candidate[0].weight.data[9] = 0
    assert (
        blames(compare_models(baseline, candidate, torch.arange(5)), "0").code == "weights_differ"
    )


def test_copying_weights_by_name_and_by_rename():
    candidate = net(seed=1)
    own = candidate[0].weight.clone()
    assert compare_models(net(), candidate, X).findings[0].code == "weights_differ"
    passes(compare_models(net(), candidate, X, copy_weights=True))
    assert torch.equal(candidate[0].weight, own)
    wrapped = nn.Sequential(candidate)
    passes(compare_models(net(), wrapped, X, copy_weights=True, rename=r"^0\.="))
    with pytest.raises(UsageError, match="--map"):
        compare_models(net(), wrapped, X, copy_weights=True)


def test_a_cast_candidate_is_compared_with_the_rounded_baseline():
    for dtype in (torch.bfloat16, torch.float16):
        assert "rounded" in passes(compare_models(net(), net().to(dtype), X))
        blames(compare_models(net(), changed("2.down", scaled(1.0001)).to(dtype), X), "2.down")


def test_a_scale_that_moved_across_a_boundary_is_no_fault():
    candidate = net()
    for block in candidate[1:3]:
        rewrite(block.act, scaled(4))
        rewrite(
            block, lambda m, x: x + m.drop(m.down(m.act(m.up(m.norm(x)))) / 4 + m.down.bias * 0.75)
        )
    assert "divide the work" in passes(compare_models(net(), candidate, X))
    rewrite(candidate[0], scaled(1.1))
    blames(compare_models(net(), candidate, X), "0")


def test_a_residual_that_is_carried_beside_the_activations():
    class Carrying(nn.Sequential):
        def forward(self, x):
            x, residual = self[0](x), 0
            for block in list(self)[1:3]:
                x, residual = block(x, residual)
            return self[3](x + residual)

    def carry(m, x, residual):
        return m.drop(m.down(m.act(m.up(m.norm(x + residual))))), x + residual

    candidate = Carrying(*net())
    for block in list(candidate)[1:3]:
        rewrite(block, carry)
    passes(compare_models(net(), candidate, X))
    rewrite(candidate[2].up, scaled(1.001))
    blames(compare_models(net(), candidate, X), "2.up")


def test_a_fault_in_a_branch_that_starts_at_zero():
    baseline, candidate = net(), changed("1.act", lambda _, x: F.relu(x))
    for model in (baseline, candidate):
        model[1].down.weight.data.zero_()
    blames(compare_models(baseline, candidate, X), "1.act", cause="activation")


def test_faults_in_the_code_between_modules():
    wrong = changed("2", lambda m, x: x + m.drop(m.down(F.silu(m.up(m.norm(x))))))
    right = changed("2", lambda m, x: x + m.drop(m.down(F.gelu(m.up(m.norm(x))))))
    passes(compare_models(net(), right, X))
    blames(compare_models(right, wrong, X), "2", cause="activation")
    detached = changed("1", lambda m, x: x + m.drop(m.down(m.act(m.up(m.norm(x)).detach()))))
    blames(compare_models(net(), detached, X), "1", cause="backward_only")
    swapped = changed("1", lambda m, x: x + m.drop(m.down(m.act(m.up(m.norm(x.flip(0)))))))
    blames(compare_models(net(), swapped, X), "1")


def test_an_epsilon_that_no_attribute_shows():
    candidate = changed("1.norm", lambda m, x: F.layer_norm(x, (16,), m.weight, m.bias, 1e-3))
    report = compare_models(net(), candidate, X)
    blames(report, "1.norm", cause="epsilon")
    assert "about 0.001" in report.causes[0].message


def test_a_wrong_gradient_of_a_large_transposed_weight():
    class Transposed(nn.Module):
        def __init__(self, weight, slip):
            super().__init__()
            self.kernel, self.slip = nn.Parameter(weight.detach().T.clone()), slip

        def forward(self, x):
            kernel = self.kernel.clone()
            kernel.register_hook(
                lambda g: g.index_fill(1, torch.tensor([7]), 0) if self.slip else g
            )
            return x @ kernel

    baseline = nn.Sequential(nn.Linear(16, 2000, bias=False))
    right, wrong = (nn.Sequential(Transposed(baseline[0].weight, slip)) for slip in (False, True))
    passes(compare_models(baseline, right, X))
    blames(compare_models(baseline, wrong, X), "0", cause="backward_only")


def test_modules_that_work_in_place_or_are_called_twice():
    def model(inplace):
        block, relu = net()[1], nn.ReLU(inplace)
        return nn.Sequential(block, relu, block, relu)

    passes(compare_models(model(False), model(True), X))
    wrong = model(True)
    rewrite(wrong[0].up, scaled(1.001))
    blames(compare_models(model(False), wrong, X), "0.up")


def test_an_input_that_is_overwritten_while_it_is_still_needed():
    baseline, candidate = (changed("1", lambda m, x: m.act(x) + x) for _ in range(2))
    baseline[1].act, candidate[1].act = nn.ReLU(), nn.ReLU(inplace=True)
    blames(compare_models(baseline, candidate, X), "1", cause="in_place")


def test_an_output_buffer_that_is_used_again():
    def reusing(self, x):
        return vars(self).setdefault("scratch", torch.empty_like(x)).copy_(F.gelu(x))

    baseline, candidate = (changed("1", lambda m, x: m.act(x) * m.act(-x)) for _ in range(2))
    rewrite(candidate[1].act, reusing)
    blames(compare_models(baseline, candidate, X, forward_only=True), "(output)")


@dataclass(frozen=True)
class Result:
    hidden: torch.Tensor
    count: int


def test_dataclasses_and_dicts_between_modules():
    def model(factor):
        made = changed("1", lambda m, x: Result(Block.forward(m, x) * factor, 1))
        rewrite(made[2], lambda m, given: {"h": Block.forward(m, given.hidden)})
        rewrite(made[3], lambda m, given: (None, F.linear(given["h"], m.weight, m.bias)))
        return made

    passes(compare_models(net(), model(1), X))
    blames(compare_models(net(), model(1.001), X), "1")


def test_with_no_pair_only_the_outputs_decide():
    assert "no module pairs" in passes(compare_models(nn.SiLU(), lambda x: x * x.sigmoid(), X))
    blames(compare_models(nn.SiLU(), lambda x: x * x.sigmoid().detach(), X), "(output)")
    assert blames(compare_models(nn.SiLU(), lambda x: x[0], X), "(output)").code == "shape_mismatch"
    blames(compare_models(lambda x: x.argmax(-1), lambda x: x.argmin(-1), X), "(output)")
    blames(compare_models(nn.SiLU(), lambda x: F.silu(x) / (x > -2), X), "(output)")


@pytest.mark.parametrize(
    ("baseline", "candidate", "code"),
    [
        (lambda x: None, lambda x: None, "nothing_compared"),
        (torch.log, torch.log, "baseline_not_finite"),
        (torch.exp, lambda x, y: x, "model_failed"),
    ],
)
def test_what_cannot_be_judged_is_blocked(baseline, candidate, code):
    report = compare_models(baseline, candidate, X)
    assert (report.verdict, report.findings[0].code) == ("BLOCKED", code)


@pytest.mark.parametrize("training", [True, False])
def test_dropout_is_off_and_its_rates_are_compared(training):
    def functional(rate):
        def forward(m, x):
            return x + F.dropout(m.down(m.act(m.up(m.norm(x)))), rate, m.training)

        return changed("2", forward).train(training)

    baseline = net().train(training)
    passes(compare_models(baseline, functional(0.1), X))
    assert blames(compare_models(baseline, functional(0.2), X), "2").code == "dropout_differs"


def test_a_model_for_inference_is_judged_by_its_forward_pass():
    candidate = changed("1.up", scaled(1.001))
    candidate.forward = torch.inference_mode()(candidate.forward)
    report = compare_models(net(), candidate, X)
    blames(report, "1.up")
    assert report.check("models").not_checked[0].name == "gradients"


def test_a_kernel_without_float32_is_judged_in_16_bits():
    def model(factor):
        def kernel(m, x):
            assert x.dtype == torch.bfloat16
            return F.linear(x, m.weight, m.bias) * factor

        return changed("1.up", kernel).bfloat16()

    baseline, x = net().bfloat16(), X.bfloat16()
    assert re.search(
        r"1\.up cannot run .* than \d\.\d+%", passes(compare_models(baseline, model(1), x))
    )
    blames(compare_models(baseline, model(1.03), x), "1.up")
    beside = model(1)
    rewrite(beside[1].down, scaled(1.0001))
    blames(compare_models(baseline, beside, x), "1.down")


def test_16_bits_inside_a_float32_model_are_a_fault():
    candidate = changed("1.act", lambda _, x: F.gelu(x.bfloat16()).float())
    blames(compare_models(net(), candidate, X), "1.act", cause="cast")


def test_torchs_own_layers_with_cloned_weights():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2)
    baseline = nn.Sequential(encoder, nn.LSTM(16, 8, 2, dropout=0.3))
    candidate = copy.deepcopy(baseline)
    passes(compare_models(baseline, candidate, X))
    candidate[0].layers[1].activation = F.gelu
    blames(compare_models(baseline, candidate, X), "0.layers.1", cause="activation")


def test_compiled_code_is_run_and_looked_into():
    def wrong_backend(graph, _):
        return lambda *args: [result * 1.001 for result in graph(*args)]

    passes(compare_models(net(), torch.compile(net(), backend="eager"), X))
    wrong = torch.compile(changed("2.act", scaled(1.001)), backend="eager")
    blames(compare_models(net(), wrong, X), "2.act")
    candidate = net()
    candidate[2].compile(backend=wrong_backend)
    assert "only when it is compiled" in blames(compare_models(net(), candidate, X), "2").message


def test_the_page_shows_the_error_by_module():
    page = render_page(compare_models(net(), changed("2.act", scaled(1.001)), X))
    assert "Error by module" in page and "*.act" in page


def test_the_manuals_example(parity, tmp_path, monkeypatch):
    page = (ROOT / "docs/ports.md").read_text()
    for code in re.findall(r"```python\n(# \w+\.py\n.*?)```", page, re.S):
        (tmp_path / code.split()[1]).write_text(code)
    monkeypatch.chdir(tmp_path)
    command, shown = re.search(r"```console\n\$ parity (.*?)\n(.*?)```", page, re.S).groups()
    result = parity(*command.split())
    assert result.code == 1
    assert " ".join(shown.split()[1:]) in " ".join(result.out.split())
    port = tmp_path / "port.py"
    port.write_text(port.read_text().replace(', approximate="tanh"', ""))
    assert parity(*command.split()).code == 0


def test_two_checkouts_with_the_same_file_names(parity, tmp_path):
    for folder, function in (("old", "relu"), ("new", "gelu")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "own_layers.py").write_text(
            f"import torch\nf = torch.nn.functional.{function}"
        )
        (tmp_path / folder / "own_model.py").write_text(
            "import torch, own_layers\nbuild = lambda: (own_layers.f, torch.randn(9))"
        )
    sides = [f"{tmp_path / folder}/own_model.py:build" for folder in ("old", "new")]
    result = parity("compare-models", *sides, "--json", "-")
    assert json.loads(result.out)["causes"][0]["code"] == "activation"
    assert parity("compare-models", sides[0], sides[0]).code == 0


def test_dropout_that_stays_on_in_eval_mode():
    candidate = changed("2", lambda m, x: x + F.dropout(m.down(m.act(m.up(m.norm(x)))), 0.1))
    passes(compare_models(net(), candidate, X))
    assert "eval mode" in blames(compare_models(net().eval(), candidate.eval(), X), "2").message


def test_random_numbers_do_not_widen_the_limit():
    def noisy(factor):
        return changed("1.act", lambda _, x: x * factor + torch.randn_like(x) / 1000)

    passes(compare_models(noisy(1), noisy(1), X))
    blames(compare_models(noisy(1), noisy(1.001), X), "1.act")


def test_a_slip_too_small_to_show_in_a_fused_weight():
    baseline, candidate = net(), changed("3", lambda m, x: x @ m.both[:, :-1].T + m.both[:, -1])
    head = candidate[3]
    head.both = nn.Parameter(torch.cat([head.weight, head.bias[:, None]], 1))
    del head.weight, head.bias
    passes(compare_models(baseline, candidate, X))
    head.both.data[0, 0] += 1e-7
    assert blames(compare_models(baseline, candidate, X), "3").code == "weights_differ"


def test_running_statistics_that_are_updated_otherwise():
    baseline, candidate = (nn.Sequential(nn.BatchNorm1d(20, momentum=x)) for x in (0.1, 0.9))
    assert blames(compare_models(baseline, candidate, X), "0").details["differs"].startswith("mom")
    passes(compare_models(baseline.eval(), candidate.eval(), X))


def test_masked_scores_do_not_make_every_choice_a_tie():
    def choosing(bias):
        def choose(x):
            scores = (x + bias * torch.arange(16)).masked_fill(torch.arange(16) == 0, -1e9)
            return x.gather(-1, scores.topk(2).indices)

        return choose

    blames(compare_models(choosing(0), choosing(0.01), X), "(output)")


def test_other_inputs_for_the_candidate_are_pointed_out():
    report = compare_models(net(), net(), X, candidate_inputs=X + 1)
    blames(report, "(output)")
    assert any("holds other values" in note for note in report.check("models").notes)


def test_weights_that_were_loaded_into_each_others_places():
    mixed = net()
    mixed[1].up, mixed[2].up = mixed[2].up, mixed[1].up
    assert blames(compare_models(net(), mixed, X), "1.up", "2.up").code == "weights_differ"


def test_an_output_may_be_transposed_or_flattened_but_not_scrambled():
    for lay in (lambda x: x.transpose(0, 1), lambda x: x.flatten(0, 1)):
        assert "laid out otherwise" in passes(compare_models(lambda x: x, lay, X))
    report = compare_models(lambda x: x, lambda x: x.view(20, 3, 16), X)
    assert blames(report, "(output)").code == "shape_mismatch"
