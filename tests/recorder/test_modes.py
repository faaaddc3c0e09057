"""One process, under each way of training."""

import copy
import math
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers

import parity_cli
from examples.gpt import Settings, global_batch, loss_of, make_model
from examples.layouts import Layout
from examples.train import train
from parity_cli.capture import Recorder
from tests.recorder.runs import (
    FP32,
    SETTINGS,
    STEPS,
    assert_passes,
    first_place,
    metrics,
    probes,
    record,
    rows,
    unjudged,
)


def test_a_repeat_passes_with_no_tolerance(baseline, tmp_path):
    record(tmp_path)

    check = assert_passes(baseline, tmp_path)

    assert check.not_checked == []
    assert {row.probe for row in check.tensors} == {
        "model_before",
        "activation",
        "activation_grad",
        "main_grad_before_clip",
        "main_grad_after_clip",
        "update",
        "main_after_optimizer",
        "optimizer_state",
    }


@pytest.mark.parametrize("autocast", [False, True])
def test_recording_changes_no_number_and_draws_no_random_one(tmp_path, autocast):
    def trained(path):
        model = make_model(SETTINGS)
        model.norm = nn.Sequential(model.norm, nn.Dropout(0.2), nn.ReLU(inplace=True))
        random.seed(0)
        np.random.seed(0)
        record(path, model, autocast=autocast)
        draws = (torch.rand(1).item(), random.random(), np.random.rand())
        return [parameter.tolist() for parameter in model.parameters()], draws

    assert trained(tmp_path) == trained(None)


@pytest.mark.parametrize(
    ("batch_size", "micro_batches"),
    [(12, 3), (4, 4), pytest.param(SETTINGS.context, 2, id="as-many-samples-as-positions")],
)
def test_accumulation_passes(tmp_path, batch_size, micro_batches):
    settings = Settings(batch_size=batch_size)
    for name, count in (("whole", 1), ("parts", micro_batches)):
        train(tmp_path / name, Layout(make_model(settings)), settings, steps=2, micro_batches=count)

    check = assert_passes(tmp_path / "whole", tmp_path / "parts", policy=FP32)

    assert unjudged(check) == {"positions"}


@pytest.mark.parametrize("kind", wrappers.CheckpointImpl)
@pytest.mark.filterwarnings("ignore:Please specify")
def test_activation_checkpointing_records_the_very_same(baseline, tmp_path, kind):
    model = make_model(SETTINGS)
    for name, block in model.blocks.items():
        model.blocks[name] = wrappers.checkpoint_wrapper(block, kind)
    record(tmp_path, model)

    assert assert_passes(baseline, tmp_path).not_checked == []


@pytest.mark.parametrize("given", ["wrapper", "original"])
def test_a_compiled_model_stays_one_graph_compiled_once(baseline, tmp_path, given):
    graphs = []
    model = make_model(SETTINGS)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    record(tmp_path, compiled if given == "wrapper" else model, run=compiled)

    check = assert_passes(baseline, tmp_path)

    assert len(graphs) == 1
    assert "compiled" in check.not_checked[0].reason


def test_break_graphs_records_every_activation_of_a_compiled_model(baseline, tmp_path):
    torch.compiler.reset()
    record(tmp_path, torch.compile(make_model(SETTINGS), backend="eager"), break_graphs=True)

    assert assert_passes(baseline, tmp_path).not_checked == []


def test_tokens_in_another_order_than_the_samples_are_not_judged(tmp_path):
    class ByPosition(nn.Module):
        def __init__(self):
            super().__init__()
            self.tanh = nn.Tanh()

        def forward(self, hidden):
            tokens = self.tanh(hidden.transpose(0, 1).flatten(0, 1))
            return tokens.unflatten(0, (-1, len(hidden))).transpose(0, 1)

    for count in (1, 2):
        model = make_model(SETTINGS)
        model.blocks["0"].gelu = ByPosition()
        train(tmp_path / str(count), Layout(model), SETTINGS, steps=1, micro_batches=count)

    check = assert_passes(tmp_path / "1", tmp_path / "2", policy=FP32)

    assert unjudged(check) == {"positions", "blocks.0.gelu.tanh"}


