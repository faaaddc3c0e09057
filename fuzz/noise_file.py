"""Noise files, and the limits that follow from whatever they hold."""

from contextlib import suppress

from parity_cli.model.errors import EvidenceError
from parity_cli.model.place import Stage
from parity_cli.noise.bands import curve_limit
from parity_cli.noise.file import noise_file_text, read_noise_file
from parity_cli.noise.limits import tensor_limits
from parity_cli.noise.record import Calibration, ControlRun, CurveNoise, TensorNoise
from parity_cli.readers.stores.local import MemoryLocation
from parity_cli.terms.noise import NoisePolicy


def seeds():
    figures = {"elements": 64, "norm": 8.0, "error": 1e-3, "bias": 1e-4, "max_abs": 1e-3}
    calibration = Calibration(
        baseline="runs/a",
        controls=[ControlRun(path="runs/b"), ControlRun(path="runs/c", rejected="no spread")],
        fingerprints={"weights": "00ff"},
        curves=[CurveNoise(name="loss", points=[(1, 4.5, 0.0), (2, 4.25, 1e-4)])],
        tensors=[
            TensorNoise(check="probes", group=g, step=s, stage=Stage.OPTIMIZER, name="w", **figures)
            for s in (1, 2)
            for g in ("update", "main_after_optimizer")
        ],
    )
    return [noise_file_text(calibration).encode()]


def parse(data):
    with suppress(EvidenceError):
        calibration = read_noise_file(MemoryLocation("input", data))
        controls, policy = calibration.usable_controls, NoisePolicy()
        for limit in tensor_limits(calibration.tensors, controls, policy).values():
            assert not limit.judged or limit.error >= 0
        for curve in calibration.curves:
            limit = curve_limit(curve, controls, policy)
            assert (limit.allowed >= 0).all()
