"""Goldens, taps, step traces and random state, and reading back what they save."""

import hashlib
import os
import random

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import parity_cli
from parity_cli import EvidenceError, UsageError
from parity_cli.capture import (
    DeterminismConfig,
    apply_determinism,
    capture_rng_state,
    restore_rng_state,
    trace_training_step,
)
from parity_cli.testing import (
    NULL_TAPS,
    TapRegistry,
    compare_step_trace,
    compare_values,
    load_goldens,
    save_goldens,
)

AWKWARD = {
    "file": np.arange(6.0).reshape(2, 3).T,
    "allow_pickle": np.array([True, False]),
    "bf16": torch.tensor([1.5, -3.0], dtype=torch.bfloat16),
    "f8": np.array([0.5], ml_dtypes.float8_e5m2),
    "act/é": np.zeros((0, 2), np.int16),
    7: 3,
    "nested": {"loss": 0.25, "text": "abc", "nothing": None},
}


@pytest.mark.parametrize("compress", [False, True])
def test_goldens_round_trip(tmp_path, compress):
    path = save_goldens(tmp_path / "new/g.npz", AWKWARD, {"step": 4, "from": tmp_path}, compress)
    with load_goldens(path) as goldens:
        assert list(goldens)[:7] == [*map(str, list(AWKWARD)[:6]), "nested.loss"]
        assert goldens["bf16"].dtype == ml_dtypes.bfloat16
        assert goldens["bf16"].tolist() == [1.5, -3.0]
        assert goldens["file"].tolist() == AWKWARD["file"].tolist()
        assert goldens.meta == {"step": 4, "from": str(tmp_path)}
        assert goldens.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()
        assert compare_values(goldens, AWKWARD).checks[0].compared == 9
        assert compare_values(goldens, AWKWARD).passed
        with pytest.raises(KeyError, match="allow_pickle, bf16"):
            goldens["bf17"]
    with np.load(path, allow_pickle=False) as plain:
        assert plain["allow_pickle"].tolist() == [True, False]


@pytest.mark.parametrize(
    "tensors", [{"__meta__": 1}, {"x": object()}, {"x": np.array([{}])}, {1: 1, "1": 2}, {"\0": 1}]
)
def test_what_could_not_be_read_back_is_rejected_and_the_old_file_stays(tmp_path, tensors):
    before = save_goldens(tmp_path / "g.npz", {"x": 1}).read_bytes()
    with pytest.raises(UsageError):
        save_goldens(tmp_path / "g.npz", tensors)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def test_a_golden_that_is_replaced_or_cut_is_never_misread(tmp_path):
    goldens = load_goldens(save_goldens(tmp_path / "g.npz", {"x": np.ones(99)}))
    save_goldens(goldens.path, {"y": np.zeros(100)})
    with pytest.raises(EvidenceError, match="changed"):
        goldens["x"]
    goldens.path.write_bytes(goldens.path.read_bytes()[:300])
    with pytest.raises(EvidenceError):
        load_goldens(goldens.path)
    assert compare_values(goldens.path, {"y": np.zeros(100)}).verdict == "BLOCKED"


def test_taps_are_copies_in_order_with_every_occurrence():
    taps, value = TapRegistry(exclude="*.skip"), torch.zeros(2)
    with pytest.raises(ZeroDivisionError), taps.scope("block"), taps.scope("0"):
        assert taps.tap("x", value) is value
        taps.tap("skip", value)
        taps.tap("x", value.add_(1))
        raise ZeroDivisionError
    taps.tap("pair", (value, {"k": value}))
    assert taps.names() == ["block.0.x", "block.0.x#2", "pair.0", "pair.1.k"]
    assert (taps["block.0.x"].tolist(), taps["block.0.x#2"].tolist()) == ([0, 0], [1, 1])
    assert NULL_TAPS.tap("x", value) is value
    assert not NULL_TAPS.names()


@pytest.mark.filterwarnings("ignore:Dynamo")
def test_a_tap_refuses_a_graph_capture():
    class Tapped(nn.Module):
        def forward(self, x):
            return TapRegistry().tap("x", x + 1)

    with pytest.raises(RuntimeError, match="graph is being captured"):
        torch.export.export(Tapped(), (torch.ones(2),))
    with pytest.raises(RuntimeError, match="graph is being captured"):
        torch.compile(Tapped(), backend="eager")(torch.ones(2))


class WrongBackward(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: -gradient)


