"""A key is excused only if it cannot change the mathematics, or other evidence settles it."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from parity_cli import compare, compare_configs
from tests.cases.evidence import write_json
from tests.cases.test_configs import changed, compared, outcome

W = np.arange(4, dtype="f4")


def configs(*changes):
    return [changed({"lr": 0.1}, **change) for change in changes]


def write_weights(file, values=W):
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file({"w": values}, file)


@pytest.mark.parametrize(
    ("key", "ours", "theirs"),
    [
        ("load", "/ckpt/llama", "/ckpt/mistral"),
        ("load", "/a/llama", "/b/llama"),
        ("load", None, "/ckpt/llama"),
        ("text_config._name_or_path", "org/base", "org/instruct"),
        ("model_name_or_path", "one/base", "another/base"),
        ("data_path", "/c4/train.bin", "/wiki/train.bin"),
        ("train_files", ["en/0.json"], ["de/0.json"]),
        ("data.root", "/v1/images", "/v2/images"),
        ("data.dirpath", "c4", "wiki"),
        ("teacher.checkpoint_dir", "small", "large"),
        ("teacher.checkpoint.dir", "small", "large"),
        ("latent_cache_dir", "vae1", "vae2"),
        ("start_time", 0.001, 0.5),
        ("start_time", "2020-01-01", "2021-01-01"),
        ("forecast.start_time", "2020-01-01 00:00:00", "2021-01-01 00:00:00"),
        ("project", True, False),
        ("head.project", "linear", "mlp"),
        ("ner.tags", ["PER"], ["LOC"]),
        ("save", 0.1, 0.2),
        ("log_frequency", True, False),
        ("ssm.log_steps", 3, 4),
        ("wandb.config.depth", 2, 3),
        ("exp_manager.ema.decay", 0.9, 0.99),
        ("comet_weight", 0.1, 0.5),
        ("svd.rank", 0, 4),
        ("pid", True, False),
        ("watermark.secret_key", "a", "b"),
        ("sd_version", "1.5", "2.1"),
        ("version", "1.0", "2.0"),
        ("dataset.git_commit", "abc", "def"),
        ("dp", 0.1, 0.2),
        ("dp", False, True),
        ("ep", 10, 20),
        ("graph.num_nodes", 10, 20),
        ("env.world_size", 10, 20),
        ("parallelism.seed", 1, 2),
    ],
)
def test_a_well_known_name_does_not_excuse_mathematics(tmp_path, key, ours, theirs):
    report = compared(tmp_path, *configs({key: ours}, {key: theirs}))
    assert outcome(report) == ("FAIL", [key])


def test_a_rerun_in_another_folder_passes(tmp_path):
    def run(name, day):
        folder = f"/runs/{name}"
        return {
            "output_dir": folder,
            "checkpoint_dir": f"/checkpoints/{name}",
            "logging_dir": f"{folder}/runs/{day}",
            "metrics_file": f"{folder}/metrics.json",
            "trainer.callbacks": [{"init_args": {"dirpath": folder, "save_top_k": day}}],
            "trainer.logger.init_args.project": name,
            "model_args.cache_dir": f"/cache/{name}",
            "run_name": name,
            "start_time": f"2025-01-0{day}T10:00:00",
            "meta.timestamp": 1.7e9 + day,
            "created_at": f"2025010{day}_101010",
            "rank": day,
            "world_size": 4,
            "torch_version": f"2.{day}.0",
            "git_commit": name,
            "data_path": "/data/c4",
        }

    assert outcome(compared(tmp_path, *configs(run("a", 1), run("b", 2)))) == ("PASS", [])


@pytest.mark.parametrize(
    ("key", "value", "shared"),
    [
        ("data_path", "/runs/{}/train.bin", {}),
        ("checkpoint_dir", "/models/org/llama-{}", {}),
        ("save_steps", "1{}", {"load_best_model_at_end": True}),
    ],
)
def test_the_rest_of_the_config_can_make_a_key_count(tmp_path, key, value, shared):
    sides = ({"out_dir": f"/runs/{n}", key: value.format(n), **shared} for n in (1, 2))
    assert outcome(compared(tmp_path, *configs(*sides))) == ("FAIL", [key])


@pytest.mark.parametrize(
    ("key", "verdict"),
    [
        ("load", "PASS"),
        ("_name_or_path", "PASS"),
        ("teacher.load", "FAIL"),
        ("resume_lr", "FAIL"),
        ("data_path", "FAIL"),
    ],
)
def test_a_resume_excuses_only_where_it_started(tmp_path, key, verdict):
    sides = configs({key: "a/x"}, {key: "b/x"})
    assert compared(tmp_path, *sides, resume=True).verdict == verdict


@pytest.mark.parametrize(
    ("key", "file", "verdict"),
    [
        ("_name_or_path", "model.safetensors", "PASS"),
        ("load", "final/model.safetensors", "PASS"),
        ("model_name_or_path", "model.safetensors", "PASS"),
        ("_name_or_path", "adapter_model.safetensors", "FAIL"),
        ("_name_or_path", "taps.safetensors", "FAIL"),
        ("base_model_name_or_path", "model.safetensors", "FAIL"),
        ("data_path", "model.safetensors", "FAIL"),
    ],
)
def test_compared_weights_settle_where_they_came_from(tmp_path, key, file, verdict):
    assert compared(tmp_path, *configs({key: "a/x"}, {key: "b/x"})).verdict == "FAIL"
    sides = tmp_path / "b", tmp_path / "c"
    for side in sides:
        write_weights(side / file)
    assert compare(*sides).verdict == verdict
    assert compare(*sides, skip="checkpoints").verdict == "FAIL"
    write_weights(sides[1] / file, W + 1)
    assert compare(*sides).verdict == "FAIL"


@pytest.mark.parametrize(
    ("key", "gap", "hashes", "verdict"),
    [
        ("data_path", 0, False, "PASS"),
        ("data_path", 1e-6, False, "FAIL"),
        ("data_path", 1e-6, True, "PASS"),
        ("pretrained_path", 1e-6, True, "FAIL"),
        ("load", 0, True, "FAIL"),
    ],
)
def test_an_input_has_moved_only_if_the_runs_show_it(tmp_path, key, gap, hashes, verdict):
    compared(tmp_path, *configs({key: "/a/train"}, {key: "/b/train"}))
    for side, offset in (("b", 0), ("c", gap)):
        rows = (
            f'{{"step": {step}, "loss": {1 / step + offset}, "lr": 0.1, "grad_norm_pre_clip": 1'
            + f', "global_input_sha256": "{step:064}"' * hashes
            for step in range(1, 9)
        )
        text = "".join(f"{row}}}\n" for row in rows)
        (tmp_path / side / "metrics.jsonl").write_text(
            text if hashes else text.replace("grad_norm_pre_clip", "grad_norm")
        )
    report = compare(tmp_path / "b", tmp_path / "c", rtol=1e-3)
    assert (report.check("curves").verdict, report.check("configs").verdict) == ("PASS", verdict)


@pytest.mark.parametrize(
    ("ours", "theirs", "failing"),
    [
        ({"data_parallel_size": 8}, {"data_parallel_size": 4}, ["data_parallel_size"]),
        ({"world_size": 8}, {"world_size": 4}, ["world_size"]),
        ({"world_size": 8, "tp": 1}, {"world_size": 8, "tp": 2}, ["tp"]),
        ({"devices": 8, "num_nodes": 1}, {"devices": 8, "num_nodes": 2}, ["num_nodes"]),
        ({"devices": [0, 1]}, {"devices": [0]}, ["devices"]),
        ({"dp_shard": 4, "dp_replicate": 2}, {"dp_shard": 4, "dp_replicate": 1}, ["dp_replicate"]),
        ({"dp_shard": 4, "dp_replicate": 2}, {"dp_shard": 8, "dp_replicate": 1}, []),
        ({"dp_shard": -1}, {"dp_shard": 8}, []),
        ({"world_size": 4, "tp": 1}, {"world_size": 8, "tp": 2}, []),
        ({"world_size": 8, "grad_accum": 1}, {"world_size": 4, "grad_accum": 2}, []),
        ({"dp_size": 8, "global_batch_size": 32}, {"dp_size": 4, "global_batch_size": 32}, []),
    ],
)
def test_ranks_are_layout_only_while_the_global_batch_stays(tmp_path, ours, theirs, failing):
    sides = configs(*({"micro_batch_size": 4} | side for side in (ours, theirs)))
    assert outcome(compared(tmp_path, *sides)) == ("FAIL" if failing else "PASS", failing)


def test_a_global_batch_that_the_configs_do_not_tell_is_listed(tmp_path):
    [check] = compared(tmp_path, *configs({"world_size": 1}, {"world_size": 2})).checks
    assert (check.verdict, check.not_checked[0].name) == ("PASS", "the global batch")


@pytest.mark.parametrize("command", [compare, compare_configs])
@pytest.mark.parametrize(
    "path",
    [
        "unet/config.json",
        "unet/hparams.yaml",
        "scheduler/scheduler_config.json",
        "1_Pooling/config.json",
        "text/encoder/config.json",
    ],
)
def test_the_configs_of_components_count(tmp_path, command, path):
    sides = tmp_path / "b", tmp_path / "c"
    for side in sides:
        write_weights(side / "unet/model.safetensors")
        write_json(side / "config.json", {"lr": 1})
    write_json(sides[0] / path, {"kind": "epsilon"})
    assert command(*sides).verdict == "BLOCKED"
    write_json(sides[1] / path, {"kind": "epsilon"})
    assert command(*sides).verdict == "PASS"
    write_json(sides[1] / path, {"kind": "v"})
    [finding] = command(*sides).findings
    assert (finding.verdict, finding.message.partition(":")[0]) == ("FAIL", path)
    assert command(*sides, ignore=path).verdict == "PASS"


def test_the_config_of_a_checkpoint_counts_when_its_weights_do(tmp_path):
    sides = tmp_path / "b", tmp_path / "c"
    for side in sides:
        write_weights(side / "final/model.safetensors")
        write_json(side / "final/config.json", {"act": side.name})
    assert outcome(compare(*sides)) == ("FAIL", ["act"])
    for side in sides:
        write_weights(side / "model.safetensors")
    assert (compare(*sides).verdict, compare(*sides, values=True).verdict) == ("PASS", "FAIL")


@pytest.mark.parametrize("folder", ["wandb/run-{}", "eval-2025-01-0{}", "checkpoint-{}", "logs/{}"])
def test_copies_that_loggers_keep_do_not_block_a_rerun(tmp_path, folder):
    for number in (1, 2):
        write_weights(tmp_path / f"run{number}/model.safetensors")
        write_json(tmp_path / f"run{number}" / folder.format(number) / "config.json", {"lr": 1})
    assert compare(tmp_path / "run1", tmp_path / "run2").verdict == "PASS"
