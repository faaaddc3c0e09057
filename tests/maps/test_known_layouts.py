import json
import re

import gguf
import numpy as np
import pytest

import parity_cli
from parity_cli.terms.maps.files import layout_files
from tests.maps.conftest import CONFIG
from tests.maps.layouts import exchanged, llama, megatron, meta, phi, renamed, save, with_rope
from tests.maps.reading import assert_passes, failed, said
from tests.storage.files import write_gguf

HF = llama(bias=True)
RANDOM = np.random.default_rng(1)


def normal(*shape):
    return RANDOM.normal(size=shape).astype("f4")


def roles(report):
    return {name.split(".")[-2] for name in failed(report)}


@pytest.mark.parametrize(
    ("convert", "name"),
    [(meta, "llama-meta"), (megatron, "llama-megatron"), (phi, "fused-projections")],
)
def test_a_right_conversion_passes_in_both_directions(judge, convert, name):
    for sides in ((HF, convert(HF)), (convert(HF), HF)):
        for choice in ("auto", name, layout_files()[name]):
            report = judge(*sides, map=choice)
            assert_passes(report)
            assert report.checks[0].compared == len(HF)
            assert name in said(report)


def test_without_the_flag_nothing_is_guessed_and_the_layout_is_named(judge):
    report = judge(HF, meta(HF), map=None)
    assert report.verdict == "FAIL"
    assert "--map llama-meta" in said(report)
    assert "--rename" not in said(report)


@pytest.mark.parametrize(
    ("candidate", "where", "fault", "words"),
    [
        (meta(HF, 0, 0), {"q_proj", "k_proj"}, "rope_forgotten", "forgotten"),
        (meta(HF, kv_heads=4), {"k_proj"}, "head_count", "4, where it has 2"),
        (phi(HF, qkv="qvk"), {"k_proj", "v_proj"}, "fused_order", "q_proj, v_proj, k_proj"),
        (megatron(HF, qkv="qvk"), {"k_proj", "v_proj"}, "fused_order", "q_proj, v_proj, k_proj"),
        (phi(HF, mlp=("up", "gate")), {"gate_proj", "up_proj"}, "exchanged", "exchanged"),
        (megatron(HF, groups=1), {"q_proj", "k_proj", "v_proj"}, "grouping", "in 2 groups"),
        (megatron(with_rope(HF)), {"q_proj", "k_proj"}, "rope_added", "does not do"),
        (meta(exchanged(HF, "gate", "up")), {"gate_proj", "up_proj"}, None, "exchanged"),
    ],
)
def test_a_faulty_conversion_fails_there_with_its_cause(judge, candidate, where, fault, words):
    report = judge(HF, candidate)
    assert roles(report) == where
    assert (report.causes[0].data.get("fault"), report.causes[0].rule) == (fault, None)
    assert words in report.causes[0].message
    assert judge(candidate, HF).verdict == "FAIL"


def test_a_misnamed_tensor_is_not_rescued_by_its_content(judge):
    report = judge(HF, renamed(meta(HF), (r"attention\.wk", "attention.key")))
    assert roles(report) == {"k_proj", "key"}


def test_a_tensor_that_was_left_under_its_old_name_fails(judge):
    def partly(convert, left):
        kept = {name: weight for name, weight in HF.items() if left in name}
        return kept | convert({name: weight for name, weight in HF.items() if name not in kept})

    assert judge(HF, partly(meta, "q_proj")).verdict == "FAIL"
    assert judge(HF, partly(meta, "embed")).verdict == "FAIL"
    assert judge(HF, partly(phi, "1.mlp")).verdict == "FAIL"


def test_a_layout_for_some_modules_still_binds_where_others_pair_by_content(judge, tmp_path):
    others = ("o_proj", "dense"), ("down_proj", "back")
    report = judge(HF, renamed(phi(HF), *others))
    assert_passes(report)
    assert "by content" in said(report)
    parity_cli.map(tmp_path / "a", tmp_path / "b", tmp_path / "map.toml")
    assert_passes(judge(HF, renamed(phi(HF), *others), map=tmp_path / "map.toml"))
    assert roles(judge(HF, renamed(phi(HF, qkv="qvk"), *others))) == {"k_proj", "v_proj"}
    assert roles(judge(HF, renamed(phi(HF), others[0]))) == {"o_proj", "dense"}


def test_mere_rounding_is_no_slip(judge):
    rounded = {name: weight.astype("f2").astype("f4") for name, weight in megatron(HF).items()}
    assert {cause.code for cause in judge(HF, rounded).causes} == {"cast"}


