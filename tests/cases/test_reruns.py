"""Configs of ordinary reruns pass, and their faulty look-alikes do not."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from parity_cli import compare, compare_configs
from tests.cases.evidence import write_json
from tests.cases.test_configs import changed, compared, outcome
from tests.curves.runs import log_rows, write


@pytest.mark.parametrize(
    ("key", "ours", "theirs", "verdict"),
    [
        ("name", "first", "second", "PASS"),
        ("experiment", "first", "second", "PASS"),
        ("experiment.name", "first", "second", "PASS"),
        ("output", "out/first", "out/second", "PASS"),
        ("output.dir", "a", "b", "PASS"),
        ("name", "gpt2-run1", "gpt2-run2", "PASS"),
        ("name", "gpt2-1", "gpt2-2", "PASS"),
        ("name", "resnet50", "resnet50-again", "PASS"),
        ("name", "resnet50", "resnet101", "FAIL"),
        ("name", "Qwen/Qwen2.5-0.5B", "meta-llama/Llama-3.2-1B-Instruct", "FAIL"),
        ("name", "adamw", "sgd", "FAIL"),
        ("output", "softmax", "sigmoid", "FAIL"),
        ("output", 10, 100, "FAIL"),
        ("model.output", "a", "b", "FAIL"),
        ("model.name", "small", "large", "FAIL"),
        ("trainer.name", "ppo", "dpo", "FAIL"),
        ("data.experiment.name", "a", "b", "FAIL"),
        ("gradient_checkpointing", False, True, "PASS"),
        ("gradient_checkpointing_kwargs", None, {"use_reentrant": False}, "PASS"),
        ("gradient_checkpointing_kwargs.preserve_rng_state", True, False, "FAIL"),
        ("optim", "adamw_torch", "adamw_torch_fused", "PASS"),
        ("optim", "adamw_torch_8bit", "adamw_torch_fused", "FAIL"),
        ("optim", "adamw_torch", "sgd", "FAIL"),
    ],
)
def test_what_a_rerun_may_change(tmp_path, key, ours, theirs, verdict):
    sides = (changed({"lr": 0.1}, **{key: value}) for value in (ours, theirs))
    assert outcome(compared(tmp_path, *sides)) == (verdict, [key] * (verdict == "FAIL"))


def test_another_implementation_is_noted_and_the_numbers_decide(tmp_path):
    sides = ({"lr": 0.1, "gradient_checkpointing": on} for on in (False, True))
    assert "gradient_checkpointing" in compared(tmp_path, *sides).checks[0].notes[0]
    write(tmp_path / "b/metrics.jsonl", log_rows())
    for factor, verdict in ((1, "PASS"), (1.1, "FAIL")):
        rows = [row | {"loss": factor * row["loss"]} for row in log_rows()]
        write(tmp_path / "c/metrics.jsonl", rows)
        assert compare(tmp_path / "b", tmp_path / "c").verdict == verdict


@pytest.mark.parametrize(
    ("ours", "theirs", "others", "verdict"),
    [
        ("/models/base", "/models/instruct", {}, "FAIL"),
        ("/models/a", "/models/b", {}, "FAIL"),
        ("checkpoints/llama-7b", "checkpoints/llama-13b", {}, "FAIL"),
        ("runs/x/step-1000", "runs/x/step-2000", {}, "FAIL"),
        ("runs/pretrained", "runs/tuned", {"out_dir": "runs/{}"}, "FAIL"),
        ("/work/base", "/work/chat", {"out_dir": "/work/{}"}, "FAIL"),
        ("checkpoints/run1", "checkpoints/run2", {}, "PASS"),
        ("checkpoints/run1", "checkpoints/run2", {"out_dir": "out"}, "BLOCKED"),
        ("/data/wide", "/data/deep", {}, "BLOCKED"),
        ("/data/wide/ckpt", "/data/deep/ckpt", {}, "PASS"),
        ("runs/wide", "runs/deep", {}, "PASS"),
        ("saved/wide", "saved/deep", {"save_interval": "often"}, "PASS"),
        ("/work/wide", "/work/deep", {"out_dir": "/work"}, "BLOCKED"),
        ("/work/one", None, {"out_dir": "out/{}"}, "BLOCKED"),
        ("/models/one", "/models/two", {"out_dir": "out/{}"}, "FAIL"),
        ("runs/one/ckpt", "runs/two/ckpt", {"log_dir": "runs/{}/logs"}, "PASS"),
        ("saved/one", "saved/two", {"run_name": "{}"}, "PASS"),
        ("one/state", "two/state", {"out_dir": "{}"}, "PASS"),
        ("/work/one/ckpt", "/work/two/ckpt", {"out_dir": "/work/{}/out"}, "PASS"),
    ],
)
def test_a_checkpoint_folder_may_be_an_input(tmp_path, ours, theirs, others, verdict):
    sides = (
        {"lr": 0.1, "checkpoint_dir": folder} | {k: v.format(run) for k, v in others.items()}
        for run, folder in (("one", ours), ("two", theirs))
    )
    assert compared(tmp_path, *sides).verdict == verdict
    if verdict == "BLOCKED":  # until the losses show that both runs started alike
        for side, factor in (("b", 1), ("c", 1 + 1e-6)):
            rows = [row | {"loss": row["loss"] * factor} for row in log_rows()]
            write(tmp_path / side / "metrics.jsonl", rows)
        assert compare(tmp_path / "b", tmp_path / "c", rtol=1e-5).passed


@pytest.mark.parametrize(
    ("sizes", "changes", "verdict"),
    [
        ({"batch_size": 8}, {"world_size": 4}, "BLOCKED"),
        ({"batch_size_per_gpu": 8}, {"world_size": 4}, "FAIL"),
        ({"batch_size": 8}, {"world_size": 4, "tp_size": 2}, "PASS"),
        ({"batch_size": 8, "global_batch_size": 64}, {"world_size": 4}, "PASS"),
        ({"eval": {"batch_size": 8}}, {"world_size": 4}, "PASS"),
    ],
)
def test_more_ranks_under_the_same_batch_size(tmp_path, sizes, changes, verdict):
    config = {"lr": 0.1, "world_size": 2, "tp_size": 1} | sizes
    assert compared(tmp_path, config, config | changes).verdict == verdict
    if verdict == "BLOCKED":
        assert compared(tmp_path, config, config | changes, ignore="batch_size").passed
        for side in "bc":
            write(tmp_path / side / "metrics.jsonl", log_rows())
        assert compare(tmp_path / "b", tmp_path / "c").passed


ON_THE_HUB = {
    "model_type": "llama",
    "hidden_size": 64,
    "num_attention_heads": 4,
    "rope_scaling": None,
    "rope_theta": 100000,
    "torch_dtype": "bfloat16",
    "transformers_version": "4.40.1",
}
RESAVED = {
    "model_type": "llama",
    "hidden_size": 64,
    "num_attention_heads": 4,
    "head_dim": 16,
    "mlp_bias": False,
    "pad_token_id": None,
    "rope_parameters": {"rope_theta": 100000, "rope_type": "default"},
    "dtype": "bfloat16",
    "transformers_version": "5.1.0",
}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"mlp_bias": True},
        {"head_dim": 128},
        {"dtype": "float16"},
        {"rope_parameters.rope_theta": 10000},
        {"rope_parameters.rope_type": "yarn"},
        {"bos_token_id": None},
        {"unheard_of": False},
    ],
)
def test_a_key_that_saving_adds_must_hold_its_default(tmp_path, changes):
    sides = ON_THE_HUB, changed(RESAVED, **changes)
    for order in (sides, sides[::-1]):
        assert outcome(compared(tmp_path, *order))[1] == list(changes)


@pytest.mark.parametrize(
    ("name", "ours", "theirs", "release", "failing"),
    [
        ("generation_config.json", {"eos_token_id": 2}, {"eos_token_id": 7}, "5.1", True),
        ("generation_config.json", {}, {"do_sample": True}, "5.1", True),
        ("generation_config.json", {}, {"do_sample": False}, "5.1", False),
        ("tokenizer_config.json", {"pad_token": "a"}, {"pad_token": "b"}, "5.1", True),
        ("tokenizer_config.json", {"pad_token": {"content": "a"}}, {"pad_token": "b"}, "5.1", True),
        ("tokenizer_config.json", {}, {"padding_side": "left"}, "4.40.1", True),
        ("tokenizer_config.json", {}, {"backend": "tokenizers"}, "5.1", False),
        ("tokenizer_config.json", {"is_local": False}, {"is_local": True}, "4.40.1", False),
    ],
)
def test_the_files_beside_a_model_count(tmp_path, name, ours, theirs, release, failing):
    sides = ON_THE_HUB, ON_THE_HUB | {"transformers_version": release}
    write_json(tmp_path / "b" / name, ours | {"bos_token_id": 1})
    alone = compared(tmp_path, *sides)
    assert (alone.verdict, [item.name for item in alone.checks[0].not_checked]) == ("PASS", [name])

    write_json(tmp_path / "c" / name, theirs | {"bos_token_id": 1})
    assert outcome(compared(tmp_path, *sides))[1] == list(theirs) * failing
    assert compared(tmp_path, *sides, ignore=name).passed


GIN = """\
import models.net
include 'base.gin'
RATE = 1e-3  # a macro
train.optimizer = @fast/Adam()
fast/Adam.learning_rate = %RATE
Adam.betas = \\
    (0.9, 0.95)
