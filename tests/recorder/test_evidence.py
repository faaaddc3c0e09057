"""What is written, what is refused, and how partial or damaged recordings are judged."""

import argparse
import hashlib
import json
import shutil

import pytest
import torch

import parity_cli
from examples.gpt import Settings, global_batch, loss_of, make_model
from parity_cli.capture import Recorder
from parity_cli.model.errors import UsageError
from tests.recorder.runs import (
    FP32,
    SETTINGS,
    assert_passes,
    first_place,
    metrics,
    probes,
    record,
    rows,
)

PROBES = "parameter_probes/rank0.jsonl"
WEIGHT = "blocks.0.up.weight"


def document(path):
    return json.loads(path.read_text())


def codes(report):
    return {finding.code for finding in report.findings}


def rewrite(source, target, change):
    shutil.copytree(source, target, dirs_exist_ok=True)
    (target / PROBES).write_text("".join(json.dumps(change(row)) + "\n" for row in rows(source)))


def test_the_input_hash_is_that_of_case_evidence(baseline):
    lines = [
        f"model:{field}:0:"
        + hashlib.sha256(b"(16,):torch.int64" + row.numpy().tobytes()).hexdigest()
        for field, tensor in global_batch(SETTINGS, 1).items()
        for row in tensor
    ]

    expected = hashlib.sha256("".join(sorted(lines)).encode()).hexdigest()
    assert metrics(baseline)[0]["global_input_sha256"] == expected


def test_evidence_does_not_grow_with_the_tensors(tmp_path):
    for width in (16, 128):
        record(tmp_path / str(width), make_model(Settings(width=width)), steps=1, exact_up_to=0)

    narrow, wide = ((tmp_path / name / PROBES).stat().st_size for name in ("16", "128"))
    assert wide < 1.01 * narrow


def test_one_ulp_in_one_element_fails_an_exact_comparison(baseline, tmp_path):
    def nudge(model, step):
        gradient = model.get_parameter(WEIGHT).grad
        gradient[3, 3] = torch.nextafter(gradient[3, 3], torch.tensor(1.0))

    record(tmp_path, fault=nudge)

    assert first_place(probes(baseline, tmp_path)) == (1, "backward", WEIGHT)
    assert_passes(baseline, tmp_path, policy=FP32)


def test_checksums_decide_where_errors_cancel_in_the_sketch(baseline, tmp_path):
    rewrite(
        baseline, tmp_path, lambda row: row | {"checksum": "1"} if row["name"] == WEIGHT else row
    )

    assert first_place(probes(baseline, tmp_path)) == (1, "start", WEIGHT)


@pytest.mark.parametrize(("rtol", "verdict"), [(0.0099, "FAIL"), (0.0101, "PASS")])
def test_a_sketch_is_judged_by_l2_norms_and_said_to_be_an_estimate(tmp_path, rtol, verdict):
    only = {"steps": 1, "stages": "main_grad_before_clip", "names": WEIGHT}
    record(tmp_path / "a", **only)
    record(
        tmp_path / "b", fault=lambda model, _: model.get_parameter(WEIGHT).grad.mul_(1.01), **only
    )

    check = probes(tmp_path / "a", tmp_path / "b", rtol=rtol)

    (row,) = check.tensors
    assert (check.verdict, row.estimated, row.slope) == (verdict, True, pytest.approx(1.01))
    assert "estimate" in check.notes[0]


def test_values_and_sketches_and_missing_checksums_compare(baseline, tmp_path):
    record(tmp_path, exact_up_to=0, activation_checksums=False)

    assert_passes(baseline, tmp_path)
    assert {row["checksum"] for row in rows(tmp_path, stage="activation")} == {None}


def test_a_nan_fails_where_it_starts(baseline, tmp_path):
    record(
        tmp_path, fault=lambda model, step: model.norm.bias.grad.div_(2 - step if step < 3 else 1)
    )

    check = probes(baseline, tmp_path)

    assert (check.findings[0].code, first_place(check)) == (
        "non_finite",
        (2, "backward", "norm.bias"),
    )


