"""A command imports only what it needs."""

import subprocess
import sys

import pytest

_LIST_IMPORTS = """
import sys
from parity_cli.cli.main import run
assert run(sys.argv[1:]) == 0
print(*sys.modules)
"""


@pytest.mark.parametrize(
    ("arguments", "unneeded"),
    [
        (["--help"], {"numpy", "parity_cli.api.runner"}),
        (["compare-configs", "a.json", "a.json"], {"numpy", "parity_cli.readers.curves"}),
        (["compare-curves", "a.csv", "a.csv"], {"sqlite3", "parity_cli.numerics.engine"}),
    ],
)
def test_slow_modules_stay_unimported(arguments, unneeded, tmp_path):
    (tmp_path / "a.json").write_text('{"lr": 1}')
    (tmp_path / "a.csv").write_text("step,loss\n1,2.0\n2,1.5\n")
    command = [sys.executable, "-c", _LIST_IMPORTS, *arguments]
    imported = subprocess.check_output(command, cwd=tmp_path, text=True).split()
    assert "parity_cli.cli.app" in imported
    assert unneeded.isdisjoint(imported)
