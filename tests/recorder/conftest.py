import pytest


@pytest.fixture(scope="session")
def baseline(tmp_path_factory):
    """The example GPT, recorded in one process."""
    from tests.recorder.runs import record

    path = tmp_path_factory.mktemp("baseline")
    record(path)
    return path
