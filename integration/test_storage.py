"""SmolLM2-135M as llama.cpp quantises it and PEFT merges it, right and damaged."""

import shutil
import subprocess
from pathlib import Path

import gguf
import pytest

from integration.gguf_models import convert, quantise
from parity_cli import compare_checkpoints

TENSORS = 272


@pytest.fixture(scope="module")
def smol(pretrained):
    return pretrained("HuggingFaceTB/SmolLM2-135M")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    yield (folder := tmp_path_factory.mktemp("storage"))
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def half(smol, folder):
    return convert(smol, folder / "F16.gguf")


def judged(baseline, candidate, **options):
    report = compare_checkpoints(baseline, candidate, preset="storage", **options)
    assert report.checks[0].compared == TENSORS
    return report, {found.name for found in report.checks[0].findings}


def plant_faults(path):
    """A zeroed row, a zeroed block and a doubled scale, each in a tensor of its own."""
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path, "r+").tensors}
    tensors["blk.3.attn_k.weight"].data[17] = 0
    zeroed, scaled = tensors["blk.7.ffn_down.weight"], tensors["blk.12.ffn_down.weight"]
    size = gguf.GGML_QUANT_SIZES[zeroed.tensor_type][1]
    zeroed.data[100, size : 2 * size] = 0
    start = 208 if scaled.tensor_type.name == "Q6_K" else 0
    scale = scaled.data[200, 0:1] if scaled.data.dtype == "f2" else scaled.data[200, start:][:2]
    scale.view("f2")[...] *= 2
    scaled.data.flush()
    parts = ("3.self_attn.k_proj", "7.mlp.down_proj", "12.mlp.down_proj")
    return {f"model.layers.{part}.weight" for part in parts}


def test_f16_passes_whole_and_split(smol, half, folder, llama_cpp):
    assert judged(smol, half, map="auto")[0].verdict == "PASS"
    split = [llama_cpp("llama-gguf-split"), "--split-max-tensors", "100", half, folder / "part"]
    subprocess.run(split, check=True, capture_output=True)
    assert judged(half, folder / "part-00002-of-00003.gguf")[0].verdict == "PASS"


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_K_M"])
def test_only_the_damaged_tensors_of_a_quantised_model_fail(smol, half, folder, llama_cpp, kind):
    path = quantise(llama_cpp("llama-quantize"), half, folder / "quantised.gguf", kind)
    report, _ = judged(smol, path, map="auto")
    assert report.verdict == "PASS"
    assert not any("did more than round" in note for note in report.checks[0].notes)
    damaged = plant_faults(path)
    assert judged(smol, path, map="auto")[1] == damaged


def test_a_quantisation_with_an_importance_matrix(smol, half, folder, llama_cpp):
    text, matrix = Path(__file__).parent.parent / "README.md", folder / "imatrix.gguf"
    command = [llama_cpp("llama-imatrix"), "-m", half, "-f", text, "-o", matrix]
    subprocess.run([*command, "-c", "128", "--chunks", "1"], check=True, capture_output=True)
    path = folder / "weighted.gguf"
    quantise(llama_cpp("llama-quantize"), half, path, "Q4_0", "--imatrix", matrix)
    damaged = plant_faults(path)
    assert judged(smol, path, map="auto")[1] == damaged


def test_merges_of_a_trained_adapter(smol, folder):
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    def base():
        return AutoModelForCausalLM.from_pretrained(smol, dtype=torch.bfloat16)

    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(base().float(), config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for tokens in torch.randint(1000, (3, 1, 16)):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder / "adapter")

    def merge(scale):
        model = peft.PeftModel.from_pretrained(base(), folder / "adapter")
        for name, module in model.named_modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.scaling["default"] *= scale(name)
        model.merge_and_unload().save_pretrained(folder / "merged")
        return judged(folder / "adapter", folder / "merged", base=smol)

    assert merge(lambda _: 1)[0].verdict == "PASS"
    report, failed = merge(lambda _: 0.5)
    assert (len(failed), report.causes[0].code) == (60, "scaled_change")
    report, failed = merge(lambda name: ".layers.9." not in name)
    assert failed == {f"model.layers.9.self_attn.{kind}_proj.weight" for kind in "qv"}
    assert report.causes[0].code == "unchanged"
    report, failed = judged(folder / "adapter", smol, base=smol)
    assert (len(failed), report.causes[0].code) == (60, "unchanged")
