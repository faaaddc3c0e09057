import pytest

from parity_cli.numerics import backend, tiling


@pytest.fixture(params=["NumPy", *backend.VARIANTS])
def kernel(request, monkeypatch):
    """The twin, then each build of the C kernel that this CPU runs."""
    up_to = ("NumPy", *backend.VARIANTS).index(request.param)
    monkeypatch.setattr(backend, "VARIANTS", backend.VARIANTS[:up_to])


@pytest.fixture
def small_tiles(monkeypatch):
    """So that small tensors are cut and spread as huge ones are."""
    monkeypatch.setattr(tiling, "TILE_BYTES", 256)
