"""The rules on coverage, steps, flags and the policy that need more than one check's sample."""

import json
import math

import numpy as np
import pytest
from safetensors.numpy import save_file

import parity_cli
from parity_cli.testing import compare_values
from tests.cases.evidence import (
    INVARIANTS,
    metric,
    probe,
    write_case,
    write_json,
    write_probes,
    write_rows,
)


@pytest.fixture
def sides(tmp_path):
    return tmp_path / "a", tmp_path / "b"


def outline(report):
    return [(found.verdict, found.code, found.step) for found in report.findings]


def recorded(folder, steps, last, rows=0):
    write_rows(folder / "metrics.jsonl", map(metric, steps))
    declared = {"format_version": 1, "status": "complete", "last_step": last, "probe_rows": rows}
    write_json(folder / "recording.json", declared)


def weights(sides, head):
    for side, value in zip(sides, (2.0, head), strict=True):
        side.mkdir(exist_ok=True)
        tensors = {"body.weight": np.ones(2), "lm_head.weight": np.array([1.0, value])}
        save_file(tensors, side / "model.safetensors")


@pytest.mark.parametrize("command", [parity_cli.compare, parity_cli.compare_batches])
@pytest.mark.parametrize(
    ("steps", "lost"), [([1, 2, 3], None), ([1, 2], 3), ([1, 3], 2), ([2, 3], 1)]
)
def test_rows_that_both_recordings_lost_are_missed(sides, command, steps, lost):
    for side in sides:
        recorded(side, steps, last=3)
    assert outline(command(*sides)) == [("BLOCKED", "missing_steps", lost)] * (2 if lost else 0)
    assert command(*sides, steps=f"{steps[0]}:{steps[0]}").passed


def test_probes_that_both_recordings_lost_are_missed(sides):
    for side in sides:
        recorded(side, [1], last=1, rows=3)
    assert parity_cli.compare(*sides).check("probes").verdict == "BLOCKED"


@pytest.mark.parametrize(("declared", "verdict"), [(3, "PASS"), (4, "BLOCKED")])
def test_a_manifest_tells_how_many_steps_each_case_owes(tmp_path, declared, verdict):
    cases = [write_case(tmp_path / "cases" / name) for name in ("baseline", "tp2")]
    write_json(tmp_path / "cases/resolved_cases.json", [{"name": case.name} for case in cases])
    (tmp_path / "manifest.resolved.yaml").write_text(f"matrix: {{steps: {declared}}}")
    assert parity_cli.compare_matrix(tmp_path).verdict == verdict
    assert parity_cli.compare(*cases).verdict == verdict
    assert parity_cli.compare_probes(*cases).verdict == verdict
    write_json(tmp_path / "comparison.json", {"cases": [{"case": "baseline", "status": "PASS"}]})
    assert parity_cli.compare_matrix(tmp_path).findings[0].code == "launch_blocked"


@pytest.mark.parametrize(
    ("probed", "lost"),
    [([1, 2, 3, 4, 5, 6], None), ([1, 3, 5], None), ([1, 2, 3, 4, 5], 6), ([2, 4], 6), ([1], 2)],
)
@pytest.mark.parametrize("told_by", ["metrics", "manifest"])
def test_probes_that_both_cases_lost_are_missed(tmp_path, probed, lost, told_by):
    cases = [tmp_path / "cases" / name for name in ("baseline", "tp2")]
    for case in cases:
        if told_by == "metrics":
            write_case(case, range(1, 7))
        write_probes(case, [probe(step=step) for step in probed])
    if told_by == "manifest":
        (tmp_path / "manifest.resolved.yaml").write_text("matrix: {steps: 6}")
    found = outline(parity_cli.compare_probes(*cases))
    assert found == [("BLOCKED", "missing_steps", lost)] * (2 if lost else 0)
    assert parity_cli.compare_probes(*cases, steps=f":{probed[-1]}").passed


def test_probes_that_both_cases_lost_within_the_last_step_are_missed(sides):
    rows = [probe(step=step, name=name) for step in (1, 2, 3) for name in "vw"]
    for side in sides:
        write_probes(write_case(side), rows[:-1])
    assert outline(parity_cli.compare(*sides)) == [("BLOCKED", "missing_steps", 3)] * 2


@pytest.mark.parametrize(
    ("ours", "theirs", "rank"),
    [([0], [0], None), ([0, 1], [0, 1], None), ([0, 1], [0], 1), ([1], [0, 1], 0)],
)
def test_a_rank_that_wrote_probes_on_one_side_owes_them_on_the_other(sides, ours, theirs, rank):
    for side, ranks in zip(sides, (ours, theirs), strict=True):
        write_json(side / "trainer_config.resolved.json", INVARIANTS)
        write_probes(side, [probe(rank=own) for own in ranks])
    found = parity_cli.compare_probes(*sides).findings
    assert [(f.code, f.rank) for f in found] == [("missing_rank", rank)] * (rank is not None)


def test_rows_that_one_rank_lost_are_missed(sides):
    rows = [probe(step=step, rank=rank) for step in (1, 2) for rank in (0, 1)]
    write_probes(sides[0], rows)
    write_probes(sides[1], rows[:-1])
    assert outline(parity_cli.compare_probes(*sides)) == [("BLOCKED", "missing_rank", 2)]


