import logging

import pytest


@pytest.fixture(autouse=True)
def no_hidden_fault(caplog, request):
    """Diagnosis swallows its own faults to protect the verdict. Here they must show."""
    caplog.set_level(logging.DEBUG, "parity_cli.diagnose")
    yield
    faults = [record.exc_info for record in caplog.get_records("call") if record.exc_info]
    if faults and "breaks" not in request.node.name:
        raise faults[0][1]
