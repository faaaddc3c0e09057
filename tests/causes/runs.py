"""Small evidence for the tests of diagnosis."""

import hashlib
import json
import tomllib

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from parity_cli import compare

SHAPES = {
    "attn.q.weight": (64, 64),
    "attn.q.bias": (64,),
    "mlp.up.weight": (96, 64),
    "conv.weight": (8, 8, 3, 3),
}


def weights(seed=0):
    random = np.random.default_rng(seed)
    shapes = {f"layers.{n}.{name}": shape for n in range(3) for name, shape in SHAPES.items()}
    shapes["embed.weight"] = (100, 64)
    return {name: 0.02 * random.standard_normal(s, np.float32) for name, s in shapes.items()}


def noisy(tensors, level, seed=1):
    random = np.random.default_rng(seed)
    return {
        name: (tensor * (1 + level * random.standard_normal(tensor.shape))).astype(tensor.dtype)
        for name, tensor in tensors.items()
    }


def through(tensor, dtype):
    return tensor.astype(getattr(ml_dtypes, dtype, dtype)).astype(np.float32)


def save(folder, tensors, name="model.safetensors"):
    folder.mkdir(exist_ok=True)
    if name.endswith(".npz"):
        np.savez(folder / name, **tensors)
    else:
        save_file({key: np.ascontiguousarray(t) for key, t in tensors.items()}, folder / name)


def compared(folder, policy="", **options):
    return compare(folder / "a", folder / "b", policy=tomllib.loads(policy), **options)


def compare_tensors(folder, baseline, candidate, name="model.safetensors", **options):
    save(folder / "a", baseline, name)
    save(folder / "b", candidate, name)
    return compared(folder, **options)


def found(report):
    return [(cause.code, cause.name) for cause in report.causes]


def place(where):
    return where.step, where.stage, where.name


def write_rows(folder, rows, name="metrics.jsonl"):
    (folder / name).parent.mkdir(exist_ok=True, parents=True)
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def curves(steps=range(1, 41)):
    random = np.random.default_rng(0).standard_normal((100, 2))
    return [
        {
            "step": step,
            "loss": 2 + 4 * 0.95**step + 0.05 * random[step, 0],
            "grad_norm": 1 + 0.1 * random[step, 1],
            "lr": 1e-3 * min(step / 10, 1) * (1 - step / 100),
        }
        for step in steps
    ]


def case_curves(steps=range(1, 41), batch_of=lambda step: step):
    rows = curves(steps)
    for row in rows:
        row["grad_norm_pre_clip"] = row["grad_norm_post_clip"] = row.pop("grad_norm")
        row["global_input_sha256"] = hashlib.sha256(b"%d" % batch_of(row["step"])).hexdigest()
    return rows


def changed(rows, key, change, since=1):
    """`change` takes the step and the old value."""
    return [r | {key: change(r["step"], r[key])} if r["step"] >= since else r for r in rows]


def compare_rows(folder, baseline, candidate, **options):
    write_rows(folder / "a", baseline)
    write_rows(folder / "b", candidate)
    return compared(folder, **options)


def write_configs(folder, baseline, candidate):
    for side, config in (("a", baseline), ("b", candidate)):
        (folder / side).mkdir(exist_ok=True)
        (folder / side / "config.json").write_text(json.dumps(config))
