import re

import pytest

from parity_cli.capture.export.failures import _NEXT as EXPORT_FAILURES
from tests.command import ROOT
from tests.project.codes import Codes

PACKAGE = ROOT / "parity_cli"
# Expressions that cannot be traced, by file, and the codes that only they give.
VOUCHED_FOR = {
    ("failures.py", "kind"): set(EXPORT_FAILURES),
    ("check.py", "f'{field}_mismatch'"): {"shape_mismatch", "dtype_mismatch"},
    ("result.py", "code"): set(),  # a key of the tally, seen where it is passed
}


@pytest.fixture(scope="module")
def codes():
    # In these, a code is an exit code.
    files = sorted(PACKAGE.rglob("*.py"))
    return Codes(
        [file for file in files if file.parent.name != "cli" and file.name != "process.py"]
    )


def listed(text):
    """The codes in the first column of each table row that also explains them."""
    cells = re.findall(r"^\| (`[^|]+) \|(?: [^|]*\w[^|]* \|){2,}$", text, re.M)
    return [code for cell in cells for code in re.findall(r"`(\w+)`", cell)]


def test_every_code_can_be_traced_to_its_strings(codes):
    assert {key: at for key, at in codes.untraced.items() if key not in VOUCHED_FOR} == {}


def test_the_manual_lists_each_code_once_and_no_other(codes):
    causes = (ROOT / "docs/causes.md").read_text().partition("\n## Causes\n")[2]
    manual = listed((ROOT / "docs/findings.md").read_text()) + listed(causes)
    source = set(codes.found).union(*VOUCHED_FOR.values())

    assert {code: codes.found[code] for code in source - set(manual)} == {}, "not in the manual"
    assert sorted(manual) == sorted(source)


def test_codes_are_found_however_they_are_passed(tmp_path):
    (tmp_path / "new.py").write_text(
        """
STALE, TABLE = "constant", {"key": "table"}
class Record:
    name: str
    code: str = "field_default"
def fail(code, message): ...
def _wrapper(row, code="default"): return fail(code, "")
def choose(): return "returned"
fail("plain", ""), fail(STALE if x else choose(), ""), fail(TABLE.get(x, "fallback"), "")
Record("", "field"), _wrapper(0, "wrapped"), Error(code="keyword"), fail(f"no_{x}", "")
for title, code in (("", "looped"),): fail(code, "")
"""
    )

    codes = Codes([tmp_path / "new.py"])

    assert set(codes.found) == {
        *("plain", "constant", "returned", "table", "fallback", "field", "field_default"),
        *("wrapped", "default", "keyword", "looped"),
    }
    assert list(codes.untraced) == [("new.py", "f'no_{x}'")]
