"""Bytes become text, and text becomes JSON values, without two of them becoming one."""

import json
import math
from typing import Any

import pytest

import parity_cli
from parity_cli.model.strict_json import dumps
from parity_cli.readers.json_text import parse_json, read_rows
from parity_cli.readers.stores.local import MemoryLocation
from parity_cli.readers.text import decode, read_text, utf8_blocks

TEXT = "größe: “1 µs” – €5\nloss: 0.5\n"
WIDE = [f"utf-{bits}-{order}" for bits in (16, 32) for order in ("le", "be")]


def file_of(content):
    return MemoryLocation("file", content)


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "cp1252"), *((mark, name) for mark in ("", "\ufeff") for name in ("utf-8", *WIDE))],
)
def test_every_usual_encoding_gives_the_same_text(mark, encoding):
    file = file_of((mark + TEXT).encode(encoding))
    assert read_text(file) == TEXT
    assert decode(b"".join(utf8_blocks(file, size=5))) == TEXT
    assert next(utf8_blocks(file_of(mark.encode(encoding)))) == b""


def test_a_stray_byte_does_not_garble_other_lines():
    assert decode("█ é\n".encode() + b"caf\xe9\n" + "█\n".encode()) == "█ é\ncafé\n█\n"


def test_different_bytes_are_different_text():
    assert len({decode(b"a%cb" % byte) for byte in range(256)}) == 256
    units = [chr(unit) for unit in (0xD800, 0xD801, 0xDC00, 0xFFFD)] + ["\\ud800", "í\xa0€"]
    for encoding in ("utf-16", "utf-32"):
        for unit in units:
            assert read_text(file_of(f"x{unit}y".encode(encoding, "surrogatepass"))) == f"x{unit}y"
    cut = "xy".encode("utf-16")
    assert len({read_text(file_of(cut + tail)) for tail in (b"", b"a", b"b")}) == 3


def test_configs_that_differ_in_a_malformed_character_fail_in_every_format(parity, tmp_path):
    for side, unit in (("a", "\ud800"), ("b", "\ud801")):
        text = f'{{"act": "x{unit}y"}}'
        (tmp_path / f"{side}.json").write_bytes(text.encode("utf-16", "surrogatepass"))
    reports = [w for f in ("json", "junit", "markdown", "html") for w in (f"--{f}", tmp_path / f)]
    assert parity("compare-configs", tmp_path / "a.json", tmp_path / "b.json", *reports).code == 1
    assert parity_cli.report(tmp_path / "json").findings[0].name == "act"


VALUES = [2**63, 2**64, 2**64 + 1, -(2**63) - 1, 10**30, 0.00012345678901234567, -0.0, "\ud800"]


@pytest.mark.parametrize("value", [*VALUES, math.nan, math.inf, -math.inf], ids=ascii)
def test_json_values_are_read_exactly(value):
    assert repr(parse_json(json.dumps(value), "file")) == repr(value)
    rows, problems = [{"x": 1}, {"x": value}, {"x": 2}], []
    file = file_of("".join(json.dumps(row) + "\n" for row in rows).encode("utf-8-sig"))
    ((numbers, found),) = read_rows(file, dict[str, Any], problems)
    assert (list(numbers), repr(found), problems) == ([1, 2, 3], repr(rows), [])


@pytest.mark.parametrize("line", [b"[1]", b'{"x": 1}, {"x": 2}', b'{"x": 1},', b'{"x": '])
def test_a_line_that_is_not_one_table_is_damage(line):
    problems = []
    ((numbers, _),) = read_rows(file_of(b"{}\n%b\n{}\n" % line), dict[str, Any], problems)
    assert (list(numbers), [problem.line for problem in problems]) == ([1, 3], [2])


@pytest.mark.parametrize("value", VALUES, ids=ascii)
def test_json_values_are_written_exactly_and_nan_is_never_null(value):
    written = json.loads(dumps([value, math.nan, math.inf, -math.inf]))
    assert repr(written) == repr([value, "nan", "inf", "-inf"])
