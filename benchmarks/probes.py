"""`compare-probes` against only parsing both sides' rows, and its growth with the ranks."""

import json
import math
import random
import tempfile
from pathlib import Path

from benchmarks.harness import PARITY, PYTHON, measure, show

BARE_PARSE = "import json, sys; rows = [[json.loads(row) for row in open(f)] for f in sys.argv[1:]]"
STAGES = ("main_grad_before_clip", "main_after_optimizer")


def probe_row(index, rank, scale, generator):
    """Every other tensor is small enough to carry its values."""
    values = [generator.gauss(0, 1) * scale for _ in range(16)]
    small = index % 2
    shape = [16] if small else [4096, 4096]
    layout = {
        "device": "cpu",
        "dtype": "torch.float32",
        "global_shape": shape,
        "is_dtensor": True,
        "local_shape": [shape[0] // 2, *shape[1:]],
        "mesh_dim_names": ["fsdp"],
        "mesh_shape": [2],
        "placements": ["Shard(dim=0)"],
    }
    return {
        "step": index // 200 + 1,
        "stage": STAGES[index // 100 % 2],
        "name": f"model.layers.{index % 100}.weight",
        "rank": rank,
        "comparison": "numeric_global",
        "dtype": "torch.float32",
        "global_shape": shape,
        "canonical_shape": shape,
        "finite": True,
        "l2": math.hypot(*values),
        "sum": sum(values),
        "min": min(values),
        "max": max(values),
        "sha256": generator.randbytes(32).hex(),
        "layout": layout,
        "replica": {"logical_shards": 2, "replicas_equal": True},
        "missing_ranks": [],
    } | ({"values": values} if small else {})


def write_sides(folder, rows, ranks):
    """Two runs that differ by rounding in every row."""
    for side, scale in (("baseline", 1.0), ("candidate", 1 + 1e-7)):
        (folder / side / "parameter_probes").mkdir(parents=True)
        for rank in range(ranks):
            generator = random.Random(0)
            with (folder / side / f"parameter_probes/rank{rank}.jsonl").open("w") as file:
                for index in range(rows):
                    print(json.dumps(probe_row(index, rank, scale, generator)), file=file)
    policy = folder / "policy.toml"
    policy.write_text("[acceptance.parameters]\nmax_abs = 1e-5\nrelative_l2 = 1e-5\n")
    return PARITY, "compare-probes", folder / "baseline", folder / "candidate", "--policy", policy


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        ours = measure(*write_sides(folder / "rows", 200_000, 1))
        bare = measure(PYTHON, "-c", BARE_PARSE, *folder.glob("rows/*/*/*.jsonl"), repeats=2)
        show("compare-probes, 200,000 rows a side", ours)
        show("bare parse", bare)
        show("times faster than the bare parse", bare.seconds / ours.seconds, at_least=1)
        show("peak MiB", ours.mib, at_most=500)
        few, many = (measure(*write_sides(folder / str(n), 100, n)) for n in (102, 1024))
        show("time at 1,024 ranks over time at 102", many.seconds / few.seconds, at_most=10)


if __name__ == "__main__":
    main()
