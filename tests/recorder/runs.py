"""Recording the example GPT, and reading what was recorded."""

import json
from contextlib import nullcontext

import torch

import parity_cli
from examples.gpt import Settings, global_batch, loss_of, make_model
from parity_cli.capture import Recorder
from tests.command import ROOT

FP32 = ROOT / "examples/fp32.toml"
SETTINGS = Settings()
STEPS = 3


class Silent:
    """Stands in for the Recorder in a run that is not recorded."""

    def __getattr__(self, name):
        return lambda *args, **kwargs: None


def record(path, model=None, *, steps=STEPS, run=None, fault=None, autocast=False, **options):
    """The loop of the manual. Without a path, nothing is recorded. Returns the model."""
    model = make_model(SETTINGS) if model is None else model
    optimizer = torch.optim.AdamW(model.parameters(), SETTINGS.learning_rate, eps=1e-6)
    if "probe_steps" in options:
        options["steps"] = options.pop("probe_steps")
    options.setdefault("config", SETTINGS)
    recorder = Recorder(path, model, optimizer, **options) if path else nullcontext(Silent())
    with recorder as rec:
        for step in range(1, steps + 1):
            batch = global_batch(SETTINGS, step)
            rec.batch(batch)
            with torch.autocast("cpu", enabled=autocast):
                loss = loss_of((model if run is None else run)(batch["inputs"]), batch["targets"])
            loss.backward()
            if fault is not None:
                fault(model, step)
            rec.before_clip()
            torch.nn.utils.clip_grad_norm_(model.parameters(), SETTINGS.max_grad_norm)
            optimizer.step()
            rec.step(loss=loss)
            optimizer.zero_grad()
    return model


def rows(path, file="parameter_probes/rank0.jsonl", **fields):
    found = map(json.loads, (path / file).read_text().splitlines())
    return [row for row in found if fields.items() <= row.items()]


def metrics(path):
    return rows(path, "metrics.jsonl")


def probes(baseline, candidate, **options):
    return parity_cli.compare_probes(baseline, candidate, **options).check("probes")


def first_place(check):
    first = check.findings[0]
    return first.step, first.stage, first.name


def unjudged(check):
    return {item.name for item in check.not_checked if item.reason.startswith("not judged")}


def assert_passes(baseline, candidate, **options):
    report = parity_cli.compare(baseline, candidate, **options)
    assert report.verdict == "PASS", [found.message for found in report.findings[:5]]
    return report.check("probes")
