"""Damage to the evidence of a failing run never makes it pass."""

import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import parity_cli
from parity_cli.checks.registry import CHECKS
from tests.command import FIXTURES
from tests.contract.samples import SAMPLES, Run


def drop_file(file, draw):
    file.unlink()


def drop_folder(file, draw):
    shutil.rmtree(file.parent)
    file.parent.mkdir()


def cut(file, draw):
    content = file.read_bytes()
    file.write_bytes(content[: draw(st.integers(0, len(content) - 1))])


def _lines(file, draw):
    lines = file.read_bytes().splitlines(keepends=True)
    start = draw(st.integers(0, len(lines) - 1))
    return lines, start, draw(st.integers(start + 1, len(lines)))


def drop_lines(file, draw):
    lines, start, end = _lines(file, draw)
    file.write_bytes(b"".join(lines[:start] + lines[end:]))


def repeat_lines(file, draw):
    lines, start, end = _lines(file, draw)
    file.write_bytes(b"".join(lines + lines[start:end]))


def _rewrite(file, change):
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    file.write_text("".join(json.dumps(row) + "\n" for row in change(rows)))


def drop_step(file, draw):
    step = draw(st.integers(1, 8))
    if file.suffix == ".jsonl":
        _rewrite(file, lambda rows: [row for row in rows if row.get("step") != step])


def drop_column(file, draw):
    def without_one(rows):
        key = draw(st.sampled_from(sorted({key for row in rows for key in row})))
        return [{name: value for name, value in row.items() if name != key} for row in rows]

    if file.suffix == ".jsonl":
        _rewrite(file, without_one)


DAMAGE = [drop_file, drop_folder, cut, drop_lines, repeat_lines, drop_step, drop_column]


def damage(side, draw):
    file = draw(st.sampled_from(sorted(file for file in side.rglob("*") if file.is_file())))
    draw(st.sampled_from(DAMAGE))(file, draw)


@pytest.mark.parametrize("check", CHECKS)
@settings(max_examples=60)
@given(data=st.data())
def test_no_damage_hides_a_fault_of_one_check(tmp_path_factory, check, data):
    root, sample = tmp_path_factory.mktemp(check), SAMPLES[check]
    step = data.draw(st.integers(2, 8))
    faulty = Run(changed={step: 99.0}) if CHECKS[check].honours("rename") else Run(scale=99)
    for name, run in (("a", Run()), ("b", faulty)):
        (root / name).mkdir()
        sample.write(root / name, run)
    options = {"policy": {}, **sample.options}
    assert parity_cli.compare(root / "a", root / "b", **options).verdict == "FAIL"
    damage(root / data.draw(st.sampled_from("ab")), data.draw)
    assert not parity_cli.compare(root / "a", root / "b", **options).passed


@settings(max_examples=30)
@given(data=st.data())
def test_no_damage_hides_the_fault_of_a_recorded_run(tmp_path_factory, data):
    root = tmp_path_factory.mktemp("recorded")
    sides = [
        shutil.copytree(FIXTURES / "cases" / name, root / name) for name in ("baseline", "faulty")
    ]
    for side in sides:
        damage(side, data.draw)
    assert not parity_cli.compare(*sides, policy=FIXTURES / "policy.toml").passed
