"""Damaged, partial and unusual trace files, and the options that choose what is compared."""

import gzip
import json
import subprocess
import sys
from collections import OrderedDict

import pytest
from torch import nn

from parity_cli import UsageError, compare, compare_ops, inspect
from tests.ops.models import Net, record_call, record_step


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return record_step(tmp_path_factory.mktemp("good"), steps=2)


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    return record_step(tmp_path_factory.mktemp("faulty"), Net(lambda x: x * -2), steps=2)


def lines_of(run):
    return (run / "ops/rank0.jsonl").read_text().splitlines(keepends=True)


def written(run, lines):
    (run / "ops").mkdir(parents=True)
    (run / "ops/rank0.jsonl").write_text("".join(lines))
    return run


def with_header(lines, **changes):
    return [json.dumps(json.loads(lines[0]) | changes) + "\n", *lines[1:]]


def without_digests(lines):
    return [
        line.replace('"digest":"', '"dropped":"') if i else line for i, line in enumerate(lines)
    ]


DAMAGE = {
    "no footer": (lambda lines: lines[:-1], "truncated"),
    "cut between lines": (lambda lines: lines[:60], "truncated"),
    "cut in a line": (lambda lines: [*lines[:60], lines[60][:40]], "damaged"),
    "a lost line": (lambda lines: lines[:60] + lines[61:], "damaged"),
    "a garbled line": (lambda lines: [*lines[:60], "\0\0\n", *lines[61:]], "damaged"),
    "a lost tail": (lambda lines: lines[:60] + lines[-1:], "damaged"),
    "joined twice": (lambda lines: lines + lines, "damaged"),
    "no header": (lambda lines: lines[1:], "damaged"),
    "empty": (lambda lines: [], "damaged"),
    "newer": (lambda lines: with_header(lines, version=2), "newer_version"),
    "another digest": (lambda lines: with_header(lines, digest="md5"), "incomparable"),
    "another world": (lambda lines: with_header(lines, world_size=2), "incomparable"),
    "no digests": (without_digests, "no_digests"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_on_either_side_is_blocked_and_never_a_difference(good, tmp_path, damage):
    change, code = DAMAGE[damage]
    damaged = written(tmp_path, change(lines_of(good)))

    for sides in ((good, damaged), (damaged, good)):
        report = compare(*sides)
        assert (report.verdict, [found.code for found in report.findings]) == ("BLOCKED", [code])


def test_what_precedes_the_damage_is_still_judged(good, faulty, tmp_path):
    report = compare_ops(good, written(tmp_path, lines_of(faulty)[:30]))

    assert [found.code for found in report.findings] == ["output_differs", "truncated"]
    assert inspect(tmp_path)["ops"][0]["complete"] is False


def test_empty_traces_are_blocked(tmp_path):
    run = record_call(tmp_path, lambda: None)

    assert [found.code for found in compare_ops(run, run).findings] == ["nothing_compared"]


def test_a_side_without_traces_is_blocked(good, tmp_path):
    assert compare_ops(good, tmp_path).verdict == compare(tmp_path, good).verdict == "BLOCKED"


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
    ],
)
def test_a_named_file_is_known_by_its_content(good, tmp_path, saved):
    file = tmp_path / "trace.txt"
    file.write_bytes(saved("".join(lines_of(good))))

    report = compare(good / "ops/rank0.jsonl", file)

    assert (report.verdict, [check.name for check in report.checks]) == ("PASS", ["ops"])


def test_steps_of_one_side_block_unless_others_are_chosen(good, tmp_path):
    shorter, later = (
        record_step(tmp_path / "short"),
        record_step(tmp_path / "late", steps=2, step=5),
    )

    assert [found.code for found in compare_ops(good, shorter).findings] == ["missing_steps"]
    assert compare_ops(good, shorter, steps=":1").verdict == "PASS"
    assert compare_ops(good, later).verdict == "BLOCKED"
    assert compare_ops(good, later, step_offset=-4).verdict == "PASS"


def test_ignored_operators_are_listed(good, tmp_path):
    candidate = record_step(tmp_path, Net(lambda x: x.t().t() * 2), steps=2)

    assert compare_ops(good, candidate).verdict == "FAIL"
    for options in ({"ignore": "aten::t"}, {"policy": {"ops": {"ignore_views": True}}}):
        result = compare_ops(good, candidate, **options).check("ops")
        assert (result.verdict, result.not_checked[0].reason) == ("PASS", "ignored")


def test_modules_are_renamed_as_tensors_are(tmp_path):
    for name in ("old", "new"):
        model = nn.Sequential(OrderedDict([(name, Net())]))
        record_step(tmp_path / name, model)

    sides = tmp_path / "old", tmp_path / "new"
    assert compare_ops(*sides).verdict == "FAIL"
    assert compare_ops(*sides, rename=r"^new\.=old.").verdict == "PASS"


def test_a_rule_for_no_operator_is_rejected(good):
    policy = {"rules": [{"match": "block.1/*", "check": "ops", "rtol": 1}]}

    with pytest.raises(UsageError, match="matches no paired operator"):
        compare_ops(good, good, policy=policy)


def test_comparing_imports_no_torch(good, faulty):
    script = (
        "import sys; from parity_cli.cli.main import run; "
        "code = run(sys.argv[1:]); sys.exit(9 if 'torch' in sys.modules else code)"
    )

    done = subprocess.run(
        [sys.executable, "-c", script, "compare-ops", good, faulty], capture_output=True
    )

    assert done.returncode == 1
    assert b"blocks.1/aten::mul.Tensor" in done.stdout
