"""The forms that a batch takes, and loops over models that are not the example's."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import parity_cli
from parity_cli.capture import Recorder
from tests.recorder.runs import assert_passes, first_place, metrics, probes, unjudged

SAMPLES, LENGTH = 12, 7
ROUNDING = {"rtol": 1e-4, "atol": 1e-6}


class Own:
    def __init__(self, x, y):
        self.x, self.y, self.itself = x, y, self


def embedder():
    return nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 30))


def train(path, make=embedder, *, split=SAMPLES, form=None, feed=None, labels=None, steps=2):
    torch.manual_seed(0)
    model = make()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Recorder(path, model, optimizer) as rec:
        for _ in range(steps):
            inputs, targets = torch.randint(30, (2, SAMPLES, LENGTH))
            targets = labels(targets) if labels else targets
            total = 0
            for x, y in zip(inputs.split(split), targets.split(split), strict=True):
                rec.batch(form(x, y) if form else (x, y))
                x, y = (feed(x), feed(y)) if feed else (x, y)
                logits = model(x).flatten(0, 1)
                loss = nn.functional.cross_entropy(logits, y.flatten(), reduction="sum") / 84
                loss.backward()
                total += loss.item()
            optimizer.step()
            rec.step(loss=total)
            optimizer.zero_grad()
    return path


def with_mask(mask):
    return lambda x, y: {"mask": mask, "x": x, "y": y}


FORMS = {
    "namespace": lambda x, y: SimpleNamespace(x=x, y=y),
    "own class": Own,
    "own class in a dict": lambda x, y: {"ids": x, "more": Own(x, y)},
    "nested lists": lambda x, y: {"x": x, "y": y.tolist()},
    "shared mask": with_mask(torch.ones(LENGTH, LENGTH).tril()),
    "shared positions": with_mask(torch.arange(LENGTH)[None]),
    "shared number": with_mask(torch.tensor(84)),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_batch_is_known_however_it_is_split_and_other_labels_are_seen(tmp_path, form):
    whole = train(tmp_path / "whole", form=form)
    parts = train(tmp_path / "parts", form=form, split=[5, 4, 3])
    other = train(tmp_path / "other", form=form, labels=lambda y: y.flip(1))

    assert not unjudged(assert_passes(whole, parts, **ROUNDING))
    assert parity_cli.compare_batches(whole, parts).verdict == "PASS"
    assert parity_cli.compare(whole, other).first_divergence.stage == "data"


def test_another_shared_mask_is_another_input(tmp_path):
    masks = torch.ones(LENGTH, LENGTH).tril(), torch.ones(LENGTH, LENGTH).tril(1)
    runs = [train(tmp_path / str(n), form=with_mask(mask), split=4) for n, mask in enumerate(masks)]

    assert len({metrics(run)[0]["global_input_sha256"] for run in runs}) == 2


def test_a_model_that_is_fed_positions_first_has_its_outputs_judged(tmp_path):
    ours = train(tmp_path / "ours", feed=torch.t, split=[8, 4])
    theirs = train(tmp_path / "theirs", feed=torch.t, split=[9, 3])

    assert not unjudged(assert_passes(ours, theirs, **ROUNDING))


def test_labels_shuffled_against_their_inputs_fail_and_the_report_says_so(tmp_path):
    baseline = train(tmp_path / "baseline")
    candidate = train(tmp_path / "candidate", labels=lambda y: y.roll(1, 0))

    check = probes(baseline, candidate, **ROUNDING)

    assert check.verdict == "FAIL"
    assert parity_cli.compare_batches(baseline, candidate).first_divergence.step == 1
    assert any("pair their fields differently" in item.reason for item in check.not_checked)


def test_running_statistics_that_part_in_the_last_step_fail_there(tmp_path):
    def normed(momentum):
        return lambda: embedder().append(nn.BatchNorm1d(LENGTH, momentum=momentum))

    baseline = train(tmp_path / "baseline", normed(0.1), steps=1)
    candidate = train(tmp_path / "candidate", normed(0.2), steps=1)

    assert_passes(baseline, train(tmp_path / "again", normed(0.1), steps=1))
    assert first_place(probes(baseline, candidate)) == (1, "optimizer", "2.running_mean")


def test_weights_that_are_replaced_after_the_start_are_the_ones_recorded(tmp_path):
    for factor in (1, 2):
        torch.manual_seed(0)
        model = nn.Linear(2, 1)
        with Recorder(tmp_path / str(factor), model, torch.optim.SGD(model.parameters())) as rec:
            model.weight = nn.Parameter(model.weight * factor)
            rec.step()

    assert first_place(probes(tmp_path / "1", tmp_path / "2")) == (1, "start", "weight")


def test_a_lazy_module_is_refused_before_anything_is_written(tmp_path):
    model = nn.LazyLinear(1)

    with pytest.raises(parity_cli.UsageError, match="weight is lazy"):
        Recorder(tmp_path, model, torch.optim.SGD(model.parameters()))
    assert not list(tmp_path.iterdir())


def test_ending_a_step_before_the_optimizer_draws_a_warning(tmp_path):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Recorder(tmp_path, model, optimizer) as rec:
        rec.batch(batch := torch.ones(3, 2))
        (loss := model(batch).sum()).backward()
        rec.step(loss=loss)
        with pytest.warns(UserWarning, match="before optimizer.step"):
            optimizer.step()
