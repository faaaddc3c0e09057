import ml_dtypes
import numpy as np
import pytest

import parity_cli
from parity_cli.numerics.fingerprint import fingerprint, slice_digests
from parity_cli.numerics.fingerprint import fused as sum_of
from parity_cli.readers.tensors import from_array
from tests.maps.layouts import exchanged, fused, llama, phi, renamed, unknown, with_rope
from tests.maps.reading import assert_passes, failed, said

HF = llama(layers=6, bias=True)
QKV = ["q_proj", "k_proj", "v_proj"]


def transposed(weights):
    return {name: weight.T if "_proj" in name else weight for name, weight in weights.items()}


def stacked(weights):
    """As a scan over the layers holds them."""
    first = [name for name in weights if ".0." in name]
    stacks = {
        name.replace(".0.", "."): np.stack(
            [weights[name.replace(".0.", f".{n}.")] for n in range(6)]
        )
        for name in first
    }
    return stacks | {name: weight for name, weight in weights.items() if "layers" not in name}


def counted_from_one(weights):
    return renamed(weights, (r"\.(\d)\.", lambda found: f".{int(found[1]) + 1}."))


CONVERSIONS = {
    "renamed": lambda weights: weights,
    "transposed": transposed,
    "rope": with_rope,
    "fused": phi,
    "grouped": lambda weights: transposed(fused(with_rope(weights), QKV, "all_proj", 2)),
    "stacked": stacked,
    "fused and stacked": lambda weights: stacked(phi(weights)),
    "renumbered": counted_from_one,
}


@pytest.mark.parametrize("grain", ["float32", "float16", "bfloat16"])
def test_a_fingerprint_survives_reordering_splitting_and_casting(grain):
    values = np.random.default_rng(0).normal(size=(900, 700)).astype("f4")
    cast = values.astype(getattr(ml_dtypes, grain, grain))
    whole = fingerprint(from_array(values), grain)
    assert whole == sum_of(fingerprint(from_array(part), grain) for part in (cast[9:].T, cast[:9]))
    assert int(slice_digests(from_array(cast), grain)[1].sum()) == whole.digest
    cast[5, 5] += 1
    assert whole != fingerprint(from_array(cast), grain)


@pytest.mark.parametrize("kind", CONVERSIONS)
def test_a_conversion_passes_and_its_written_map_is_short(judge, tmp_path, kind):
    converted = unknown(CONVERSIONS[kind](HF))
    for sides in ((HF, converted), (converted, HF)):
        report = judge(*sides)
        assert_passes(report)
        assert "cannot tell whether the other code reads them so" in said(report)
        found = parity_cli.map(tmp_path / "a", tmp_path / "b", tmp_path / "map.toml")
        assert found.text.count("from =") <= 15, found.text
        again = judge(*sides, map=tmp_path / "map.toml")
        assert_passes(again)
        assert (again.checks[0].compared, "cannot tell" in said(again)) == (len(HF), True)


@pytest.mark.parametrize("kind", CONVERSIONS)
def test_what_breaks_its_rule_fails_there(judge, kind):
    def places(weights):
        return {
            ".".join(name.split(".")[2:5])
            for name in failed(judge(HF, unknown(CONVERSIONS[kind](weights))))
        }

    assert {place[0] for place in places(exchanged(HF, ".1.", ".4."))} == {"1", "4"}
    assert places(exchanged(HF, "3.mlp.gate", "3.mlp.up")) == {"3.mlp.gate_proj", "3.mlp.up_proj"}
    square = "model.layers.2.self_attn.o_proj.weight"
    assert places(HF | {square: HF[square].T}) == {"2.self_attn.o_proj"}
    assert places(HF | {square: np.zeros_like(HF[square])}) == {"2.self_attn.o_proj"}
    norm = "model.layers.5.input_layernorm.weight"
    assert places(HF | {norm: 0 * HF[norm]}) == {"5.input_layernorm.weight"}