class Block(nn.Module):
    def __init__(self, fault, recompute):
        super().__init__()
        self.linear, self.relu = nn.Linear(4, 4), nn.LeakyReLU(inplace=True)
        self.fault, self.recompute = fault, recompute

    def forward(self, x):
        x = WrongBackward.apply(x) if self.fault == "backward" else x
        x = checkpoint(self.linear, x, use_reentrant=False) if self.recompute else self.linear(x)
        return self.relu(self.relu(x) * (2 if self.fault == "forward" else 1))


def watched(fault=None, recompute=False):
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(fault if n == 1 else None, recompute) for n in range(3)))
    with TapRegistry().watch(model) as taps:
        model(torch.randn(2, 4)).square().sum().backward()
    recorded = len(taps)
    model(torch.randn(2, 4))
    assert len(taps) == recorded
    return taps


@pytest.mark.parametrize(
    ("fault", "stage", "name"),
    [("forward", "forward", "act/1.relu#2"), ("backward", "backward", "act_grad/0")],
)
def test_saved_taps_place_a_fault_at_its_step_stage_and_module(tmp_path, fault, stage, name):
    for step in (9, 10):
        watched().save(tmp_path / f"a/{step}.npz", {"step": step})
        watched(fault).save(tmp_path / f"b/{step}.npz", {"step": step})
    first = parity_cli.compare_tensors(tmp_path / "a", tmp_path / "b").first_divergence
    assert (first.step, first.stage, first.name) == (9, stage, name)
    assert compare_values(watched(), watched(fault)).first_divergence.name == name


def test_a_repeated_call_keeps_its_number_in_the_backward_pass():
    taps = watched()
    assert np.array_equal(taps["act_grad/2.relu#2"], 2 * taps["act/2.relu#2"])
    assert "grad/0.linear.weight" in taps
    assert compare_values(taps, watched(recompute=True)).passed


class Noisy(nn.Module):
    def training_step(self, batch, index):
        noise = torch.rand(2) + random.random() + np.random.rand()
        self.latest_step_trace = {"noise": noise, "unwanted": torch.ones(1)}
        return {"loss": (batch * noise).sum()}


def test_a_step_repeats_from_a_captured_state():
    state, points = capture_rng_state(), ["train_loss", "noise"]
    first = trace_training_step(Noisy(), torch.ones(2), None, points)
    assert (first.name, list(first.summaries)) == ("Noisy", ["noise", "train_loss"])
    later = trace_training_step(Noisy(), torch.ones(2), None, points)
    assert compare_step_trace(first, later).first_divergence.name == "noise"
    again = trace_training_step(Noisy(), torch.ones(2), state, points)
    assert compare_step_trace(first, again).passed


def test_a_misspelt_trace_point_blocks_in_memory_and_on_disk(tmp_path):
    trace = trace_training_step(Noisy(), torch.ones(2), None, ["train_loss", "nosie"])
    paths = trace.save(tmp_path / "a.npz"), trace.save(tmp_path / "b.npz")
    for report in (compare_step_trace(trace, trace), parity_cli.compare_tensors(*paths)):
        assert (report.verdict, report.findings[0].name) == ("BLOCKED", "nosie")


def test_determinism_seeds_every_generator_and_sets_the_flags(monkeypatch):
    monkeypatch.setattr(os, "environ", {"CUBLAS_WORKSPACE_CONFIG": ":16:8"})
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    state, draws = capture_rng_state(), []
    try:
        for seed in (1, 1, 2):
            apply_determinism(DeterminismConfig(seed=seed))
            draws.append({random.random(), np.random.rand(), torch.rand(1).item()})
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
        restore_rng_state(state)
    assert (draws[0] == draws[1], draws[0] & draws[2]) == (True, set())
    assert (os.environ["CUBLAS_WORKSPACE_CONFIG"], torch.backends.cudnn.allow_tf32) == (
        ":16:8",
        False,
    )
    with pytest.raises(UsageError):
        DeterminismConfig(seed=2**32)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_a_shared_module_changes_no_tap(reentrant):
    def tapped(run):
        torch.manual_seed(0)
        layer = torch.nn.Linear(3, 3)
        model, taps = torch.nn.Sequential(layer, torch.nn.Tanh(), layer), TapRegistry()
        with taps.watch(model):
            run(model, run(model, torch.randn(2, 3, requires_grad=True))).sum().backward()
        return taps

    plain = tapped(lambda model, x: model(x))
    recomputed = tapped(lambda model, x: checkpoint(model, x, use_reentrant=reentrant))

    assert "act_grad/0#4" in recomputed
    assert compare_values(plain, recomputed, atol=1e-6).verdict == "PASS"
