import shutil

import pytest

from parity_cli import compare_matrix
from parity_cli.readers.stores.local import LocalLocation
from tests.cases.evidence import layout, write_case, write_event, write_json

MANIFEST = """\
model: {name: tiny}
matrix: {steps: 3}
acceptance:
  cross_topology: {loss_max_abs: 25e-2}
"""


def case(name, tier="same_topology", kind="topology", **metadata):
    return {"name": name, "kind": kind, "metadata": {"acceptance": tier, **metadata}}


def launch(name, status="PASS", **fields):
    return {"case": name, "status": status, "returncodes": [0]} | fields


@pytest.fixture
def output(tmp_path):
    resumed = case("resumed", kind="resume", resume="same_topology")
    cases = [case("baseline"), case("rerun"), case("tp2", "cross_topology"), resumed]
    write_json(tmp_path / "cases/resolved_cases.json", cases)
    write_json(tmp_path / "comparison.json", {"cases": [launch(item["name"]) for item in cases]})
    (tmp_path / "manifest.resolved.yaml").write_text(MANIFEST)
    layouts = [{"model.w": layout()}] * 2
    write_event(write_case(tmp_path / "cases/baseline"), "before_save_step_1", layouts)
    write_event(write_case(tmp_path / "cases/resumed", (2, 3)), "after_load_step_1", layouts)
    write_case(tmp_path / "cases/rerun")
    write_case(tmp_path / "cases/tp2", loss=2.25)
    return tmp_path


def not_passing(report):
    verdicts = {found.name: found.report.verdict for found in report.cases}
    return report.verdict, {
        name: verdict for name, verdict in verdicts.items() if verdict != "PASS"
    }


def test_each_case_is_judged_by_its_tier_of_the_manifest(output, parity):
    run = parity("compare-matrix", output)
    assert run.code == 0
    assert all(word in run.out for word in ("rerun", "tp2", "resumed", "curves", "checkpoints"))

    write_case(output / "cases/rerun", loss=2.25)
    report = compare_matrix(output)
    assert not_passing(report) == ("FAIL", {"rerun": "FAIL"})
    assert (report.findings[0].step, report.findings[0].name) == (1, "loss")


def test_a_policy_replaces_the_manifest(output):
    assert not_passing(compare_matrix(output, policy={})) == ("FAIL", {"tp2": "FAIL"})


@pytest.mark.parametrize(
    ("kind", "verdict"), [("same_topology", "FAIL"), ("cross_topology", "PASS")]
)
def test_the_resume_kind_decides_how_strict_layouts_are(output, kind, verdict):
    write_json(output / "cases/resolved_cases.json", [case("resumed", kind="resume", resume=kind)])
    write_event(output / "cases/resumed", "after_load_step_1", [{"model.w": layout(ranks=4)}] * 4)
    assert compare_matrix(output).verdict == verdict


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (launch("tp2", "FAIL", returncodes=[0, 1]), ("FAIL", {"tp2": "FAIL"})),
        (launch("tp2", returncodes=[-9]), ("FAIL", {"tp2": "FAIL"})),
        (
            {"case": "tp2", "status": "BLOCKED", "reason": "timeout"},
            ("BLOCKED", {"tp2": "BLOCKED"}),
        ),
        ({"case": "tp2"}, ("BLOCKED", {"tp2": "BLOCKED"})),
        (launch("baseline", "FAIL"), ("FAIL", dict.fromkeys(["rerun", "tp2", "resumed"], "FAIL"))),
        (launch("unlisted", "FAIL"), ("FAIL", {})),
    ],
)
def test_launches_count_where_they_are_recorded(output, record, expected):
    name = record["case"] if isinstance(record["case"], str) else record["case"]["name"]
    others = [launch(other) for other in ("baseline", "rerun", "tp2", "resumed") if other != name]
    write_json(output / "comparison.json", {"status": "PASS", "cases": [record, *others]})
    assert not_passing(compare_matrix(output)) == expected


@pytest.mark.parametrize(
    ("lost", "verdict"),
    [
        ("cases/tp2", "BLOCKED"),
        ("cases/baseline", "BLOCKED"),
        ("cases/*/trainer_config.resolved.json", "BLOCKED"),
        ("cases/*/checkpoint", "BLOCKED"),
        ("cases/resolved_cases.json", "BLOCKED"),
        ("comparison.json", "PASS"),
    ],
)
def test_lost_evidence_is_blocked_and_unrecorded_launches_are_listed(output, lost, verdict):
    for path in output.glob(lost):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    report = compare_matrix(output)

    assert report.verdict == verdict
    assert ("launches" in [item.name for item in report.not_checked]) == (verdict == "PASS")


@pytest.mark.parametrize("cases", [[], [case("baseline")], [case("../cases/rerun")], {}])
def test_a_list_without_usable_cases_is_blocked(output, cases):
    write_json(output / "cases/resolved_cases.json", cases)
    assert compare_matrix(output).verdict == "BLOCKED"


def test_the_baseline_is_read_once(output, monkeypatch):
    opened = []
    original = LocalLocation.open
    monkeypatch.setattr(
        LocalLocation, "open", lambda file: opened.append(str(file)) or original(file)
    )

    def baseline_reads(cases):
        opened.clear()
        write_json(output / "cases/resolved_cases.json", cases)
        compare_matrix(output)
        return sorted(name for name in opened if "/baseline/" in name)

    assert baseline_reads([case("rerun"), case("tp2")]) == baseline_reads([case("rerun")]) != []
