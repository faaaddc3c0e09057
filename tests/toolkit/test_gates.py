"""Gates, their registry and file, and the reports that they judge."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest
from jsonschema import validate

import parity_cli
from parity_cli import UsageError
from parity_cli.testing import (
    CompareReport,
    Gate,
    GateLoosenedError,
    GateRegistry,
    ParityError,
    as_gate,
    compare_taps,
    save_goldens,
)

RAMP = np.arange(1.0, 9.0)
NEAR = RAMP + 0.01 * (-1) ** np.arange(8)
MAX_ABS = (0.05, "max", "max_abs")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.gates.json"


def frozen(file):
    return {name: gate["threshold"] for name, gate in json.loads(file.read_text())["gates"].items()}


@pytest.mark.parametrize(
    "spelling",
    [0.05, (0.05, "max"), MAX_ABS, {"threshold": 0.05}, Gate(*MAX_ABS), np.float64(0.05)],
)
def test_spellings(spelling):
    assert as_gate(spelling, "max_abs") == Gate(*MAX_ABS)


@pytest.mark.parametrize(
    "spelling",
    [math.nan, math.inf, "0.9", (0.05, "max"), (1, "up", "own"), {"threshold": 1, "metric": "own"},
     {"treshold": 1}, (1, "min", "ade")],
)  # fmt: skip
def test_bad_gates_are_rejected(spelling):
    with pytest.raises(ValueError, match=r"gate|direction"):
        as_gate(spelling)


@pytest.mark.parametrize("value", [None, math.nan, math.inf, math.nextafter(0.999, 0)])
def test_a_failure_writes_nothing(file, value):
    with pytest.raises(AssertionError, match="FAIL neck: pcc"):
        GateRegistry(file, {"neck": 0.999}).require("neck", value)
    assert not file.exists()


def test_a_gate_freezes_once_and_then_only_tightens(file):
    result = GateRegistry.for_test(file.with_name("model.py"), {"neck": 0.999}).check(
        "neck", 0.99951
    )
    assert (str(result), result.newly_frozen) == ("PASS neck: pcc 0.99951 >= 0.999", True)
    text = file.read_text()
    validate(json.loads(text), parity_cli.schema("gates"))
    assert not GateRegistry(file).check("neck", 0.999).newly_frozen
    assert file.read_text() == text
    assert GateRegistry(file, {"neck": 0.9995}).check("neck", 1).newly_frozen
    assert frozen(file) == {"neck": 0.9995}


@pytest.mark.parametrize(
    "looser",
    [0.99, MAX_ABS, Gate(0.9999, pcc_guard=False), Gate(0.999, rel_l2=1), Gate(0.999, axis=0)],
)
def test_a_looser_gate_is_refused_when_declared_or_used(file, looser):
    registry = GateRegistry(file, {"a": 0.999, "b": 0.999})
    assert all([registry.check("a", 1), registry.check("b", 1)])
    with pytest.raises(GateLoosenedError, match=r"a: .*\n  b#2: "):
        GateRegistry(file, {"a": looser, "b#2": looser})
    with pytest.raises(GateLoosenedError):
        GateRegistry(file).check("a", 1, looser)


@pytest.mark.parametrize(
    ("environment", "verdict"),
    [
        ({"CI": "true"}, "BLOCKED"),
        ({"PARITY_GATES_READONLY": "yes"}, "BLOCKED"),
        ({"CI": "true", "PARITY_GATES_READONLY": "0"}, "PASS"),
    ],
)
def test_a_gate_that_was_never_frozen_is_blocked_where_read_only(
    file, monkeypatch, environment, verdict
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert compare_taps({"x": RAMP}, {"x": RAMP}, GateRegistry(file, {"x": 0.5})).verdict == verdict
    assert file.exists() == (verdict == "PASS")


def test_read_only_judges_by_a_tighter_gate_without_writing(file):
    GateRegistry(file, {"x": 0.9}).check("x", 1)
    registry = GateRegistry(file, {"x": 0.99}, write=False)
    assert [registry.check("x", value).verdict for value in (0.95, 1)] == ["FAIL", "PASS"]
    assert frozen(file) == {"x": 0.9}


def test_a_gate_frozen_meanwhile_stays_and_judges(file):
    loose, tight = GateRegistry(file, {"x": 0.9}), GateRegistry(file, {"x": 0.99})
    tight.check("x", 1)
    assert [loose.check("x", value).verdict for value in (0.95, 1)] == ["FAIL", "PASS"]
    assert frozen(file) == {"x": 0.99}


WORKER = """
import sys
from parity_cli.testing.gate_registry import GateRegistry
registry, rank = GateRegistry(sys.argv[1]), int(sys.argv[2])
print(flush=True)
sys.stdin.read()
for n in range(15):
    registry.require(f"own{rank}.{n}", 1, 0.5)
    registry.require(f"shared{n}", 1, 0.5 + (rank + n) % 3 / 8)
