"""Reading curves from text and fixtures in tests."""

import math

from parity_cli.readers.curves import read_curves
from parity_cli.readers.stores.local import LocalLocation, MemoryLocation
from tests.command import FIXTURES

FORMATS = FIXTURES / "formats"
# Full float64 values, so that no column of them looks rounded.
LOSSES = [2 + math.sin(step) + 1 / step for step in range(1, 13)]


def read(source, **options):
    """From text, bytes or a path."""
    if isinstance(source, str):
        source = source.encode()
    if isinstance(source, bytes):
        return read_curves(MemoryLocation("input", source), **options)
    return read_curves(LocalLocation(source), **options)


def curve(found, role="loss"):
    return found.curves[found.roles.get(role, role)]


def points(found, role="loss"):
    chosen = curve(found, role)
    return dict(zip(chosen.steps.tolist(), chosen.values.tolist(), strict=True))


def resolution(found, role="loss"):
    precision = curve(found, role).precision
    return precision.kind, precision.digits


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder
