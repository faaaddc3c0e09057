import pytest

from tests.logprobs.engines import Rollout, tiny_model


@pytest.fixture(scope="package")
def rollout():
    return Rollout(tiny_model(), sequences=16, length=48)
