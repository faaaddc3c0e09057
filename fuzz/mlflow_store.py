"""MLflow's SQLite store."""

import tempfile
from pathlib import Path

from tests.formats.reading import read
from tests.formats.test_other_sources import POINTS, store


def seeds():
    with tempfile.TemporaryDirectory() as folder:
        return [store(Path(folder, "mlflow.db"), [("a", "active", POINTS)]).read_bytes()]


def parse(data):
    read(data)
