"""Hugging Face's architectures, tiny, with the benchmark's faults and rewrites."""

import copy

import pytest
import torch
import transformers as hf

from benchmarks.ports import others, rewrites
from benchmarks.ports.llama import Llama
from benchmarks.ports.rewrites import rewritten, twin
from parity_cli.capture import compare_models
from tests.replay.judged import blames, passes

IDS = torch.randint(3, 96, (2, 16), generator=torch.Generator().manual_seed(0))
SIZES = {
    "vocab_size": 600,
    "hidden_size": 32,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.1,
}


def made(kind, config):
    torch.manual_seed(0)
    return kind(config).eval()


@pytest.fixture(scope="module")
def llama():
    extra = {"num_key_value_heads": 2, "tie_word_embeddings": True, "rms_norm_eps": 1e-5}
    return made(hf.LlamaForCausalLM, hf.LlamaConfig(**SIZES, **extra))


@pytest.fixture(scope="module")
def gpt2():
    return made(hf.GPT2LMHeadModel, hf.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0))


@pytest.mark.parametrize(
    ("family", "fault"),
    [
        *(("llama", name) for name in rewrites.LLAMA_FAULTS),
        ("gpt2", "gelu-erf"),
        ("gpt2", "epsilon"),
    ],
)
def test_a_fault_on_top_of_rewrites_is_blamed_on_its_module(request, family, fault):
    model = request.getfixturevalue(family)
    change = getattr(rewrites, f"{family.upper()}_FAULTS")[fault]
    candidate = rewritten(model, getattr(rewrites, f"{family.upper()}_REWRITES").values())
    module = change.plant(candidate, 1)
    blames(compare_models(model, candidate, IDS), module, cause=change.cause)


def test_rewrites_pass_and_independent_faults_are_each_listed(llama):
    candidate = rewritten(llama, rewrites.LLAMA_REWRITES.values())
    passes(compare_models(llama, candidate, {"input_ids": IDS, "labels": IDS}))
    faults = (("mask-leak", 0), ("residual", 0), ("theta/10", 1), ("gradient", 1))
    modules = [rewrites.LLAMA_FAULTS[name].plant(candidate, layer) for name, layer in faults]
    blames(compare_models(llama, candidate, IDS), *modules)


@pytest.mark.parametrize("fused", [True, False])
def test_a_separately_written_llama_pairs_fully(llama, fused):
    report = compare_models(llama, Llama(llama, fused), {"input_ids": IDS}, candidate_inputs=IDS)
    passes(report)
    found = report.check("models").data
    assert found["pairs"]["model.layers.1.input_layernorm"] == "stack.1.first"
    assert found["share_of_gradients"] == 1
    assert all(name == "model" or (fused and "_proj" in name) for name in found["unpaired"])


def test_rows_that_were_not_reordered_for_rope(llama):
    report = compare_models(llama, Llama(llama, reorder=False), IDS)
    blames(report, "model.layers.0.self_attn", "model.layers.1.self_attn", cause="rope")
    assert "order" in report.causes[0].message


def test_a_wrong_table_is_blamed_and_not_the_attentions_that_read_it(llama):
    candidate = twin(llama)
    candidate.model.rotary_emb.inv_freq *= 1.01
    found = blames(compare_models(llama, candidate, IDS), "model.rotary_emb", cause="rope")
    assert "inv_freq" in found.details["differs"]


def test_wrong_positions_are_blamed_on_the_code_that_makes_them(llama):
    positions = torch.arange(16)[None]
    ours, theirs = ({"input_ids": IDS, "position_ids": at} for at in (positions, positions * 2))
    blames(compare_models(llama, twin(llama), ours, candidate_inputs=theirs), "(output)")


def test_a_filled_cache_is_used_and_left_alone(llama):
    with torch.no_grad():
        name, cache = list(llama(IDS).items())[-1]
    inputs, candidate = {"input_ids": IDS[:, :1], name: cache}, twin(llama)
    candidate.set_attn_implementation("eager")
    passes(compare_models(llama, candidate, inputs))
    candidate.model.layers[1].self_attn.scaling *= 1.01
    blames(compare_models(llama, candidate, inputs), "model.layers.1.self_attn")
    assert cache.get_seq_length() == 16


def test_a_cache_that_a_layer_does_not_fill(llama):
    candidate = twin(llama)
    attention = candidate.model.layers[1].self_attn
    attention.forward = lambda hidden_states, position_embeddings, **_: rewrites._attention(
        attention, hidden_states, position_embeddings
    )
    assert blames(compare_models(llama, candidate, IDS), "(output)").code == "output_missing"


