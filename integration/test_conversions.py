"""Right and wrong conversions of pretrained models, judged with no rule of ours."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import parity_cli
from integration import gguf_models
from tests.maps.layouts import exchanged, megatron, meta, phi, renamed, save, unknown
from tests.maps.reading import assert_passes, failed, said

HEADS, KV_HEADS = 9, 3


def judge(baseline, candidate, **options):
    return parity_cli.compare_checkpoints(baseline, candidate, map="auto", policy={}, **options)


def fetched(repository, file):
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(repository, file)
    except OSError as error:
        pytest.skip(f"{repository} cannot be fetched from the hub: {error}")


@pytest.fixture
def scratch(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="module")
def smol(pretrained):
    """Its folder, and its weights with the tied output layer."""
    folder = pretrained("HuggingFaceTB/SmolLM2-135M")
    config = json.loads((folder / "config.json").read_text())
    assert (config["num_attention_heads"], config["num_key_value_heads"]) == (HEADS, KV_HEADS)
    weights = {n: w.astype(ml_dtypes.bfloat16) for n, w in gguf_models.read_weights(folder).items()}
    return folder, weights | {"lm_head.weight": weights["model.embed_tokens.weight"]}


RIGHT = {
    "llama-meta": lambda weights: meta(weights, HEADS, KV_HEADS),
    "llama-megatron": lambda weights: megatron(weights, KV_HEADS),
    "fused-projections": phi,
    "by content": lambda weights: unknown(phi(weights)),
}
WRONG = {
    "rope_forgotten": (lambda weights: meta(weights, 0, 0), {"q_proj", "k_proj"}),
    "head_count": (lambda weights: meta(weights, HEADS, 1), {"k_proj"}),
    "fused_order": (lambda weights: megatron(weights, KV_HEADS, "qvk"), {"k_proj", "v_proj"}),
    "exchanged": (lambda weights: phi(weights, mlp=("up", "gate")), {"gate_proj", "up_proj"}),
}


@pytest.mark.parametrize("layout", RIGHT)
def test_smollm_passes_in_each_layout(smol, scratch, layout):
    report = judge(smol[0], save(scratch / "converted", RIGHT[layout](smol[1])))
    assert_passes(report)
    assert layout in said(report)
    assert report.checks[0].compared == len(smol[1])


@pytest.mark.parametrize("fault", WRONG)
def test_smollm_fails_with_each_faults_cause(smol, scratch, fault):
    convert, where = WRONG[fault]
    report = judge(smol[0], save(scratch / "converted", convert(smol[1])))
    assert {name.split(".")[-2] for name in failed(report)} == where
    assert report.causes[0].data["fault"] == fault


def test_smollm_with_two_layers_exchanged_fails_by_content(smol, scratch):
    wrong = unknown(phi(exchanged(smol[1], ".7.", ".21.")))
    report = judge(smol[0], save(scratch / "converted", wrong))
    assert {name.split(".")[2] for name in failed(report)} == {"7", "21"}


def test_smollm_as_gguf(smol, scratch):
    def forget_rope(tensors):
        weight = smol[1]["model.layers.4.self_attn.k_proj.weight"]
        tensors["blk.4.attn_k.weight"] = weight.astype(np.float16)

    file, limits = scratch / "model.gguf", {"preset": "dtype", "allow_cast": True}
    gguf_models.convert(smol[0], file)
    assert_passes(judge(smol[0], file, **limits))
    gguf_models.convert(smol[0], file, edit=forget_rope)
    report = judge(smol[0], file, **limits)
    assert failed(report) == {"model.layers.4.self_attn.k_proj.weight"}
    assert report.causes[0].data["fault"] == "rope_forgotten"


def test_gpt2_as_linear_layers(pretrained, scratch):
    folder = pretrained("distilbert/distilgpt2")
    weights = {n: w for n, w in load_file(folder / "model.safetensors").items() if w.ndim < 4}
    linear = {name: w.T if ".c_" in name else w for name, w in weights.items()}
    assert_passes(judge(folder, save(scratch / "linear", linear)))
    square = "transformer.h.3.attn.c_proj.weight"
    report = judge(folder, save(scratch / "linear", linear | {square: weights[square]}))
    assert (failed(report), report.causes[0].data["fault"]) == ({square}, "untransposed")


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_the_experts_that_transformers_stacks_on_loading(scratch, kind):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 16, "moe_intermediate_size": 16}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    experts = {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2}
    config = AutoConfig.for_model(kind, vocab_size=64, **sizes, **counts, **experts)
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(scratch / "saved")
    live = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    report = judge(scratch / "saved", save(scratch / "live", live))
    assert_passes(report)
    assert "stacked-experts" in said(report)
    assert_passes(
        judge(
            scratch / "saved", save(scratch / "live", unknown(renamed(live, ("experts", "bank"))))
        )
    )


def test_timms_resnet_against_microsofts(scratch):
    timm = fetched("timm/resnet50.a1_in1k", "model.safetensors")
    microsoft = fetched("microsoft/resnet-50", "model.safetensors")
    found = parity_cli.map(timm, microsoft)
    assert_passes(found.report)
    assert found.report.checks[0].compared == 320
    assert found.text.count("from =") < 40
    wrong = exchanged(load_file(microsoft), "stages.2.layers.1.", "stages.2.layers.4.")
    save_file(wrong, scratch / "wrong.safetensors")
    report = judge(timm, scratch / "wrong.safetensors")
    assert {name[:8] for name in failed(report)} == {"layer3.1", "layer3.4"}


def test_minilm_against_its_onnx_export(scratch):
    import onnx

    original = fetched("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    export = fetched("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    assert failed(judge(original, export)) == {"pooler.dense.weight", "pooler.dense.bias"}
    assert_passes(judge(original, export, ignore="pooler.*"))
    model = onnx.load(export)
    squares = [held for held in model.graph.initializer if list(held.dims) == [384, 384]]
    squares[8].raw_data, squares[9].raw_data = squares[9].raw_data, squares[8].raw_data
    onnx.save(model, scratch / "wrong.onnx")
    report = judge(original, scratch / "wrong.onnx", ignore="pooler.*")
    assert {name[:15] for name in failed(report)} == {"encoder.layer.2"}