def test_a_graph_break_does_not_draw_the_recorder_into_the_compiler(baseline, tmp_path):
    sources = []

    def backend(graph, _):
        sources.extend(node.meta.get("stack_trace") or "" for node in graph.graph.nodes)
        return graph

    model = make_model(SETTINGS)
    model.blocks["1"].gelu.register_forward_pre_hook(lambda *_: torch._dynamo.graph_break())
    torch.compiler.reset()
    record(tmp_path, torch.compile(model, backend=backend))

    assert_passes(baseline, tmp_path)
    assert any("gpt.py" in source for source in sources)
    assert not any("parity_cli" in source for source in sources)


def record_scaled(path, *, fused, clip, overflow_at=None):
    model = make_model(SETTINGS)
    optimizer = torch.optim.AdamW(model.parameters(), SETTINGS.learning_rate, eps=1e-6, fused=fused)
    scaler = torch.amp.GradScaler("cpu")
    with Recorder(path, model, optimizer, config=SETTINGS) as rec:
        for step in range(1, STEPS + 1):
            batch = global_batch(SETTINGS, step)
            rec.batch(batch)
            loss = loss_of(model(batch["inputs"]), batch["targets"])
            scaler.scale(loss * (1e38 if step == overflow_at else 1)).backward()
            if clip:
                scaler.unscale_(optimizer)
                rec.before_clip()
                nn.utils.clip_grad_norm_(model.parameters(), SETTINGS.max_grad_norm)
            scaler.step(optimizer)
            scaler.update()
            rec.step(loss=loss)
            optimizer.zero_grad()


def test_a_loss_scale_leaves_no_trace(baseline, tmp_path):
    record_scaled(tmp_path, fused=False, clip=True)

    assert any("divided by 65536" in note for note in assert_passes(baseline, tmp_path).notes)


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_skipped_for_overflow_must_be_skipped_in_both(baseline, tmp_path, fused):
    for name, step in (("a", 2), ("b", 2), ("c", None)):
        record_scaled(tmp_path / name, fused=fused, clip=False, overflow_at=step)

    first, second, _ = metrics(tmp_path / "a")
    assert first["grad_norm_pre_clip"] == metrics(baseline)[0]["grad_norm_pre_clip"]
    assert second["step_skipped"] is True
    assert_passes(tmp_path / "a", tmp_path / "b")
    assert parity_cli.compare(tmp_path / "a", tmp_path / "c").verdict == "FAIL"


def test_evaluation_and_copies_of_the_model_leave_no_trace(baseline, tmp_path):
    def distract(model, step):
        inputs = global_batch(SETTINGS, 99)["inputs"]
        with torch.no_grad():
            model(inputs)
        copy.deepcopy(model)(inputs)
        pickle.loads(pickle.dumps(model))(inputs)

    model = record(tmp_path, fault=distract)

    assert assert_passes(baseline, tmp_path).not_checked == []
    assert not any(module._forward_hooks for module in model.modules())