def test_equal_names_are_compared_as_they_are(judge):
    assert roles(judge(HF, with_rope(HF))) == {"q_proj", "k_proj"}
    assert roles(judge(HF, renamed(with_rope(HF), (r"^model\.", "")))) == {"q_proj", "k_proj"}
    assert judge(HF, HF, map="llama-gguf").verdict == "BLOCKED"
    assert_passes(judge(HF, renamed(HF, ("lm_head", "output"))))


def test_head_counts_are_needed_and_may_come_from_a_map_file(judge, tmp_path):
    blocked = judge(HF, meta(HF), config={})
    assert (blocked.verdict, "config.json" in said(blocked)) == ("BLOCKED", True)
    file = tmp_path / "map.toml"
    file.write_text('use = ["llama-meta"]\nfacts = { heads = 4, kv_heads = 2 }\n')
    assert_passes(judge(HF, meta(HF), config={}, map=file))


def test_head_counts_that_differ_or_do_not_fit_fail(judge, tmp_path):
    assert "q_proj" in roles(judge(HF, meta(HF, 0, 0), config={"num_attention_heads": 5}))
    (tmp_path / "b/params.json").write_text(json.dumps({"n_heads": 4, "n_kv_heads": 4}))
    assert failed(judge(HF, meta(HF))) == {"kv_heads"}


def test_a_tied_head_and_a_padded_vocabulary(judge):
    tied = {name: weight for name, weight in HF.items() if name != "lm_head.weight"}
    whole = tied | {"lm_head.weight": HF["model.embed_tokens.weight"]}
    config = CONFIG | {"tie_word_embeddings": True}
    assert_passes(judge(tied, meta(whole), config))
    assert failed(judge(tied, meta(HF), config)) == {"lm_head.weight"}
    assert_passes(judge(whole, meta(tied)))
    assert_passes(judge(meta(tied), whole))
    assert failed(judge(HF, meta(tied))) == {"lm_head.weight"}
    padded, name = megatron(tied), "embedding.word_embeddings.weight"
    assert_passes(judge(tied, padded | {name: np.pad(padded[name], ((0, 6), (0, 0)))}, config))
    shorter = tied | {"model.embed_tokens.weight": padded[name][:-1]}
    assert judge(padded, shorter, config).verdict == "FAIL"
    assert judge(tied, padded | {name: padded[name][:-1]}, config).verdict == "FAIL"


@pytest.mark.parametrize(("architecture", "permutes"), [("llama", True), ("qwen2", False)])
def test_gguf_permutes_as_its_architecture_does(tmp_path, architecture, permutes):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 3)
    for permuted in (True, False):
        writer = gguf.GGUFWriter(tmp_path / "model.gguf", architecture)
        writer.add_head_count(4)
        writer.add_head_count_kv(2)
        for name, weight in (with_rope(HF) if permuted else HF).items():
            writer.add_tensor(names.get_name(name, (".weight", ".bias")), weight)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        sides = save(tmp_path / "hf", HF), tmp_path / "model.gguf"
        report = parity_cli.compare_checkpoints(*sides, map="auto")
        assert report.verdict == ("PASS" if permuted == permutes else "FAIL")


def test_stacked_experts(judge):
    at = "model.layers.0.mlp.experts"
    gate, up, down = normal(4, 6, 8), normal(4, 6, 8), normal(4, 8, 6)
    stacks = {"gate": gate, "up": up, "down": down}
    apart = {f"{at}.{e}.{p}_proj.weight": s[e] for p, s in stacks.items() for e in range(4)}
    stacked = {f"{at}.gate_up_proj": np.concatenate([gate, up], 1), f"{at}.down_proj": down}
    assert_passes(judge(apart, stacked))
    assert_passes(judge(stacked, apart))
    wrong = judge(apart, stacked | {f"{at}.down_proj": down[[0, 2, 1, 3]]})
    assert failed(wrong) == {f"{at}.1.down_proj.weight", f"{at}.2.down_proj.weight"}
    more = stacked | {f"{at}.down_proj": down[[0, 1, 2, 3, 3]]}
    assert failed(judge(apart, more)) == {f"{at}.down_proj[4]"}


def test_a_layout_is_found_among_thousands_of_names(judge):
    at = "model.layers.0.mlp.experts"
    down = normal(2100, 2, 2)
    apart = {f"{at}.{e}.down_proj.weight": weight for e, weight in enumerate(down)}
    assert "stacked-experts" in said(judge(apart, {f"{at}.down_proj": down}))