@pytest.mark.parametrize(
    ("choice", "field", "recorded"),
    [
        ({"probe_steps": [1, 3]}, "step", {1, 3}),
        ({"probe_steps": lambda step: step % 2 == 0}, "step", {2}),
        ({"stages": ["update", "activation_grad"]}, "stage", {"update", "activation_grad"}),
        ({"names": "norm*"}, "name", {"norm", "norm.weight", "norm.bias"}),
    ],
)
def test_what_was_not_selected_is_missing_evidence(baseline, tmp_path, choice, field, recorded):
    record(tmp_path, **choice)

    report = parity_cli.compare(baseline, tmp_path)

    assert {row[field] for row in rows(tmp_path)} == recorded
    assert (report.verdict, codes(report)) == ("BLOCKED", {"not_recorded"})


def test_a_rule_or_an_ignore_can_keep_to_one_stage(baseline, tmp_path):
    def spoil(row):
        return row | {"checksum": "1"} if row["stage"] == "update" else row

    rewrite(baseline, tmp_path, spoil)

    for glob, verdict in (("update/*", "PASS"), ("activation/*", "FAIL"), ("*update*", "FAIL")):
        policy = {"rules": [{"match": glob, "rel_l2": 1e-9}]}
        assert probes(baseline, tmp_path, policy=policy).verdict == verdict
        assert probes(baseline, tmp_path, ignore=[glob]).verdict == verdict


def test_curves_alone_are_the_same_curves(baseline, tmp_path):
    record(tmp_path, stages=())

    assert not (tmp_path / PROBES).exists()
    assert parity_cli.compare_curves(baseline, tmp_path).verdict == "PASS"


@pytest.mark.parametrize(("keeps_state", "verdict"), [(True, "PASS"), (False, "FAIL")])
def test_a_resumed_run_starts_at_its_step(baseline, tmp_path, keeps_state, verdict):
    model = make_model(SETTINGS)
    optimizer = torch.optim.AdamW(model.parameters(), SETTINGS.learning_rate, eps=1e-6)
    for name, steps in (("before", [1]), ("after", [2, 3])):
        with Recorder(
            tmp_path / name, model, optimizer, config=SETTINGS, first_step=steps[0]
        ) as rec:
            for step in steps:
                rec.batch(batch := global_batch(SETTINGS, step))
                (loss := loss_of(model(batch["inputs"]), batch["targets"])).backward()
                rec.before_clip()
                torch.nn.utils.clip_grad_norm_(model.parameters(), SETTINGS.max_grad_norm)
                optimizer.step()
                optimizer.zero_grad()
                rec.step(loss=loss)
        if not keeps_state:
            optimizer.state.clear()

    report = parity_cli.compare(baseline, tmp_path / "after", resume=True)

    assert report.verdict == verdict
    assert keeps_state or first_place(report.check("probes"))[:2] == (2, "optimizer")


@pytest.mark.parametrize("fate", ["running", "failed"])
def test_an_unfinished_run_is_readable_and_never_passes(baseline, tmp_path, fate):
    def stop(model, step):
        if step == 3:
            shutil.copytree(tmp_path / "failed", tmp_path / "running")  # all that a kill leaves
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        record(tmp_path / "failed", fault=stop)

    run = tmp_path / fate
    assert document(run / "recording.json")["status"] == fate
    for compare in (parity_cli.compare, parity_cli.compare_curves, parity_cli.compare_probes):
        for sides in ((baseline, run), (run, baseline), (run, run)):
            report = compare(*sides)
            assert (report.verdict, "incomplete" in codes(report)) == ("BLOCKED", True)
    assert probes(baseline / PROBES, run / PROBES).verdict == "BLOCKED"
    assert probes(baseline, run).compared > 500


