"""Every field of a released JSON report keeps its value. Fields and remarks may be added."""

import json
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from tests.command import ROOT

HERE = Path(__file__).parent
PINNED = sorted((HERE / "reports").glob("*.json"))
CORRECTIONS = tomllib.loads((HERE / "corrections.toml").read_text()).get("correction", [])
# A report may say more than it did. Its findings are exactly those that it had.
MAY_GROW = ("causes", "checks", "figures", "limits", "not_checked", "notes")


def changes(then, now, path=""):
    """Each (path, released value, present value) that differs."""
    if isinstance(then, dict) and isinstance(now, dict):
        for key, value in then.items():
            yield from changes(value, now.get(key, "<absent>"), f"{path}/{key}")
    elif isinstance(then, list) and isinstance(now, list):
        if len(now) > len(then) and path.endswith(MAY_GROW):
            now = [min(now, key=lambda new: len(list(changes(old, new)))) for old in then]
        if len(now) != len(then):
            yield path, then, now
            return
        for index, (old, new) in enumerate(zip(then, now, strict=True)):
            yield from changes(old, new, f"{path}/{index}")
    elif isinstance(then, float):  # the last digits depend on the processor
        if now != pytest.approx(then, rel=1e-6, abs=1e-12):
            yield path, then, now
    elif then != now:
        yield path, then, now


def is_corrected(name, path):
    return any(
        fnmatchcase(name, correction["reports"]) and fnmatchcase(path, correction["field"])
        for correction in CORRECTIONS
    )


@pytest.mark.parametrize("file", PINNED, ids=lambda file: file.stem)
def test_a_report_keeps_its_released_values(parity, monkeypatch, file):
    pinned = json.loads(file.read_text(encoding="utf-8"))
    monkeypatch.chdir(ROOT)
    run = parity(*pinned["arguments"].split(), "--json", "-")
    assert run.code == pinned["exit_code"], run.err
    changed = [
        f"{path}: {then!r} is now {now!r}"
        for path, then, now in changes(pinned["report"], run.json)
        if not is_corrected(file.stem, path)
    ]
    assert not changed, "\n".join(changed)


def test_a_lost_or_changed_value_is_seen_and_an_addition_is_not():
    then = {"notes": ["a"], "findings": [{"step": 3}], "gap": 0.5}
    assert not list(changes(then, then | {"notes": ["b", "a"], "new": 1}))
    for other in ({"notes": ["b", "c"]}, {"findings": [{}]}, {"findings": []}, {"gap": 0.501}):
        assert list(changes(then, then | other))
