"""The pytest plugin. Every test run loads it, so it imports nothing until a fixture is used."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from parity_cli.testing.update_flag import UPDATE_FLAG

if TYPE_CHECKING:
    from parity_cli.model.report import Report
    from parity_cli.testing.golden_check import GoldenCheck

_WRITTEN = "parity_golden_written"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("parity").addoption(
        UPDATE_FLAG,
        action="store_true",
        help="Write the files of the parity_golden fixture anew, from what the tests compute.",
    )


@pytest.fixture
def assert_parity() -> "Callable[..., Report]":
    """`assert_parity(baseline, candidate, rtol=…)` fails the test with parity's report."""
    from parity_cli.testing import comparisons

    return comparisons.assert_parity


@pytest.fixture
def parity_golden(request: pytest.FixtureRequest) -> "GoldenCheck":
    """`parity_golden(tensors, rtol=…)` compares with this test's golden, which must exist."""
    from parity_cli.testing.golden_check import GoldenCheck

    def on_update(path: Path) -> None:
        request.node.user_properties.append((_WRITTEN, str(path)))  # these leave xdist's workers

    classes = [node.name for node in request.node.listchain() if isinstance(node, pytest.Class)]
    test = ".".join([*classes, request.node.name])
    return GoldenCheck(
        request.path, test, on_update if request.config.getoption(UPDATE_FLAG) else None
    )


def pytest_terminal_summary(terminalreporter: Any) -> None:
    if not terminalreporter.config.getoption(UPDATE_FLAG):
        return
    reports = (report for group in terminalreporter.stats.values() for report in group)
    properties = (item for report in reports for item in getattr(report, "user_properties", ()))
    written = sorted({path for key, path in properties if key == _WRITTEN})
    terminalreporter.section(f"parity: goldens written, and so not checked: {len(written)}")
    for path in written:
        terminalreporter.write_line(path)
