"""`shard-*` files do not count their ranks, but a model's sizes may."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from parity_cli import compare_checkpoints


def model(hidden=48, inner=160, query=48):
    layer = {
        "q_proj": (query, hidden),
        "k_proj": (24, hidden),
        "o_proj": (hidden, query),
        "up_proj": (inner, hidden),
        "down_proj": (hidden, inner),
        "norm": (hidden,),
    }
    shapes = {f"layers.{n}.{name}.weight": shape for n in (0, 1) for name, shape in layer.items()}
    return {"embed_tokens.weight": (101, hidden)} | shapes


def by_rows(name):
    return 0


def by_heads(name):
    return None if "norm" in name else int("o_proj" in name or "down" in name)


def write(folder, shapes, ranks, axis_of, **config):
    """As HuggingFaceStorageWriter does, with torch's chunks."""
    for rank in range(ranks):
        tensors, places = {}, {}
        for name, shape in shapes.items():
            axis, tensor, corner = axis_of(name), np.ones(shape, "f4"), [0] * len(shape)
            if axis is not None:
                part = -(-shape[axis] // ranks)
                corner[axis] = min(rank * part, shape[axis])
                tensor = tensor.take(range(shape[axis])[rank * part :][:part], axis)
            if axis is not None or rank == 0:
                tensors[name], places[name] = tensor, {"saved_offsets": corner}
        file = folder / f"shard-{rank + 1:05}-model-00001-of-00001.safetensors"
        save_file(tensors, file, {"DCP_SHARDING_INFO": json.dumps(places)})
    if config:
        (folder / "config.json").write_text(json.dumps(config))


SIZES = {"hidden_size": 48, "intermediate_size": 160, "vocab_size": 101, "num_hidden_layers": 2}


@pytest.mark.parametrize(("ranks", "lost"), [(2, 1), (3, 1), (4, 1), (8, 1), (8, 3), (4, 3)])
@pytest.mark.parametrize(("axis_of", "config"), [(by_rows, {}), (by_heads, SIZES)])
def test_last_ranks_that_both_sides_lost_are_blocked(tmp_path, ranks, lost, axis_of, config):
    write(tmp_path, model(), ranks, axis_of, **config)
    assert compare_checkpoints(tmp_path, tmp_path).verdict == "PASS"
    for file in sorted(tmp_path.glob("shard-*"))[-lost:]:
        file.unlink()
    report = compare_checkpoints(tmp_path, tmp_path)
    assert (report.verdict, report.findings[0].code) == ("BLOCKED", "missing_rank")
    assert config or "call for 48" in report.findings[0].message


@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_one_width_that_would_fit_another_rank_is_chance(tmp_path, ranks):
    write(tmp_path, model(hidden=72, query=64, inner=160), ranks, by_heads)
    assert compare_checkpoints(tmp_path, tmp_path).verdict == "PASS"


def test_a_lost_last_stage_is_told_by_the_config(tmp_path):
    write(tmp_path, model(), 2, by_rows, num_hidden_layers=4)
    assert "num_hidden_layers of 4" in compare_checkpoints(tmp_path, tmp_path).findings[0].message