Net:
  layers = [@Dense,
            @Norm]
  label = 'a # é'
"""


@pytest.mark.parametrize(
    ("old", "new", "failing"),
    [
        ("1e-3", "0.001", []),
        ("'a # é'", '"a # é"', []),
        ("\n", "\r\n", []),
        ("Net:", "Net.depth = 2\nNet:", []),
        ("1e-3", "3e-3", ["RATE", "fast/Adam.learning_rate"]),
        ("Adam()", "Adam", ["train.optimizer"]),
        ("@Norm", "@Drop", ["Net.layers"]),
        ("# é", "# e", ["Net.label"]),
        ("Net:", "Net.depth = 3\nNet:", ["Net.depth"]),
    ],
)
@pytest.mark.parametrize("name", ["config.gin", "saved.txt"])
def test_gin(tmp_path, name, old, new, failing):
    for side, text in (("b", GIN), ("c", GIN.replace(old, new))):
        write(tmp_path / side / name, text)
        write(tmp_path / side / "base.gin", "Net.depth = 2\n")
    report = compare_configs(tmp_path / "b" / name, tmp_path / "c" / name)
    assert outcome(report) == ("FAIL" if failing else "PASS", failing)


@pytest.mark.parametrize(
    ("name", "text", "verdict"),
    [
        ("a.gin", "a.b = [1,\n", "BLOCKED"),
        ("a.gin", "a.b =\n", "BLOCKED"),
        ("a.gin", "some words\n", "BLOCKED"),
        ("a.gin", "include 'a.gin'\n", "BLOCKED"),
        ("a.log", "step 1, loss: 4.8\nstep 2, loss: 4.3\n", "BLOCKED"),
        ("a.yaml", "step 1, loss: 4.8\nstep 2, loss: 4.3\n", "BLOCKED"),
        ("a.txt", "lr: 0.1\nepoch_1: 4.8\nepoch_2: 4.3\n", "BLOCKED"),
        ("a.out", "final loss: 4.8\naccuracy: 0.3\n", "BLOCKED"),
        ("a.txt", "lr: 0.1\nloss: mse\nbeta1: 0.9\nbeta2: 0.95\n", "PASS"),
    ],
)
def test_what_is_no_config_is_blocked_even_against_itself(tmp_path, name, text, verdict):
    file = write(tmp_path / name, text)
    assert compare_configs(file, file).verdict == verdict


@pytest.mark.parametrize(
    ("shape", "kept", "verdict"),
    [((1, 1, 4, 4), 0, "PASS"), ((1, 1, 4, 4), 1, "FAIL"), ((4,), 0, "FAIL")],
)
def test_saving_again_drops_the_causal_masks_and_nothing_else(tmp_path, shape, kept, verdict):
    for side, masks in (("b", 2), ("c", kept)):
        write_json(tmp_path / side / "config.json", ON_THE_HUB)
        tensors = {f"h.{n}.attn.bias": np.ones(shape) for n in range(masks)}
        save_file(tensors | {"wte.weight": np.ones(3)}, tmp_path / side / "model.safetensors")
    assert compare(tmp_path / "b", tmp_path / "c").verdict == verdict


@pytest.mark.parametrize(
    ("value", "failing"), [(1.0, []), (2.0, ["transformer.wte.weight", "lm_head.weight"])]
)
def test_saving_again_adds_the_prefix_of_the_base_model(tmp_path, value, failing):
    for side, name, fill in (("b", "wte.weight", 1.0), ("c", "transformer.wte.weight", value)):
        write_json(tmp_path / side / "config.json", {"model_type": "gpt2"})
        save_file({name: np.full(3, fill)}, tmp_path / side / "model.safetensors")
    assert outcome(compare(tmp_path / "b", tmp_path / "c"))[1] == failing
