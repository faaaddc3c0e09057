"""`--base`: adapters against PEFT's own merges, and limits on the change from the base."""

import copy
import json
import re
import shlex
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import save_file

from parity_cli import calibrate, compare_checkpoints
from tests.command import ROOT
from tests.storage.files import by_storage, findings, notes, weights, write_gguf

SIZES = {"vocab_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 32}


def llama(**settings):
    config = transformers.LlamaConfig(**SIZES, intermediate_size=64, **settings)
    return transformers.LlamaForCausalLM(config)


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, n_positions=8))


def adapted(folder, model, **settings):
    """Saves the base and a changed adapter, and returns PEFT's model."""
    model.save_pretrained(folder / "base")
    lora = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 8, **settings}))
    for parameter in lora.parameters():
        if parameter.requires_grad:
            parameter.data += (0.02 * torch.randn(parameter.shape)).to(parameter.dtype)
    lora.save_pretrained(folder / "adapter")
    return lora


def merged(folder, lora, scale=lambda name: 1):
    lora = copy.deepcopy(lora)
    for name, module in lora.named_modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.scaling["default"] *= scale(name)
    lora.merge_and_unload().save_pretrained(folder / "merged")
    return folder / "merged"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


CASES = {
    "bfloat16": (lambda: llama().bfloat16(), {"target_modules": "all-linear"}),
    "float16": (lambda: llama().half(), {"use_rslora": True}),
    "patterns": (
        llama,
        {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\.self_attn\.q_proj": 32}},
    ),
    "conv1d": (gpt2, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "saved modules": (lambda: llama().bfloat16(), {"modules_to_save": ["lm_head", "norm"]}),
    "embeddings": (llama, {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied": (lambda: llama(tie_word_embeddings=True), {"target_modules": ["q_proj"]}),
    "tied and saved": (lambda: llama(tie_word_embeddings=True), {"modules_to_save": ["lm_head"]}),
    "tied and adapted": (lambda: llama(tie_word_embeddings=True), {"target_modules": ["lm_head"]}),
    "biases": (lambda: llama(attention_bias=True), {"bias": "all"}),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES)
def test_a_right_merge_passes_on_either_side_and_half_of_it_fails(tmp_path, case):
    model, settings = CASES[case]
    lora = adapted(tmp_path, model(), **settings)
    adapter, base = tmp_path / "adapter", tmp_path / "base"
    assert by_storage(adapter, merged(tmp_path, lora), base=base).verdict == "PASS"
    assert by_storage(tmp_path / "merged", adapter, base=base).verdict == "PASS"

    report = by_storage(adapter, merged(tmp_path, lora, lambda _: 0.5), base=base)
    assert (report.verdict, report.causes[0].code) == ("FAIL", "scaled_change")
    assert report.causes[0].data["factor"] == pytest.approx(0.5, abs=0.03)
    assert by_storage(tmp_path / "merged", adapter, base=base).verdict == "FAIL"


def test_a_skipped_layer_and_the_bare_base_fail_with_their_cause(tmp_path):
    lora = adapted(tmp_path, llama().bfloat16())
    adapter, base = tmp_path / "adapter", tmp_path / "base"
    skipped = merged(tmp_path, lora, lambda name: ".1." not in name)

    for sides in ((adapter, skipped), (skipped, adapter)):
        report = by_storage(*sides, base=base)
        names = {f"model.layers.1.self_attn.{kind}_proj.weight" for kind in "qv"}
        assert {name for _, name in findings(report)} == names
        assert (report.causes[0].code, report.causes[0].data["tensors"]) == ("unchanged", 2)
    assert "in 4 of the 4 tensors" in by_storage(adapter, base, base=base).causes[0].message
    assert "--base" in notes(by_storage(adapter, skipped))
    assert compare_checkpoints(adapter, adapter).verdict == "PASS"


@pytest.mark.parametrize(
    ("change", "code", "named"),
    [
        ({"use_dora": True}, "unsupported", "use_dora"),
        ({"peft_type": "IA3"}, "unsupported", "IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, "unsupported", "pissa"),
        ({"r": 8}, "wrong_base", "rank 4"),
        ({"rank_pattern": {"(": 2}}, "damaged", "no pattern"),
    ],
)
def test_another_kind_of_adapter_is_blocked_by_name(tmp_path, change, code, named):
    adapted(tmp_path, llama())
    config = tmp_path / "adapter/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    report = by_storage(tmp_path / "adapter", tmp_path / "base", base=tmp_path / "base")
    assert (report.verdict, findings(report)[0][0]) == ("BLOCKED", code)
    assert named in report.checks[0].findings[0].message


BASE = {f"layers.{n}.weight": weights(n, (128, 256)) for n in range(3)}


def moved(tensors, size, seed):
    random = np.random.default_rng(seed)
    rms = {name: np.sqrt(np.mean(w**2, axis=1, keepdims=True)) for name, w in BASE.items()}
    return {
        n: (w + size * rms[n] * random.normal(size=w.shape)).astype("f4")
        for n, w in tensors.items()
    }


@pytest.fixture
def save(tmp_path):
    def save(name, tensors):
        save_file(tensors, tmp_path / f"{name}.safetensors")
        return tmp_path / f"{name}.safetensors"

    return save


def test_relative_bounds_hold_for_the_change(save):
    trained = moved(BASE, 1e-3, 1)
    base, baseline = save("base", BASE), save("trained", trained)
    close = save("close", moved(trained, 1e-6, 2))
    policy = {"rules": [{"match": "*", "rel_l2": 0.01}]}

    assert compare_checkpoints(baseline, base, policy=policy).verdict == "PASS"
    report = compare_checkpoints(baseline, base, policy=policy, base=base)
    assert (report.verdict, report.causes[0].code) == ("FAIL", "unchanged")
    assert compare_checkpoints(baseline, close, policy=policy, base=base).verdict == "PASS"
    grown = save("grown", {name: weight * 1.001 for name, weight in BASE.items()})
    assert compare_checkpoints(grown, base, rtol=0.01).verdict == "PASS"
    assert compare_checkpoints(grown, base, rtol=0.01, base=base).verdict == "FAIL"

    other = save("other", {"w": weights()})
    report = compare_checkpoints(baseline, close, policy=policy, base=other)
    assert findings(report) == [("wrong_base", None)]


@pytest.mark.parametrize(
    ("noise", "bare", "rerun"), [(1e-5, "FAIL", "PASS"), (2e-3, "BLOCKED", "BLOCKED")]
)
def test_noise_must_be_smaller_than_the_change(save, tmp_path, noise, bare, rerun):
    trained = moved(BASE, 1e-3, 1)
    base, baseline = save("base", BASE), save("trained", trained)
    *controls, again = (save(f"control{n}", moved(trained, noise, n)) for n in range(2, 6))
    calibrate(baseline, controls, file := tmp_path / "noise.json")

    assert "--base" in notes(compare_checkpoints(baseline, again, noise=file))
    for limits in ({"noise": file}, {"control": controls}):
        report = compare_checkpoints(baseline, base, base=base, **limits)
        assert report.verdict == bare
        assert bare == "FAIL" or findings(report) == [("too_noisy", None)]
        assert compare_checkpoints(baseline, again, base=base, **limits).verdict == rerun


def test_a_change_below_the_quantisers_error_still_shows(save, tmp_path):
    base = save("base", BASE)

    def judged(size, tensors):
        baseline = save("trained", trained := moved(BASE, size, 1))
        candidate = write_gguf(tmp_path / "m.gguf", tensors or trained, "Q4_0")
        return by_storage(baseline, candidate, base=base)

    assert judged(0.02, None).verdict == "PASS"
    assert judged(0.02, BASE).verdict == "FAIL"
    assert findings(judged(0.001, BASE)) == [("too_noisy", None)]


def test_the_commands_of_the_manual(tmp_path, parity, monkeypatch):
    lora = adapted(tmp_path, llama().bfloat16())
    shutil.move(merged(tmp_path, lora, lambda _: 0.5), tmp_path / "half-merged")
    merged(tmp_path, lora)
    write_gguf(tmp_path / "model-f16.gguf", BASE, "F16")
    write_gguf(tmp_path / "model-q4_0.gguf", BASE, "Q4_0")
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/quantised.md").read_text()
    commands = re.findall(r"^parity (compare.*?)(?:  # exit (\d))?$", page, re.M)
    assert len(commands) >= 3
    for arguments, code in commands:
        assert parity(*shlex.split(arguments)).code == int(code or 0)


def test_against_an_adapter_the_baseline_may_be_the_narrower_side(tmp_path):
    adapted(tmp_path, llama()).merge_and_unload().bfloat16().save_pretrained(tmp_path / "merged")
    report = by_storage(tmp_path / "merged", tmp_path / "adapter", base=tmp_path / "base")
    assert report.verdict == "PASS"
