import os

import pytest
from hypothesis import HealthCheck, settings

# Several test processes share few cores, and nothing may leave the machine.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# A fault in diagnosis is raised, here and in every process that a test starts.
os.environ["PARITY_DEBUG"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def parity(capsys):
    """Run a command line in this process: `parity("compare", a, b).code`."""
    from parity_cli.cli.main import run
    from tests.command import Run

    def invoke(*arguments):
        capsys.readouterr()
        code = run([str(argument) for argument in arguments])
        return Run(code, *capsys.readouterr())

    return invoke
