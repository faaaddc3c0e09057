"""`parity gates check`."""

import json
import tomllib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parity_cli.checks.loosening import compare_policies
from parity_cli.checks.loosening.keys import IS_LOOSER, flattened
from parity_cli.checks.loosening.limits import is_about_limits
from parity_cli.terms.loading import parse_policy
from parity_cli.terms.policy import Policy
from parity_cli.terms.rules import Rule
from parity_cli.testing import compare_values


def loosened(old, new):
    policies = (parse_policy(tomllib.loads(text.replace("; ", "\n")), "") for text in (old, new))
    return [found.name for found in compare_policies(*policies).findings]


def rules(*bodies):
    return f"rules = [{', '.join('{match = ' + body + '}' for body in bodies)}]"


LOSS = "[acceptance.same_topology]; loss_max_abs = 1e-3"
WEIGHTS = "[acceptance.parameters]; max_abs = 1e-3; relative_l2 = 1e-3"
STEPS = rules('"*", atol = 1')
# Each row: a policy, and one that is strictly looser.
LOOSER = [
    ('required = ["curves", "ops"]', 'required = ["ops"]'),
    ('ignore = ["a.b*"]', 'ignore = ["a.*"]'),
    ("", 'ignore = ["a"]'),
    ("", LOSS),
    (LOSS, LOSS.replace("1e-3", "2e-3")),
    (LOSS + "; loss_max_rel = 1e-3", LOSS),
    (LOSS + "; loss_max_rel = 1e-3", LOSS + '; loss_max_rel = 1e-3; combination = "any"'),
    ("", "[acceptance.cross_topology]; norm_max_rel = 1e-3"),
    (WEIGHTS, WEIGHTS + '; combination = "any"'),
    (WEIGHTS, WEIGHTS + "; cross_topology.max_abs = 1"),
    (WEIGHTS, WEIGHTS + "; summary.l2_norm_relative = 1"),
    (WEIGHTS + "; summary.l2_norm_max_abs = 1", WEIGHTS),
    ("", rules('"a", rtol = 1e-9')),
    (rules('"a", atol = 1'), rules('"a", atol = 1, rtol = 1')),
    (rules('"a", atol = 1, rel_l2 = 1'), rules('"a", atol = 1')),
    (rules('"a", atol = 1'), rules('"a*", atol = 1')),
    (rules('"a", atol = 1, check = "ops"'), rules('"a", atol = 1')),
    (rules('"a", atol = 1', '"*", atol = 2'), rules('"*", atol = 2', '"a", atol = 1')),
    (rules('"a"', '"*", atol = 2'), rules('"*", atol = 2')),
    (rules('"a"') + "; " + WEIGHTS, WEIGHTS),
    (rules('"a", pcc = 0.99'), rules('"a", pcc = 0.9')),
    (rules('"a", pcc = 0.99'), rules('"a", pcc = 0.99, pcc_guard = false')),
    ("", rules('"a", allow_cast = true')),
    (rules('"a", equal_nan = false') + "; tensors.equal_nan = true", "tensors.equal_nan = true"),
    ("", 'renames = [{pattern = "a", to = "b"}]'),
    ("", 'transforms = [{match = "a", trim = 1}]'),
    ('configs.invariants = ["a"]', ""),
    ("", 'configs.ignore = ["a"]'),
    ("configs.default_ignores = false", ""),
    ('curves.metrics = ["a", "b"]', 'curves.metrics = ["a"]'),
    ("", "curves.warmup_steps = 0"),
    ("curves.window = 2", "curves.window = 4"),
    ("curves.bias_max_rel = 1", "curves.bias_max_rel = 2"),
    (STEPS + "; curves.final_max_abs = 1", STEPS),
    ("", 'tensors.preset = "dtype"'),
    *(("", f"tensors.{key} = true") for key in ("allow_cast", "equal_nan")),
    *(("", f"ops.{key} = true") for key in ("allow_structure", "ignore_views", "trust_hashes")),
    ("", "ops.ranks = [0]"),
    ("ops.ranks = [0, 1]", "ops.ranks = [0]"),
    ("", "performance.warmup_steps = 2"),
    ("performance.max_memory_ratio = 1.1", ""),
    ("performance.max_step_time_ratio = 1.1", "performance.max_step_time_ratio = 1.2"),
    ("performance.min_throughput_ratio = 0.9", "performance.min_throughput_ratio = 0.8"),
    ("noise.multiplier = 2", "noise.multiplier = 3"),
    ("noise.floor = 0", ""),
]