@pytest.mark.parametrize("layers", [2, 3, 7])
@pytest.mark.parametrize("kind", ["renamed", "fused", "renumbered"])
def test_layers_in_another_order_never_pass(judge, kind, layers):
    weights = llama(layers)
    rotated = renamed(weights, (r"\.(\d)\.", lambda found: f".{(int(found[1]) + 1) % layers}."))
    backwards = renamed(weights, (r"\.(\d)\.", lambda found: f".{layers - 1 - int(found[1])}."))
    for wrong in (rotated, backwards, exchanged(weights, "1.mlp.gate", "1.mlp.up")):
        assert judge(weights, unknown(CONVERSIONS[kind](wrong))).verdict == "FAIL"


def test_a_tensor_without_its_partner_fails(judge):
    converted = unknown(HF)
    assert failed(
        judge(HF, converted | {"spare": converted["trunk.blocks.0.ff.up_map.weight"]})
    ) == {"spare"}
    assert len(failed(judge(HF, renamed(converted, (r"4\.ff\.up_map", "4.ff.upper"))))) == 2
    assert len(failed(judge(HF, renamed(converted, (r"\.5\.", ".6."))))) == 24
    del converted["trunk.blocks.3.pre.weight"]
    assert failed(judge(HF, converted)) == {"model.layers.3.input_layernorm.weight"}


def test_one_changed_element_of_a_tensor_with_no_family_is_placed(judge):
    head = HF["lm_head.weight"].copy()
    head[40, 7] += 0.01
    (finding,) = judge(HF, unknown(HF | {"lm_head.weight": head})).checks[0].findings
    assert (finding.name, tuple(finding.data["index"])) == ("lm_head.weight", (40, 7))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_cast_pairs_and_is_judged_by_the_usual_limits(judge, dtype):
    cast = {
        n: w.astype(dtype) if w.ndim > 1 else w for n, w in unknown(transposed(phi(HF))).items()
    }
    assert {found.code for found in judge(HF, cast).checks[0].findings} == {"dtype_mismatch"}
    assert_passes(judge(HF, cast, preset="dtype", allow_cast=True))


def test_zero_biases_follow_their_weights(judge):
    fresh = {name: 0 * weight if "bias" in name else weight for name, weight in HF.items()}
    assert_passes(judge(fresh, unknown(fused(fresh, QKV, "all_proj", 2))))
    assert_passes(judge(fresh, unknown(fresh)))


def test_a_head_that_one_side_ties(judge):
    tied = {name: weight for name, weight in HF.items() if name != "lm_head.weight"}
    assert_passes(judge(tied, unknown(tied | {"lm_head.weight": HF["model.embed_tokens.weight"]})))
    assert failed(judge(tied, unknown(HF))) == {"readout.weight"}


def test_rename_hints_rest_on_values(judge):
    moved = renamed(HF, ("gate_proj", "w_a"), ("up_proj", "gate"))
    partners = {f.name: f.data["likely"] for f in judge(HF, moved, map=None).checks[0].findings}
    assert partners["model.layers.0.mlp.up_proj.weight"] == "model.layers.0.mlp.gate.weight"
    other = renamed(llama(layers=6, bias=True, seed=1), ("gate_proj", "w_a"))
    assert not any("flag" in found.data for found in judge(HF, other, map=None).checks[0].findings)


def test_a_rule_that_only_makes_the_numbers_agree_says_so(judge):
    assert "only makes the numbers agree" in judge(HF, with_rope(HF), map=None).causes[0].rule


@pytest.mark.parametrize(
    "spelling",
    [
        [(r"blocks\.", "h"), (r"\.", "/")],
        [(r"blocks\.", "L"), (r"\.", "_")],
        [(r"\.", "-")],
        [(r"\.(\d)", r".0\1")],
    ],
)
def test_layer_numbers_count_however_they_are_spelt(judge, spelling):
    assert_passes(judge(HF, renamed(unknown(HF), *spelling)))
    assert judge(HF, renamed(unknown(exchanged(HF, ".1.", ".2.")), *spelling)).verdict == "FAIL"


def test_serial_numbers_are_held_to_an_order_only_if_they_have_one(judge):
    def numbered(weights, order):
        return {f"tensor_{at}": weight for at, weight in zip(order, weights.values(), strict=True)}

    assert_passes(judge(HF, numbered(HF, range(len(HF)))))
    assert judge(HF, numbered(exchanged(HF, ".1.", ".2."), range(len(HF)))).verdict == "FAIL"
    shuffled = judge(HF, numbered(HF, np.random.default_rng(0).permutation(len(HF))))
    assert_passes(shuffled)
    assert "no rule over layers" in said(shuffled)


