"""Every registered check meets the same situations, as far as its spec says that they apply."""

import math

import pytest

import parity_cli
from parity_cli.checks.registry import CHECKS
from parity_cli.cli.flags import JUDGING, RELATION
from parity_cli.terms.options import flag_of
from tests.contract.samples import SAMPLES, Run, killed, loaded, saved


def each_check(*flags):
    names = [name for name, spec in CHECKS.items() if all(map(spec.honours, flags))]
    return pytest.mark.parametrize("check", names)


@pytest.fixture
def sides(tmp_path):
    folders = tmp_path / "a", tmp_path / "b"
    for folder in folders:
        folder.mkdir()
    return folders


@pytest.fixture
def compare(check, sides):
    def run(baseline=None, candidate=None, **options):
        for folder, content in zip(sides, (baseline, candidate), strict=True):
            if content is not None:
                SAMPLES[check].write(folder, content)
        chosen = {"policy": {}, **SAMPLES[check].options, **options}
        return getattr(parity_cli, f"compare_{check}")(*sides, **chosen)

    return run


def codes(report):
    return {finding.code for finding in report.findings}


@each_check()
def test_equal_runs_pass_and_a_fault_fails(compare):
    assert compare(Run(), Run()).verdict == "PASS"
    assert compare(Run(), Run(scale=2)).verdict == "FAIL"


@each_check("rename", "steps")
def test_a_fault_is_placed_at_its_step(compare):
    assert compare(Run(), Run(changed={5: 9.0})).first_divergence.step == 5
    assert compare(steps=":4").verdict == "PASS"
    assert compare(steps=":5").verdict == "FAIL"


@each_check()
def test_nothing_on_both_sides_is_blocked(compare):
    assert compare().verdict == "BLOCKED"


@each_check()
@pytest.mark.parametrize("runs", [(Run(), None), (None, Run())])
def test_evidence_on_one_side_is_blocked(compare, check, sides, runs):
    assert compare(*runs).verdict == "BLOCKED"
    assert parity_cli.compare(*sides, **SAMPLES[check].options).verdict == "BLOCKED"


@each_check()
def test_a_run_that_was_cut_short_does_not_pass(compare):
    assert compare(Run(), Run(steps=range(1, 4))).verdict != "PASS"


@each_check()
def test_files_that_were_cut_on_both_sides_do_not_pass(compare, sides):
    compare(Run(), Run())
    for file in (file for side in sides for file in side.rglob("*.*")):
        file.write_bytes(file.read_bytes()[:-5])
    assert compare().verdict == "BLOCKED"


@each_check()
def test_nan_does_not_pass_under_any_tolerance(compare):
    nans = dict.fromkeys(range(3, 9), math.nan)
    assert compare(Run(), Run(changed=nans), rtol=1e9).verdict != "PASS"


@each_check()
def test_a_killed_recording_does_not_pass(compare, sides):
    killed(sides[1])
    assert "incomplete" in codes(compare(Run(), Run()))


@each_check("step_offset", "rename")
def test_an_offset_moves_the_candidate(compare):
    assert compare(Run(), Run(numbered=10), step_offset=-10).verdict == "PASS"
    assert compare().verdict != "PASS"
    assert compare(step_offset=-9).verdict != "PASS"


@each_check("resume", "steps")
@pytest.mark.parametrize(("first", "passes"), [(4, True), (5, False)])
def test_a_resume_owes_every_step_after_its_checkpoint(compare, check, sides, first, passes):
    saved(sides[0], 3)
    loaded(sides[1], 3)
    budget = {"policy": {"performance": {"max_step_time_ratio": 2.0}}}
    report = compare(Run(), Run(steps=range(first, 9)), resume=True, **budget)
    assert report.passed == passes


@each_check("rename")
def test_a_rename_pairs_names_and_hides_no_fault(compare, check):
    rename = f"^beta={SAMPLES[check].name.partition('/')[0]}"
    assert compare(Run(), Run(name="beta")).verdict != "PASS"
    assert compare(rename=rename).verdict == "PASS"
    assert compare(Run(), Run(name="beta", scale=2), rename=rename).verdict == "FAIL"


@each_check("allow_cast")
def test_allow_cast_judges_the_values(compare):
    assert compare(Run(), Run(dtype="float64")).verdict == "FAIL"
    report = compare(allow_cast=True, atol=1e-9)
    assert report.passed or codes(report) == {"hash_not_comparable"}
    assert not compare(Run(), Run(dtype="float64", scale=2), allow_cast=True, atol=1e-9).passed


def under(*rules):
    return {"policy": {"rules": list(rules)}}


LOOSE = {"match": "*", "rtol": 0.5}


@each_check("rtol")
def test_a_mistyped_rule_does_not_leave_its_name_to_a_looser_one(compare, check):
    name = SAMPLES[check].name
    assert compare(Run(), Run(scale=1.25), **under(LOOSE)).verdict == "PASS"
    assert compare(**under({"match": name}, LOOSE)).verdict == "FAIL"
    assert codes(compare(**under({"match": name[:-1]}, LOOSE))) == {"unused_rule"}
    assert codes(compare(**under(LOOSE, {"match": name}))) == {"unused_rule"}


@each_check("rtol")
def test_an_unused_rule_that_would_have_passed_is_a_note(compare, check):
    typo = SAMPLES[check].name[:-1]
    report = compare(Run(), Run(scale=1.25), **under({"match": typo, "rtol": 0.4}, LOOSE))
    assert report.passed
    assert any(typo in note for note in report.notes)


@each_check("rtol")
def test_a_shared_policy_may_hold_rules_for_other_evidence(compare, check):
    others = [{"match": "x.y", "check": name} for name in ("curves", "ops") if name != check]
    others.append({"match": "lm_head.*" if check == "curves" else "grad_norm"})
    assert compare(Run(), Run(scale=1.25), **under(*others, LOOSE)).verdict == "PASS"


@each_check("rtol")
def test_a_bound_is_evaluated_or_blocks(compare, check):
    rule = {"match": SAMPLES[check].name, "max_abs": 1e9, "cosine": 0.99999999}
    assert compare(Run(), Run(scale=1.25), **under(rule)).verdict != "PASS"


@each_check()
@pytest.mark.parametrize("demand", ["metric", "run", "only", "gates", "require_inputs"])
def test_a_demand_that_is_not_met_does_not_pass(compare, check, tmp_path, demand):
    gates = tmp_path / "gates.json"
    gates.write_text('{"gates": {"gamma": {"threshold": 0.9}}}')
    other = "ops" if check == "probes" else "probes"
    value = {"only": f"{check},{other}", "gates": gates, "require_inputs": True}.get(
        demand, "gamma"
    )
    try:
        passed = compare(Run(), Run(), **{demand: value}).passed
    except parity_cli.UsageError:
        passed = False
    assert passed == ((check, demand) == ("batches", "require_inputs"))


@each_check()
def test_help_shows_the_flags_that_bear_and_others_get_a_note(parity, compare, check):
    shown = parity(f"compare-{check}", "--help").out.split()
    for flag in (*RELATION, *JUDGING):
        assert flag_of(flag.name) in shown or not CHECKS[check].honours(flag.name)
    idle = "allow_structure" if check != "ops" else "equal_nan"
    assert flag_of(idle) not in shown
    report = compare(Run(), Run(), **{idle: True})
    assert report.passed
    assert report.notes == [f"{flag_of(idle)} has no bearing on compare-{check}"]
