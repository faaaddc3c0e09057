"""Plain run directories whose noise is known."""

import json

import numpy as np
from safetensors.numpy import save_file

FINE, COARSE = 3e-7, 6e-3  # relative noise, as in fp32 and in bf16
STEPS = np.arange(1, 41)


class Run:
    """The baseline's values, each moved by `noise` of the tensor's typical element."""

    def __init__(self, noise=0.0, seed=0):
        exact, self._random, self._noise = (
            np.random.default_rng(7),
            np.random.default_rng(seed),
            noise,
        )
        self.weights = {
            f"layers.{n}.weight": self.moved(exact.normal(size=(64, 64))) for n in range(4)
        }
        names = [f"{stage}/layers.{n}" for stage in ("act", "grad") for n in range(4)]
        self.taps = {name: self.moved(exact.normal(size=(32, 64))) for name in names}
        loss = 4 * STEPS**-0.2 + 0.02 * exact.normal(size=len(STEPS))
        growth = STEPS / 500
        self.curves = {
            "loss": loss * (1 + noise * growth * self._random.normal(size=len(STEPS))),
            "lr": 1e-3 / STEPS,
        }

    def moved(self, values):
        return values + self._noise * self._random.normal(size=values.shape)

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        rows = zip(
            STEPS.tolist(), *(curve.tolist() for curve in self.curves.values()), strict=False
        )
        lines = (json.dumps(dict(zip(["step", *self.curves], row, strict=True))) for row in rows)
        (folder / "metrics.jsonl").write_text("\n".join(lines) + "\n")
        if self.weights:
            save_file(_as_float32(self.weights), folder / "model.safetensors")
        if self.taps:
            np.savez(folder / "step1.npz", **_as_float32(self.taps))
        return folder


def _as_float32(tensors):
    return {k: v.astype(np.float32) if v.dtype.kind == "f" else v for k, v in tensors.items()}


class Study:
    """A baseline and three controls. `shape(run)` changes every run alike."""

    def __init__(self, root, noise, shape=lambda run: None):
        self.root, self.noise, self.shape = root, noise, shape
        self.baseline = self.run("baseline", noise=0.0)
        self.controls = [self.run(f"control{seed}", seed=seed) for seed in (1, 2, 3)]

    def run(self, name="candidate", change=lambda run: None, noise=None, seed=9):
        run = Run(self.noise if noise is None else noise, seed)
        self.shape(run)
        change(run)
        return run.save(self.root / name)

    def compare(self, change=lambda run: None, noise=None, **options):
        from parity_cli import compare

        options = options if "noise_file" in options else {"control": self.controls} | options
        noise_file = options.pop("noise_file", None)
        return compare(
            self.baseline, self.run(change=change, noise=noise), noise=noise_file, **options
        )


def notes_of(report):
    return "\n".join(note for check in report.checks for note in check.notes)


def codes_of(report):
    return {finding.code for finding in report.findings}
