"""What the Recorder must follow as it changes, and what it refuses because it cannot see it."""

import copy
import json

import pytest
import torch
from torch import nn

import parity_cli
from parity_cli.capture import Recorder
from parity_cli.capture.recorder.settings import generators_digest
from parity_cli.model.errors import UsageError
from tests.recorder.runs import assert_passes, first_place, metrics, probes, rows


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 20), nn.Tanh(), nn.Linear(20, 20))


def train(
    path, *, change=None, when=None, step_of=lambda optimizer, step: optimizer.step, **options
):
    """`change` is made in the last step."""
    model = small_model()
    optimizer = torch.optim.Adam(model.parameters())
    inputs = torch.arange(12.0).view(3, 4)

    def moment(name):
        if step == 2 and name == when:
            change(model, optimizer)

    with Recorder(path, model, optimizer, **options) as rec:
        for step in (1, 2):
            model.zero_grad()
            moment("before the batch")
            rec.batch(inputs)
            moment("after the batch")
            loss = model(inputs).square().mean()
            loss.backward()
            step_of(optimizer, step)()
            moment("after the optimizer")
            rec.step(loss=loss)


def replace_weight(model, optimizer):
    model[2].weight = nn.Parameter(model[2].weight.detach().clone())


def replace_module(model, optimizer):
    model[2] = copy.deepcopy(model[2])


def hand_over(model, optimizer):
    """The same training goes on, with another module."""
    old = list(model.parameters())
    replace_module(model, optimizer)
    optimizer.param_groups[0]["params"] = list(model.parameters())
    for before, after in zip(old, model.parameters(), strict=True):
        optimizer.state[after] = optimizer.state.pop(before)


@pytest.mark.parametrize("when", ["before the batch", "after the batch"])
@pytest.mark.parametrize("change", [replace_weight, replace_module])
def test_a_replaced_parameter_that_nothing_trains_fails(tmp_path, change, when):
    train(tmp_path / "a")
    train(tmp_path / "b", change=change, when=when)

    check = probes(tmp_path / "a", tmp_path / "b")

    assert check.verdict == "FAIL"
    assert (2, "2.weight") in {(finding.step, finding.name) for finding in check.findings}
    assert rows(tmp_path / "b", step=2, stage="update", name="2.weight")[0]["l2"] == 0


def test_a_parameter_replaced_after_the_optimizer_fails(tmp_path):
    def halve(model, optimizer):
        model[2].weight = nn.Parameter(model[2].weight.detach() / 2)

    train(tmp_path / "a")
    train(tmp_path / "b", change=halve, when="after the optimizer")

    check = probes(tmp_path / "a", tmp_path / "b", ignore=["(optimizer).*"])

    assert first_place(check) == (2, "optimizer", "2.weight")


@pytest.mark.parametrize("when", ["before the batch", "after the batch"])
@pytest.mark.parametrize("stages", [None, ()])
def test_a_module_that_is_handed_over_is_followed(tmp_path, stages, when):
    train(tmp_path / "a", stages=stages)
    train(tmp_path / "b", change=hand_over, when=when, stages=stages)

    report = parity_cli.compare(tmp_path / "a", tmp_path / "b")

    assert report.verdict == "PASS"
    assert stages == () or report.check("probes").not_checked == []


@pytest.mark.parametrize("first", [1, 2])
def test_a_step_that_calls_no_hook_is_recorded_with_its_update(tmp_path, first):
    """As when a CUDA graph is replayed, from the start or after a warm-up."""

    def replayed(optimizer, step):
        bare = type(optimizer).step.__wrapped__.__get__(optimizer)
        return bare if step >= first else optimizer.step

    train(tmp_path / "eager")
    train(tmp_path / "replayed", step_of=replayed)

    assert_passes(tmp_path / "eager", tmp_path / "replayed")
    assert rows(tmp_path / "replayed", step=2, stage="update")[0]["l2"] > 0
    assert "step_skipped" not in metrics(tmp_path / "replayed")[1]


def test_an_optimizer_over_flat_buffers_is_refused(tmp_path):
    model = small_model()
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()

    with pytest.raises(UsageError, match=r"flat buffers of 520 elements and not on 0\.weight"):
        Recorder(tmp_path, model, torch.optim.Adam([flat]))
    assert not list(tmp_path.iterdir())


def test_an_empty_parameter_is_refused_but_not_one_that_marks_the_device(tmp_path):
    model = small_model()
    model.marker = nn.Parameter(torch.empty(0))
    optimizer = torch.optim.Adam([*model.parameters(), temperature := torch.ones(1)])
    Recorder(tmp_path / "marked", model, optimizer).close()
    model[2].weight.data = temperature.new_empty(0)

    with pytest.raises(UsageError, match=r"2\.weight is empty on this rank"):
        Recorder(tmp_path / "empty", model, optimizer)
    groups = json.loads((tmp_path / "marked/recording.json").read_text())["optimizers"][0]["groups"]
    assert groups[0]["params"][-1] == "(optimizer).0"


def test_the_accelerators_generator_is_in_the_digest(monkeypatch):
    digests = {generators_digest(torch.device("cpu"))}
    for seed in (1, 2, 1):
        state = torch.Generator().manual_seed(seed).get_state()
        monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device, state=state: state)
        digests.add(generators_digest(torch.device("cuda", 0)))

    assert len(digests) == 3