@pytest.mark.parametrize(
    ("file", "damage", "words"),
    [
        ("recording.json", lambda text: text.replace('version": 1', 'version": 2'), "version 2"),
        ("recording.json", lambda text: text[:50], "JSON"),
        (PROBES, lambda text: "".join(text.splitlines(True)[:-1]), "rows that were recorded"),
        (PROBES, lambda text: text.replace('"sketch":"', '"sketch":"AAAA', 1), "`sketch`"),
    ],
)
def test_damage_on_both_sides_is_blocked(baseline, tmp_path, file, damage, words):
    shutil.copytree(baseline, tmp_path, dirs_exist_ok=True)
    (tmp_path / file).write_text(damage((baseline / file).read_text()))

    check = probes(tmp_path, tmp_path)

    assert check.verdict == "BLOCKED"
    assert words in check.findings[0].message


def test_another_run_is_replaced_only_when_asked(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    record(tmp_path, steps=2)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        record(tmp_path)
    assert len(metrics(tmp_path)) == 2

    record(tmp_path, steps=1, stages=(), overwrite=True)

    assert len(metrics(tmp_path)) == 1
    assert not (tmp_path / PROBES).exists()
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stages": "updates"}, "Did you mean 'update'"),
        ({"names": "blocks.7.*"}, "names no module"),
        ({"probe_steps": "12"}, "whole numbers"),
        ({"reduce": "avg"}, "'mean', 'sum' or 'none'"),
        ({"control": -1}, "whole number"),
        ({"control": 1, "control_precision": "bf16"}, "bfloat16"),
        ({"config": 3}, "dict"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_written(tmp_path, options, words):
    with pytest.raises(UsageError, match=words):
        record(tmp_path / "run", **options)

    assert not (tmp_path / "run").exists()


def test_no_secret_and_no_address_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    hub = {
        "hub_token": "hunter2",
        "url": "https://me:hunter2@example.com/a?sig=hunter2",
        "eos_token": "</s>",
    }
    record(tmp_path, steps=1, stages=(), config=argparse.Namespace(hub=hub, loss=loss_of))

    assert not any("hunter2" in file.read_text() for file in tmp_path.iterdir())
    config = document(tmp_path / "config.json")
    assert (config["hub"]["eos_token"], config["loss"]) == ("</s>", "<function loss_of>")
    assert document(tmp_path / "environment.json")["versions"]["torch"] == torch.__version__


@pytest.mark.parametrize(("autocast", "epsilon"), [(False, 2**-23), (True, 2**-8)])
def test_a_control_is_one_rounding_away(tmp_path, monkeypatch, autocast, epsilon):
    monkeypatch.setenv("PARITY_CONTROL", "2")
    model = make_model(SETTINGS)
    before, state = model.head.weight.detach().clone(), torch.get_rng_state()
    seen = []
    record(
        tmp_path,
        model,
        steps=1,
        autocast=autocast,
        fault=lambda m, _: seen.append(m.head.weight.detach().clone()),
    )

    assert 0.5 * epsilon < (seen[0].double() / before - 1).abs().max() <= epsilon + 2**-22
    assert document(tmp_path / "recording.json")["control"] == {"seed": 2, "epsilon": epsilon}
    assert torch.equal(state, torch.get_rng_state())


def test_controls_tell_rounding_from_a_fault(baseline, tmp_path):
    def skew(factor):
        return lambda model, _: model.get_parameter(WEIGHT).grad.mul_(factor)

    controls = [tmp_path / str(number) for number in (1, 2, 3)]
    for number, path in enumerate(controls, 1):
        record(path, control=number)
    record(tmp_path / "rounding", fault=skew(1 + 2e-7))
    record(tmp_path / "fault", fault=skew(1.001))

    assert_passes(baseline, tmp_path / "rounding", control=controls)
    check = probes(baseline, tmp_path / "fault", control=controls)
    assert first_place(check) == (1, "backward", WEIGHT)


def test_operators_are_traced_at_the_chosen_steps(baseline, tmp_path):
    record(tmp_path / "a", ops=[2])
    record(tmp_path / "b", ops=[2], stages=())

    assert probes(baseline, tmp_path / "a").verdict == "PASS"
    assert parity_cli.compare_ops(tmp_path / "a", tmp_path / "b").verdict == "PASS"
    assert parity_cli.inspect(tmp_path / "a")["ops"][0]["steps"] == [2]
