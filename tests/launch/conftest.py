import pytest

import parity_cli
from benchmarks.faults.forking import forked_commands
from tests.launch.commands import LOOP


@pytest.fixture
def forked():
    with forked_commands():
        yield


@pytest.fixture(scope="session")
def benches(tmp_path_factory):
    return tmp_path_factory.mktemp("benches")


@pytest.fixture
def trial(forked, benches):
    """`parity run` on two sets of the loop's switches. Tests share a baseline and its controls."""

    def run(baseline, candidate, **options):
        options = {"max_steps": 3, "reuse": True, "out": benches / f"of {baseline}"} | options
        return parity_cli.run(f"{LOOP} {baseline}", f"{LOOP} {candidate}", policy={}, **options)

    return run
