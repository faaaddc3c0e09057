import pytest


@pytest.fixture(autouse=True)
def gates_are_writable(monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.delenv("PARITY_GATES_READONLY", raising=False)