@pytest.mark.parametrize(("strict", "loose"), LOOSER)
def test_a_loosening_fails_and_its_reverse_passes(strict, loose):
    assert loosened(strict, loose) != []
    assert loosened(loose, loose) == []
    assert loosened(loose, strict) == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (rules('"a", pcc = 0.99'), rules('"a", pcc = 0.99, max_abs = 9')),  # lifts the guard
        (rules('"a", topk_overlap = 1'), rules('"a", topk_overlap = 1, top_k = 9')),
        (rules('"*", rtol = 1'), rules('"lr", rtol = 0.5', '"*", rtol = 1')),
        ("", 'curves.metrics = ["accuracy"]'),
        ("curves.window = 3", "curves.window = 2"),
        ("curves.final_max_abs = 1", "curves.final_max_abs = 1; curves.final_window = 9"),
        ('tensors.preset = "dtype"; ' + WEIGHTS, WEIGHTS),
        ("", "noise.multiplier = 2"),
        ("", "curves.bias_max_abs = 1"),  # single steps were exact
    ],
)
def test_a_change_that_is_only_partly_stricter_fails(old, new):
    assert loosened(old, new) != []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (rules('"a.*", atol = 1', '"b.*", atol = 2'), rules('"b.*", atol = 2', '"a.*", atol = 1')),
        (WEIGHTS, "[acceptance.parameters]; atol = 1e-3; rtol = 1e-3"),
        ("", "ops.context = 9"),
    ],
)
def test_another_spelling_of_the_same_limits_passes(old, new):
    assert loosened(old, new) == loosened(new, old) == []


def test_every_key_is_judged_and_a_future_one_may_not_change():
    assert [
        key for key in flattened(Policy()) if key not in IS_LOOSER and not is_about_limits(key)
    ] == []

    class FutureRule(Rule, frozen=True):
        slack: int = 0

    class FuturePolicy(Policy, frozen=True):
        slack: int = 0

    old = FuturePolicy(rules=(FutureRule("a"),))
    new = FuturePolicy(rules=(FutureRule("a", slack=1),), slack=-1)
    assert {found.name for found in compare_policies(old, new).findings} == {"rule 'a'", "slack"}


LIMITS = [{}, {"atol": 0.2}, {"atol": 2}, {"rtol": 0.1}, {"rel_l2": 0.1}, {"pcc": 0.9}]
RULES = st.builds(
    lambda match, limit: {"match": match, **limit},
    st.sampled_from(["*", "a*", "*b", "ab", "a?"]),
    st.sampled_from([*LIMITS, {"allow_cast": True}]),
)
RAMP = np.arange(1.0, 9.0)
ERRORS = [RAMP + 0.1, RAMP * 1.05, RAMP + 1, RAMP.astype(np.float32)]


def passing(policy):
    names = ["aa", "ab", "abb", "b", "c"]
    reports = (
        compare_values(dict.fromkeys(names, RAMP), dict.fromkeys(names, wrong), policy=policy)
        for wrong in ERRORS
    )
    rows = ((n, row) for n, report in enumerate(reports) for row in report.checks[0].tensors)
    return {(n, row.name) for n, row in rows if row.verdict == "PASS"}


@settings(max_examples=120)
@given(st.lists(RULES, min_size=1, max_size=4), st.data())
def test_rules_that_pass_the_check_pass_no_more_tensors(old, data):
    shuffled = data.draw(st.permutations([*old, data.draw(RULES)]))
    policies = [parse_policy({"rules": found}, "") for found in (old, shuffled[: len(old)])]
    if not compare_policies(*policies).findings:
        assert passing(policies[1]) <= passing(policies[0])