def test_a_loss_of_precision_is_a_note_until_the_policy_bounds_it(llama):
    baseline = twin(llama).bfloat16()
    candidate = twin(baseline)
    module = rewrites.LLAMA_IMPRECISIONS["narrow-accumulation"].plant(candidate, 1)
    truncating = rewrites.LLAMA_IMPRECISIONS["truncation"].plant(candidate, 0)
    report = compare_models(baseline, candidate, IDS)
    assert module in passes(report)
    assert report.check("precision").data["biased"] == [truncating]
    bounded = compare_models(
        baseline, candidate, IDS, policy={"module_replay": {"max_precision_ratio": 3}}
    )
    assert blames(bounded, module).code == "less_exact"


def test_an_encoder_with_padding_and_gradients_that_are_only_rounding():
    bert = made(hf.BertModel, hf.BertConfig(**SIZES)).train()
    candidate = twin(bert)
    candidate.set_attn_implementation("eager")
    inputs = {"input_ids": IDS, "attention_mask": torch.arange(16) < torch.tensor([[16], [9]])}
    passes(compare_models(bert, candidate, inputs))
    passes(compare_models(bert, candidate, inputs, rtol=1e-4))
    candidate.embeddings.position_ids = candidate.embeddings.position_ids + 1
    blames(compare_models(bert, candidate, inputs), "embeddings")


def test_activation_checkpointing(llama):
    baseline, candidate = twin(llama).train(), twin(llama).train()
    for reentrant in (False, True):
        candidate.gradient_checkpointing_enable({"use_reentrant": reentrant})
        passes(compare_models(baseline, candidate, {"input_ids": IDS, "use_cache": False}))


def test_a_convolutional_network_with_folded_norms():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    resnet, images = made(hf.ResNetForImageClassification, config), torch.randn(2, 3, 32, 32)
    with torch.no_grad():
        resnet.train()(images)
    passes(compare_models(resnet.eval(), others.folded(resnet), images))
    candidate, path = copy.deepcopy(resnet), "resnet.encoder.stages.1.layers.0.layer.1.convolution"
    candidate.get_submodule(path).padding_mode = "reflect"
    found = blames(compare_models(resnet, candidate, images), path)
    assert "padding_mode 'zeros' → 'reflect'" in found.details["differs"]


def test_a_routing_tie_is_no_fault_and_wrong_routing_is():
    baseline = others.mixture(others.Experts, others.Experts)
    candidate, x = others.mixture(others.SortingExperts, others.SortingExperts), torch.randn(64, 32)
    assert not torch.allclose(baseline(x), candidate(x), atol=1e-3)
    assert "went the baseline's way" in passes(compare_models(baseline, candidate, x))
    wrong = others.mixture(others.SortingExperts, others.UnnormalisedExperts)
    blames(compare_models(baseline, wrong, x), "4")


def test_copying_weights_through_a_map(llama):
    config = hf.Phi3Config(
        **SIZES, num_key_value_heads=2, tie_word_embeddings=True, pad_token_id=None, eos_token_id=0
    )
    fused = made(hf.Phi3ForCausalLM, config)
    passes(compare_models(llama, fused, IDS, copy_weights=True, map="auto"))
    passes(compare_models(fused, llama, IDS, copy_weights=True, map="fused-projections"))


def test_padded_positions_may_differ_and_no_others(llama):
    candidate = twin(llama)
    candidate.set_attn_implementation("eager")
    inputs = {"input_ids": IDS, "attention_mask": torch.arange(16) >= torch.tensor([[0], [5]])}
    report = compare_models(llama, candidate, inputs)
    passes(report)
    assert report.check("models").not_checked[0].name == "padded positions"
    module = rewrites.LLAMA_FAULTS["mask-leak"].plant(candidate, 1)
    blames(compare_models(llama, candidate, inputs), module)


def test_a_router_whose_scores_also_feed_a_loss():
    config = hf.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=4)
    baseline = made(hf.MixtralForCausalLM, config)
    candidate, inputs = twin(baseline), {"input_ids": IDS, "output_router_logits": True}
    passes(compare_models(baseline, candidate, inputs))
    assert not any(module._forward_hooks for module in candidate.modules())
    router = candidate.model.layers[1].mlp.gate
    router.forward = lambda x: type(router).forward(router, x * 1.5)
    blames(compare_models(baseline, candidate, inputs), "model.layers.1.mlp.gate")