def test_weights_that_moved_a_little_pair_and_are_judged_by_the_limit(judge):
    random = np.random.default_rng(0)
    moved = {n: w * random.uniform(0.999, 1.001, w.shape).astype("f4") for n, w in HF.items()}
    assert_passes(judge(HF, unknown(transposed(moved)), rtol=2e-3))
    assert judge(HF, unknown(transposed(moved)), rtol=5e-4).verdict == "FAIL"


def port(weights):
    return renamed(unknown(weights), ("embed_tokens", "wte"))


@pytest.mark.parametrize(
    ("slipped", "where"),
    [
        (exchanged(HF, "gate", "up"), {"gate_proj", "up_proj"}),
        (exchanged(HF, "k_proj", "v_proj"), {"k_proj", "v_proj"}),
        (exchanged(HF, "model.embed_tokens", "lm_head"), {"embed_tokens", "lm_head"}),
        (phi(HF, qkv="qvk"), {"k_proj", "v_proj"}),
        (phi(HF, mlp=("up", "gate")), {"gate_proj", "up_proj"}),
    ],
)
def test_a_slip_in_every_layer_fails_where_the_names_tell_the_roles(judge, slipped, where):
    assert {name.split(".")[-2] for name in failed(judge(HF, port(slipped)))} == where
    assert judge(port(slipped), HF).verdict == "FAIL"


def test_square_kernels_are_transposed_like_the_others(judge):
    turned = transposed(HF)
    left = turned | {name: weight for name, weight in HF.items() if "o_proj" in name}
    right, wrong = (port(renamed(w, ("proj.weight", "proj.kernel"))) for w in (turned, left))
    assert_passes(judge(HF, right))
    assert failed(judge(HF, wrong)) == {name for name in HF if "o_proj" in name}


def test_a_module_that_one_side_lacks_is_named_but_a_lost_layer_is_not_excused(judge):
    pooled = HF | {"pooler.dense.weight": np.arange(6, dtype="f4")}
    assert "no pooler: if that is meant, add --ignore 'pooler.*'" in said(judge(pooled, port(HF)))
    assert_passes(judge(pooled, port(HF), ignore="pooler.*"))
    short = {name: weight for name, weight in HF.items() if ".5." not in name}
    assert "if that is meant" not in said(judge(HF, port(short)))


def test_equal_norms_pair_in_a_stack_whose_name_has_a_number(judge):
    names = ("input_layernorm", "norm1"), ("post_attention_layernorm", "norm2")
    assert_passes(judge(HF, unknown(renamed(stacked(HF), *names))))


NORMED = {n: w * (1 + at / 64) for at, (n, w) in enumerate(HF.items())}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (("gate_proj", "up_proj"), ("gateProj", "upProj")),
        (("gate_proj", "up_proj"), ("w1", "w3")),
        (("gate_proj", "up_proj"), ("wi_0", "wi_1")),
        (("gate_proj", "up_proj"), ("gate.linear", "up.linear")),
        (("k_proj", "v_proj"), ("KeyLayer", "ValueLayer")),
        (("input_layernorm", "post_attention_layernorm"), ("ln_1", "ln_2")),
    ],
)
def test_roles_are_known_however_they_are_spelt(judge, ours, theirs):
    right, wrong = (
        port(renamed(weights, *zip(ours, theirs, strict=True)))
        for weights in (NORMED, exchanged(NORMED, *ours))
    )
    assert_passes(report := judge(NORMED, right))
    assert ours[0] not in str(report.checks[0].not_checked)
    assert {name.split(".")[-2] for name in failed(judge(NORMED, wrong))} == set(ours)


def test_tensors_that_only_their_values_pair_are_listed_with_their_partners(judge):
    names = ("gate_proj", "left"), ("up_proj", "right")
    item = judge(HF, port(renamed(HF, *names))).checks[0].not_checked[0]
    assert "gate_proj" in item.name and "up_proj" in item.name
    assert item.reason.index("left") < item.reason.index("right")
