"""Every released command, flag, name and argument still works. More may be added."""

import json
from pathlib import Path

import pytest

from tests.released import surface

HERE = Path(__file__).parent
COMMANDS = json.loads((HERE / "commands.json").read_text())
NAMES = json.loads((HERE / "names.json").read_text())


@pytest.fixture(scope="module")
def commands():
    return surface.commands()


@pytest.mark.parametrize("words", COMMANDS)
def test_a_command_takes_its_released_arguments_and_flags(commands, words):
    then, now = COMMANDS[words], commands[words]
    assert len(now["arguments"]) >= len(then["arguments"])
    for old, new in zip(then["arguments"], now["arguments"], strict=False):
        assert new["many"] >= old["many"] and new["required"] <= old["required"]
    assert not any(new["required"] for new in now["arguments"][len(then["arguments"]) :])
    assert set(then["flags"]) <= set(now["flags"])
    for flag, new in now["flags"].items():
        old = then["flags"].get(flag, new | {"required": False})
        assert new["many"] >= old["many"] and new["required"] <= old["required"], flag
        if isinstance(old["takes"], list):
            assert set(old["takes"]) <= set(new["takes"]), flag
        else:
            assert new["takes"] == old["takes"], flag


def assert_takes_the_same_calls(then, now, what):
    by_name = {parameter[0]: parameter for parameter in now}
    kinds = {parameter[1] for parameter in now}
    for position, (name, kind, *default) in enumerate(then):
        if kind.startswith("VAR_"):
            assert kind in kinds, f"{what} lost *{name}"
        elif name in by_name or kind != "KEYWORD_ONLY" or "VAR_KEYWORD" not in kinds:
            assert name in by_name, f"{what} lost {name}"
            assert not default or by_name[name][2:] == default, f"{what}: the default of {name}"
            assert kind == "KEYWORD_ONLY" or now[position][:2] == [name, kind], f"{what}: {name}"
    known = {parameter[0] for parameter in then}
    for name, kind, *default in now:
        assert name in known or default or kind.startswith("VAR_"), f"{what} now needs {name}"


@pytest.mark.parametrize("name", NAMES)
def test_a_python_name_keeps_its_arguments_and_attributes(name):
    then, now = NAMES[name], surface.describe(*name.split(":"))
    if "signature" in then:
        assert_takes_the_same_calls(then["signature"], now["signature"], name)
    for method, signature in then.get("methods", {}).items():
        assert_takes_the_same_calls(signature, now["methods"][method], f"{name}.{method}")
    for part in ("bases", "attributes"):
        assert set(then.get(part, ())) <= set(now.get(part, ()))
    assert then.get("values", {}).items() <= now.get("values", {}).items()


@pytest.mark.parametrize("module", ["parity_cli", "parity_cli.testing", "parity_cli.capture"])
def test_a_star_import_gives_every_released_name(module):
    released = {name.split(":")[1] for name in NAMES if name.startswith(f"{module}:")}
    assert released and released <= set(__import__(module, fromlist=["__all__"]).__all__)


def test_a_usage_error_exits_with_2(parity, tmp_path):
    assert parity("compare", tmp_path / "absent", tmp_path).code == 2
    assert parity("compare", "--no-such-flag").code == 2