def test_gpt2_with_a_square_matrix_left_untransposed(judge):
    shapes = {
        "attn.c_attn": (8, 24),
        "attn.c_proj": (8, 8),
        "mlp.c_fc": (8, 32),
        "mlp.c_proj": (32, 8),
    }
    conv = {f"h.{n}.{part}.weight": normal(*s) for n in range(2) for part, s in shapes.items()}
    linear = {f"transformer.{name}": weight.T for name, weight in conv.items()}
    assert_passes(judge(conv | {"h.0.attn.bias": normal(4, 4)}, linear))
    square = "h.1.attn.c_proj.weight"
    report = judge(conv, linear | {f"transformer.{square}": conv[square]})
    assert (failed(report), report.causes[0].code) == ({square}, "transposed")
    assert "left untransposed" in report.causes[0].message


def test_flax(judge):
    torch = {
        "embed.weight": normal(9, 8),
        "stem.weight": normal(8, 3, 5, 5),
        "blocks.0.norm.weight": normal(8),
        "blocks.0.mix.weight": normal(8, 8),
        "blocks.0.mix.bias": normal(8),
    }
    flax = {
        "params.embed.embedding": torch["embed.weight"],
        "params.stem.kernel": torch["stem.weight"].transpose(2, 3, 1, 0),
        "params.blocks_0.norm.scale": torch["blocks.0.norm.weight"],
        "params.blocks_0.mix.kernel": torch["blocks.0.mix.weight"].T,
        "params.blocks_0.mix.bias": torch["blocks.0.mix.bias"],
    }
    assert_passes(judge(torch, flax))
    report = judge(torch, flax | {"params.blocks_0.mix.kernel": torch["blocks.0.mix.weight"]})
    assert (failed(report), report.causes[0].code) == ({"blocks.0.mix.weight"}, "transposed")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("version = 2", "newer"),
        ('use = ["lama-meta"]', "Did you mean 'llama-meta'"),
        ('rules = [{ from = "a.{n}", to = "b" }]', "same placeholders"),
        ('rules = [{ from = ["a"], to = ["b"] }]', "only one"),
        ('rules = [{ from = "a", to = "b", axes = [0, 0] }]', "each axis once"),
        ('rules = [{ from = "a", to = "b", turn = true }]', "unknown field turn"),
        ("rules = [", "cannot be read"),
    ],
)
def test_a_bad_map_is_a_usage_error(judge, tmp_path, text, problem):
    (tmp_path / "map.toml").write_text(text)
    with pytest.raises(parity_cli.UsageError, match=re.escape(problem)):
        judge(HF, HF, map=tmp_path / "map.toml")


def test_a_misspelt_layout_is_a_usage_error(judge):
    with pytest.raises(parity_cli.UsageError, match="Did you mean 'llama-gguf'"):
        judge(HF, HF, map="lama-gguf")


def test_a_layout_holds_inside_a_larger_model_and_for_fused_projections(judge):
    inner = {f"language_model.{name}": weight for name, weight in HF.items()}
    for baseline in (inner, phi(HF)):
        assert_passes(judge(baseline, meta(HF), CONFIG | {"model_type": "llava"}))
        report = judge(baseline, meta(HF, 0, 0), CONFIG | {"model_type": "llava"})
        assert (report.verdict, report.causes[0].data["fault"]) == ("FAIL", "rope_forgotten")


def test_gguf_is_read_by_its_own_architecture_against_every_layout(tmp_path):
    def written(weights):
        names = renamed(
            weights,
            ("model.embed_tokens", "token_embd"),
            ("model.norm", "output_norm"),
            ("lm_head", "output"),
            ("model.layers", "blk"),
            ("o_proj", "output_proj"),
            (r"self_attn\.(\w+)_proj", r"attn_\1"),
            (r"mlp\.(\w+)_proj", r"ffn_\1"),
            ("input_layernorm", "attn_norm"),
            ("post_attention_layernorm", "ffn_norm"),
        )
        return write_gguf(tmp_path / "llama.gguf", names)

    for kind, weights in (("qwen2", HF), ("phi3", phi(HF)), ("mistral", meta(HF))):
        folder = save(tmp_path / kind, weights, model_type=kind, **CONFIG)
        for converted, verdict in ((with_rope(HF), "PASS"), (HF, "FAIL")):
            sides = folder, written(converted)
            for pair in (sides, sides[::-1]):
                assert parity_cli.compare_checkpoints(*pair, map="auto").verdict == verdict


@pytest.mark.parametrize("convert", [phi, meta])
def test_the_base_may_be_in_the_candidates_layout(judge, tmp_path, convert):
    trained = {name: weight * np.float32(1.001) for name, weight in HF.items()}
    name = "model.layers.1.self_attn.q_proj.weight"
    options = {"base": save(tmp_path / "base", HF), "rtol": 0.05}
    assert_passes(judge(convert(trained), trained, **options))
    assert len(failed(judge(convert(trained), trained | {name: HF[name]}, **options))) == 1