class Odd(nn.Module):
    """Tied weights, a shared module, a mask, sparse gradients, and samples on other axes."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tokens = nn.Embedding(30, 10, sparse=True)
        self.rnn = nn.GRU(10, 10)
        self.first, self.second = nn.Linear(10, 10), nn.Linear(10, 10)
        self.second.weight = self.first.weight
        self.tanh, self.masked = nn.Tanh(), nn.Identity()
        self.register_buffer("mask", torch.tensor([-math.inf] + [0.0] * 9))

    def forward(self, tokens):
        hidden = self.rnn(self.tokens(tokens).transpose(0, 1))[0].transpose(0, 1).flatten(0, 1)
        hidden = self.tanh(self.second(self.tanh(self.first(hidden))))
        return {"scores": self.masked(hidden + self.mask).logsumexp(-1), "hidden": hidden}


def test_unusual_models_optimizers_and_batches(tmp_path):
    tokens = torch.arange(30).view(6, 5)
    for name, parts in (("whole", [tokens]), ("parts", tokens.flip(0).chunk(2))):
        model = Odd()
        sparse, *dense = model.parameters()
        optimizers = [torch.optim.SGD([sparse], 0.1), torch.optim.SGD(dense, 0.1, momentum=0.9)]
        with Recorder(tmp_path / name, model, optimizers) as rec:

            def closure(model=model, parts=parts, rec=rec):
                total = 0
                for part in parts:
                    rec.batch((part.numpy(), [f"sample {row[0]}" for row in part]))
                    loss = model(part)["scores"].mean() / len(parts)
                    loss.backward()
                    total += loss.item()
                return total

            loss = optimizers[0].step(closure)
            optimizers[1].step()
            rec.step(loss=loss)

    check = assert_passes(tmp_path / "whole", tmp_path / "parts", policy=FP32)

    expected = {"rnn:1", "tanh#2", "masked", "mask", "(output):hidden", "second.weight"}
    assert expected <= {row.name for row in check.tensors}
    assert check.not_checked == []
    norm = math.hypot(*(p.grad.to_dense().norm() for p in model.parameters()))
    assert metrics(tmp_path / "parts")[0]["grad_norm_pre_clip"] == pytest.approx(norm)


def test_master_weights_are_recorded_under_the_models_names(tmp_path):
    model = nn.Linear(4, 2).bfloat16()
    masters = [parameter.detach().float() for parameter in model.parameters()]
    optimizer = torch.optim.Adam(masters)
    with Recorder(tmp_path, model, optimizer) as rec:
        rec.batch(inputs := torch.ones(3, 4, dtype=torch.bfloat16))
        model(inputs).sum().backward()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = parameter.grad.float()
        optimizer.step()
        rec.step(loss=0.0)

    assert rows(tmp_path, stage="update", name="bias")[0]["values"] == pytest.approx(
        [-1e-3] * 2, rel=1e-3
    )
    assert "exp_avg" in rows(tmp_path, stage="optimizer_state", name="bias")[0]["optimizer_state"]


def scaled_output(model):
    model.blocks["1"].gelu.register_forward_hook(lambda module, args, output: output * 1.01)


def scaled_backward(model):
    model.blocks["1"].gelu.register_full_backward_hook(lambda module, grads, _: (grads[0] * 1.01,))


def doubled_loss_gradient(model):
    model.head.register_forward_hook(lambda module, args, output: 2 * output - output.detach())


def frozen(model):
    model.norm.bias.requires_grad_(False)


@pytest.mark.parametrize(
    ("plant", "place"),
    [
        (scaled_output, (1, "forward", "blocks.1.gelu")),
        (scaled_backward, (1, "backward", "blocks.1.up")),
        (doubled_loss_gradient, (1, "backward", "head.weight")),
        (frozen, (1, "backward", "norm.bias")),
    ],
)
def test_the_first_finding_is_at_the_faulty_module(baseline, tmp_path, plant, place):
    model = make_model(SETTINGS)
    plant(model)
    record(tmp_path, model)

    check = probes(baseline, tmp_path, policy=FP32)

    assert (check.verdict, first_place(check)) == ("FAIL", place)


def test_a_factor_that_reaches_the_optimizer_is_not_taken_for_a_loss_scale(baseline, tmp_path):
    model = make_model(SETTINGS)
    record(tmp_path, model, run=lambda inputs: 2 * (out := model(inputs)) - out.detach())

    check = probes(baseline, tmp_path, policy=FP32)

    assert first_place(check) == (1, "backward", "(output)")
    assert check.findings[0].data["slope"] == pytest.approx(2)
