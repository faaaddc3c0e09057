import os
import shutil
import sys
from pathlib import Path

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ["PARITY_DEBUG"] = "1"


@pytest.fixture(scope="session")
def pretrained():
    """`pretrained(repository, *globs)` is the folder of those files. It skips without the hub."""
    from huggingface_hub import snapshot_download

    def fetch(repository, *globs):
        patterns = list(globs) or ["*.json", "*.txt", "model.safetensors"]
        try:
            return Path(snapshot_download(repository, allow_patterns=patterns))
        except OSError as error:
            pytest.skip(f"{repository} cannot be fetched from the hub: {error}")

    return fetch


@pytest.fixture(scope="session")
def llama_cpp():
    """`llama_cpp("llama-quantize")` is the path of that program."""
    own = Path(sys.prefix) / "llama.cpp/bin"

    def find(program):
        found = shutil.which(program, path=own) or shutil.which(program)
        return found or pytest.skip(f"{program} is not installed: it needs micromamba")

    return find