@pytest.mark.parametrize(
    ("kept", "verdict"), [("", "BLOCKED"), ("1m 1n 2m", "BLOCKED"), ("1m 2m", "PASS")]
)
def test_activations_may_be_hidden_by_fusion_but_not_lost(sides, kept, verdict):
    for side, held in zip(sides, ("1m 1n 2m 2n", kept), strict=True):
        outputs = [probe(step=int(s), name=name, stage="activation") for s, name in held.split()]
        write_probes(side, [probe(step=1), probe(step=2), *outputs])
    assert parity_cli.compare_probes(*sides).verdict == verdict


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [
        (range(1, 1000, 10), [1, *range(20, 1001, 20)], "BLOCKED"),
        (range(10, 1001, 10), [*range(20, 801, 20), *range(825, 1001, 20)], "BLOCKED"),
        (range(10, 1001, 10), range(25, 1001, 25), "PASS"),
        (range(7, 1001, 7), range(10, 1001, 10), "PASS"),
        (range(0, 1000, 10), [*range(0, 1000, 10), 999], "PASS"),
    ],
)
def test_shared_steps_must_spread_over_the_run(tmp_path, ours, theirs, verdict):
    logs = [
        write_rows(tmp_path / name, [{"step": step, "loss": 1 / (step + 3)} for step in steps])
        for name, steps in (("a.jsonl", ours), ("b.jsonl", theirs))
    ]
    assert parity_cli.compare_curves(*logs).verdict == verdict
    assert parity_cli.compare_curves(*logs[::-1]).verdict == verdict


@pytest.mark.parametrize("command", [parity_cli.compare, parity_cli.compare_checkpoints])
@pytest.mark.parametrize(("head", "verdict"), [(2.0625, "PASS"), (2.125, "FAIL")])
def test_a_gate_on_a_weight_holds_beside_a_tolerance(sides, tmp_path, command, head, verdict):
    weights(sides, head)
    gate = {"threshold": 0.0625, "direction": "max", "metric": "max_abs"}
    gates = write_json(tmp_path / "gates.json", {"gates": {"lm_head.weight": gate}})
    assert command(*sides, gates=gates, rtol=0.1).verdict == verdict


def test_nan_fails_in_a_tap_that_has_no_gate(tmp_path):
    files = tmp_path / "a.npz", tmp_path / "b.npz"
    gates = write_json(tmp_path / "gates.json", {"gates": {"x": {"threshold": 0.9}}})
    for value, verdict in ((5.0, "PASS"), (math.nan, "FAIL")):
        for file, other in zip(files, (1.0, value), strict=True):
            np.savez(file, x=np.arange(3.0), y=np.array([other]))
        assert parity_cli.compare_tensors(*files, gates=gates).verdict == verdict


@pytest.mark.parametrize(("inputs", "passes"), [("a", True), ("b", False)])
def test_require_inputs_verifies_them_on_any_command(sides, inputs, passes):
    weights(sides, 2.0)
    for side, own in zip(sides, ("a", inputs), strict=True):
        write_rows(side / "metrics.jsonl", [metric(1, inputs=own)])
    assert parity_cli.compare_checkpoints(*sides, require_inputs=True).passed == passes


def test_skip_does_not_waive_a_demand(sides):
    weights(sides, 2.0)
    assert parity_cli.compare(*sides, skip="curves").passed
    assert parity_cli.compare(*sides, skip="curves", metric="loss").verdict == "BLOCKED"


@pytest.mark.parametrize(
    "policy", [{"configs": {"invariants": ["seed"]}}, {"curves": {"metrics": ["acc"]}}]
)
def test_a_key_that_names_evidence_asks_for_it(sides, policy):
    weights(sides, 2.0)
    assert parity_cli.compare(*sides, policy=policy).check(*policy).verdict == "BLOCKED"
    assert parity_cli.compare_checkpoints(*sides, policy=policy).passed


@pytest.mark.parametrize(
    ("match", "verdict"), [("lm_head.*", "BLOCKED"), ("act/*", "PASS"), ("*", "PASS")]
)
def test_a_rule_for_tensors_that_names_weights_is_noticed(sides, match, verdict):
    weights(sides, 2.125)
    rules = [{"match": match, "check": "tensors"}, {"match": "*", "rtol": 0.1}]
    assert parity_cli.compare(*sides, policy={"rules": rules}).verdict == verdict


def test_rules_are_audited_in_memory_too():
    rules = [{"match": "lm_haed"}, {"match": "*", "rtol": 0.1}]
    report = compare_values(
        {"lm_head": np.ones(2)}, {"lm_head": np.ones(2) * 1.05}, policy={"rules": rules}
    )
    assert [(found.code, found.name) for found in report.findings] == [("unused_rule", "lm_head")]


@pytest.mark.parametrize("key", ["requird", "rule", "rtol"])
def test_a_manifest_does_not_hide_a_mistyped_key(sides, tmp_path, key):
    weights(sides, 2.0)
    policy = tmp_path / "policy.json"
    policy.write_text(json.dumps({"model": "llama", "launcher": {}}))
    assert parity_cli.compare(*sides, policy=policy).passed
    policy.write_text(json.dumps({"model": "llama", key: 1}))
    with pytest.raises(parity_cli.UsageError, match=key):
        parity_cli.compare(*sides, policy=policy)


@pytest.mark.parametrize(("value", "verdict"), [(0.5, "PASS"), (0.6, "FAIL")])
def test_a_rule_on_a_scalar_asks_for_its_comparison(sides, value, verdict):
    for side, own in zip(sides, (0.5, value), strict=True):
        write_rows(side / "metrics.jsonl", [metric(1) | {"accuracy": own}])
    policy = {"rules": [{"match": "accuracy", "rtol": 0.01}]}
    assert parity_cli.compare_curves(*sides, policy=policy).verdict == verdict