@pytest.mark.parametrize(
    ("new", "code"),
    [
        ({"x": {"threshold": 0.99}}, 0),
        ({"x": {"threshold": 0.999}, "y": {"threshold": 0.1}}, 0),
        ({"x": {"threshold": 0.98}}, 1),
        ({"x": {"threshold": 0.99, "metric": "cosine"}}, 1),
        ({"x": {"threshold": 0.99, "pcc_guard": False}}, 1),
        ({"x": {"threshold": 0.99}, "x#2": {"threshold": 0.5}}, 1),
        ({}, 1),
        ({"x": {"threshold": "high"}}, 2),
    ],
)
def test_the_command_checks_gate_files(parity, tmp_path, new, code):
    for name, gates in (("old", {"x": {"threshold": 0.99}}), ("new", new)):
        (tmp_path / name).write_text(json.dumps({"version": 1, "gates": gates}))
    assert parity("gates", "check", tmp_path / "old", tmp_path / "new").code == code


def test_the_command_checks_policies_across_formats_but_not_against_gates(parity, tmp_path):
    files = {"a.toml": 'ignore = ["x"]', "b.yaml": "ignore: [x, y]", "g": '{"gates": {}}', "e": ""}
    old, new, gates, empty = (tmp_path / name for name in files)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    [found] = parity("gates", "check", old, new, "--json", "-").json["checks"][0]["findings"]
    assert found["message"] == 'ignore: was ["x"], and is now ["x", "y"]'
    assert [parity("gates", "check", new, other).code for other in (old, gates)] == [0, 2]
    assert "nothing was loosened" in parity("gates", "check", new, old).out
    assert parity("gates", "check", empty, old).code == 2
    assert parity("gates", "check", gates, gates).code == 3


def strict_and_loose(strict, loose):
    return f'"{strict}", rel_l2 = 1e-9', f'"{loose}", rel_l2 = 1'


@pytest.mark.parametrize(
    ("strict", "loose", "more"),
    [
        ("head.*", "update/*", ""),
        ("update/head.bias", "head.*", ""),
        ("loss", "lm loss", ""),
        ("loss", "train/*", ""),
        ("grad_norm_pre_clip", "grad_norm", ""),
        ("a", "b", '; renames = [{pattern = "a", to = "b"}]'),
    ],
)
def test_the_order_of_two_rules_counts_where_one_thing_has_both_names(strict, loose, more):
    first, second = strict_and_loose(strict, loose)
    policy = rules(first, second) + more

    assert loosened(policy, rules(second, first) + more)
    assert loosened(policy, rules(second) + more)
    assert not loosened(policy, policy)


@pytest.mark.parametrize(
    "globs", [("a", "b"), ("*.bias", "*.weight"), ("update/*", "buffer/*"), ("loss", "grad_norm")]
)
def test_rules_for_different_things_may_change_places(globs):
    first, second = (f'{rule}, check = "probes"' for rule in strict_and_loose(*globs))

    assert not loosened(rules(first, second), rules(second, first))


def test_a_rule_for_tensors_is_not_taken_for_one_on_the_loss():
    loss = '"loss", rtol = 1e-5'

    assert not loosened(rules('"*.bias", rel_l2 = 1e-3', loss), rules(loss))


def test_a_state_that_loses_its_rule_falls_to_that_of_its_parameter():
    state, parameter = strict_and_loose("*.exp_avg", "*.weight")

    assert loosened(rules(parameter, state), rules(parameter))
    assert not loosened(rules(parameter, state), rules(state, parameter))


def test_a_glob_on_names_does_not_cover_a_stage_that_it_happens_to_match():
    assert loosened('ignore = ["up*"]', 'ignore = ["update/*"]') == ["ignore"]
    assert not loosened('ignore = ["*.bias"]', 'ignore = ["update/*.bias"]')
