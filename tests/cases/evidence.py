"""Writing case evidence by hand, one planted fault at a time."""

import hashlib
import json
import math

INVARIANTS = {
    "model_init_dtype": None,
    "training": {
        "global_batch_size": 8,
        "max_grad_norm": 1.0,
        "seed": 7,
        "loss_aggregation": "token_weighted",
    },
    "fsdp_config": {
        "dp_shard_size": 2,
        "mix_precision": {
            "param_dtype": "bfloat16",
            "reduce_dtype": "float32",
            "output_dtype": None,
            "cast_forward_inputs": True,
        },
    },
    "optimizer": {"fp32_main_params": False, "name": "AdamW"},
    "accelerator": {"tp_size": 1},
}
GRADIENT = "main_grad_before_clip"


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document, indent=2, sort_keys=True))
    return path


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, sort_keys=True) + "\n" for row in rows))
    return path


def without(record, *keys):
    return {key: value for key, value in record.items() if key not in keys}


def layout(shape=(4,), ranks=2, **changes):
    return {
        "global_shape": list(shape),
        "local_shape": [shape[0] // ranks, *shape[1:]],
        "dtype": "torch.float32",
        "mesh_dim_names": ["fsdp"],
        "mesh_shape": [ranks],
        "placements": ["Shard(dim=0)"],
        "is_dtensor": True,
    } | changes


def summary(numbers=(1.0, 2.0, 2.0, 4.0), *, small=True, ranks=2, **changes):
    """The default tensor has a norm of exactly 5."""
    record = {
        "dtype": "torch.float32",
        "global_shape": [len(numbers)],
        "finite": all(map(math.isfinite, numbers)),
        "l2": math.hypot(*numbers),
        "sum": sum(numbers),
        "min": min(numbers),
        "max": max(numbers),
        "values": list(numbers),
        "sha256": hashlib.sha256(repr((numbers, ranks)).encode()).hexdigest(),
        "layout": layout((len(numbers),), ranks),
        "replica": {"logical_shards": ranks, "replicas_equal": True},
    }
    return (record if small else without(record, "values")) | changes


def probe(*numbers, step=1, name="w", stage=GRADIENT, rank=0, **changes):
    row = {"step": step, "stage": stage, "name": name, "rank": rank}
    return row | {"comparison": "numeric_global"} | summary(*numbers, **changes)


def optimizer_probe(step=1, name="w", **states):
    row = {"step": step, "stage": "optimizer_state", "name": name, "rank": 0}
    return row | {"optimizer_state": states or {"exp_avg": summary()}}


def metric(step, loss=2.0, inputs="a"):
    return {
        "step": step,
        "loss": loss,
        "grad_norm_pre_clip": 1.5,
        "grad_norm_post_clip": 1.0,
        "lr": 0.001,
        "global_input_sha256": hashlib.sha256(f"{inputs}{step}".encode()).hexdigest(),
    }


def write_probes(case, rows):
    for rank in {row.get("rank", 0) for row in rows}:
        own = [row for row in rows if row.get("rank", 0) == rank]
        write_rows(case / f"parameter_probes/rank{rank}.jsonl", own)
    return case


def write_event(case, event, ranks):
    for rank, layouts in ranks.items() if isinstance(ranks, dict) else enumerate(ranks):
        write_json(case / f"checkpoint/{event}_rank{rank}.json", {"tensor_layouts": layouts})
    return case


def write_case(case, steps=(1, 2, 3), *, config=INVARIANTS, loss=2.0):
    write_json(case / "trainer_config.resolved.json", config)
    write_rows(case / "cases/runtime/metrics.jsonl", [metric(step, loss) for step in steps])
    return write_probes(case, [probe(step=step) for step in steps])