"""


def test_parallel_workers_lose_no_gate(file):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER, file, str(r)], **pipes) for r in range(3)
    ]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        worker.stdin.close()
    assert [worker.wait() for worker in workers] == [0, 0, 0]
    own = {f"own{rank}.{n}": 0.5 for rank in range(3) for n in range(15)}
    assert frozen(file) == own | {f"shared{n}": 0.75 for n in range(15)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "gates"),
        ('{"version": 1, "gates": {"x": {"thr', "not valid JSON"),
        ('{"version": 2, "gates": 1}', "upgrade parity"),
        ('{"version": 1, "gates": {"x": {"threshold": NaN}}}', "finite"),
        ('{"version": 1, "gates": {"x": {"threshold": 1, "metrc": "iou"}}}', "'x'.*metrc"),
    ],
)
def test_a_damaged_file_is_refused_and_never_replaced(file, text, message):
    file.write_text(text)
    with pytest.raises(UsageError, match=message):
        GateRegistry(file, {"x": 0.1}).check("x", 1)
    assert file.read_text() == text


@pytest.mark.parametrize(
    ("candidate", "gates", "verdict", "code"),
    [
        ({"x": NEAR, "y": -RAMP}, {"x": 0.9999}, "PASS", None),
        ({"x": NEAR, "y": RAMP}, {"x": 0.999999}, "FAIL", "out_of_tolerance"),
        ({"x": 2 * RAMP + 5, "y": RAMP}, {"x": 0.9999}, "FAIL", "out_of_tolerance"),
        ({"x": 2 * RAMP + 5, "y": RAMP}, {"x": Gate(0.9999, pcc_guard=False)}, "PASS", None),
        ({"x": 2 * RAMP + 5, "y": RAMP}, {"x": Gate(0.9999, rel_l2=2)}, "PASS", None),
        ({"x": -RAMP, "y": RAMP}, {"x": MAX_ABS}, "FAIL", "out_of_tolerance"),
        ({"x": RAMP * np.nan, "y": RAMP}, {"x": MAX_ABS}, "FAIL", "non_finite"),
        ({"y": RAMP}, {"x": 0.99}, "FAIL", "missing_tensor"),
        ({"x": RAMP, "y": RAMP, "z": RAMP}, {"x": 0.99}, "FAIL", "extra_tensor"),
        ({"x": RAMP, "y": RAMP[1:]}, {"x": 0.99}, "FAIL", "shape_mismatch"),
        ({"x": RAMP, "y": RAMP}, {}, "BLOCKED", "nothing_compared"),
    ],
)
def test_taps_are_judged_alike_in_memory_and_from_files(
    tmp_path, file, candidate, gates, verdict, code
):
    sides = [{**side, "label": "text"} for side in ({"x": RAMP, "y": RAMP}, candidate)]
    fields = {name: as_gate(gate).fields() for name, gate in gates.items()}
    file.write_text(json.dumps({"version": 1, "gates": fields}))
    paths = [save_goldens(tmp_path / f"{n}.npz", side) for n, side in enumerate(sides)]
    for report in (
        compare_taps(*sides, gates),
        compare_taps(*sides, GateRegistry(file)),
        parity_cli.compare_tensors(*paths, gates=file),
        parity_cli.compare(*paths, gates=file),
    ):
        assert (report.verdict, next((f.code for f in report.findings), None)) == (verdict, code)


def test_a_gate_in_a_file_must_be_met_or_ignored(parity, tmp_path, file):
    registry = GateRegistry(file, {"x": 0.9, "recall": (0.5, "min", "recall"), "gone": 0.9})
    assert all(registry.check(name, 1) for name in registry.names())
    golden = save_goldens(tmp_path / "g.npz", {"x": RAMP})
    command = ["compare-tensors", golden, golden, "--gates", file]
    assert (parity(*command).code, "'gone'" in parity(*command).err) == (2, True)
    assert parity(*command, "--ignore", "gone").code == 3
    assert parity(*command, "--ignore", "gone", "--ignore", "recall").code == 0


def test_names_choose_taps_and_gates_must_name_one():
    sides = {"x": RAMP, "x#2": RAMP, "y": RAMP}, {"x": RAMP, "x#2": -RAMP, "z": RAMP}
    report = compare_taps(*sides, {"x": 0.9}, names=["x", "y", "w"])
    assert [(e.name, e.verdict, e.stats.get("missing")) for e in report.entries] == [
        ("x", "PASS", None),
        ("x#2", "FAIL", None),
        ("y", "FAIL", "candidate"),
        ("w", "BLOCKED", "both"),
    ]
    assert compare_taps({"x": RAMP}, {"y": RAMP}, {"x": 0.9}).verdict == "BLOCKED"
    with pytest.raises(UsageError, match="'xx'"):
        compare_taps(*sides, {"x": 0.9, "xx": 0.9})


def test_a_report_joins_tensors_and_computed_values(file, tmp_path):
    registry = GateRegistry(file, {"neck": 0.999, "scaled": 0.999})
    report = CompareReport("Port", {"card": 1}, gates=registry)
    report.add("logits", [[1, 2], [4, 3]], [[1, 2], [3, 4]], "argmax_agreement")
    assert report.verdict == "BLOCKED"
    report.add("neck", RAMP, NEAR)
    report.add("valid", RAMP, [*RAMP[:7], 0], "masked_pcc", 0.999, mask=RAMP < 8)
    report.add_value("boxes", 0.9, "recall", 0.9)
    report.require()
    report.add("scaled", RAMP, 2 * RAMP)
    report.add_value("path", math.nan, "ade", 0.1)
    with pytest.raises(ParityError, match=r"neck +pcc +0\.99999\d* +>=0.999 +PASS"):
        report.require()
    assert (bool(report), report.first_divergence.name) == (False, "scaled")
    assert frozen(file) == {"neck": 0.999, "valid": 0.999, "boxes": 0.9}
    entries = report.to_dict()["entries"]
    assert [entry["passed"] for entry in entries] == [None, True, True, True, False, False]
    assert (entries[0]["value"], entries[-1]["value"]) == (0.5, "nan")
    saved = report.save(tmp_path / "report.json")
    validate(json.loads(saved.read_text(), parse_constant=pytest.fail), parity_cli.schema("report"))
    assert parity_cli.report(saved, html=tmp_path / "page.html").verdict == "FAIL"


def test_a_value_is_not_held_to_the_gate_of_another_metric():
    with pytest.raises(UsageError, match="max_abs"):
        CompareReport().add_value("x", -1.0, "pcc", MAX_ABS)


def test_the_options_of_a_call_cannot_weaken_a_frozen_gate(tmp_path):
    registry = GateRegistry(tmp_path / "gates.json", {"a": (1, "min", "topk_overlap")}, write=True)
    assert CompareReport(gates=registry).add("a", RAMP, RAMP).passed

    with pytest.raises(GateLoosenedError, match="top_k=8"):
        CompareReport(gates=registry).add("a", RAMP, -RAMP, top_k=8)


@pytest.mark.parametrize(
    ("values", "atol", "verdict"),
    [
        (-RAMP, 1e9, "FAIL"),
        (2 * RAMP, 1e9, "FAIL"),
        (RAMP + 0.01, 0.02, "PASS"),
        (RAMP + 0.01, 0.005, "FAIL"),
    ],
)
def test_a_flag_adds_to_a_frozen_gate_and_cannot_replace_it(tmp_path, values, atol, verdict):
    GateRegistry(tmp_path / "gates.json", {"a": 0.999}, write=True).require("a", 1.0)
    baseline = save_goldens(tmp_path / "baseline.npz", {"a": RAMP})
    candidate = save_goldens(tmp_path / "candidate.npz", {"a": values})

    report = parity_cli.compare_tensors(
        baseline, candidate, gates=tmp_path / "gates.json", atol=atol
    )

    assert report.verdict == verdict
