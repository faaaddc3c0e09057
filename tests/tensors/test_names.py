"""Pairing names, transforming layouts, and the order of tensors in time."""

import shlex

import numpy as np
import pytest

from parity_cli import UsageError
from parity_cli.checks.tensors.order import place_names
from tests.tensors.arrays import check

W = np.arange(24.0).reshape(6, 4)


def layers(template):
    return {template.format(i): W + i for i in range(3)}


def found(result):
    return [(finding.verdict, finding.code, finding.name) for finding in result.findings]


def test_a_name_on_one_side_fails_unless_ignored():
    assert found(check({"a": W, "b": W}, {"a": W})) == [("FAIL", "missing_tensor", "b")]
    assert found(check({"a": W}, {"a": W, "b": W})) == [("FAIL", "extra_tensor", "b")]
    ignored = check({"a": W}, {"a": W, "b": W}, ignore="b")
    assert (ignored.verdict, ignored.not_checked[0].name) == ("PASS", "b")


@pytest.mark.parametrize(
    ("baseline", "candidate", "ignore"),
    [({}, {}, ()), ({}, {"a": W}, ()), ({"a": W}, {"b": W}, ()), ({"a": W}, {"a": W}, "*")],
)
def test_nothing_compared_is_blocked(baseline, candidate, ignore):
    assert check(baseline, candidate, ignore=ignore).verdict == "BLOCKED"


@pytest.mark.parametrize(
    "template",
    [
        "model.layers.{}.attn.weight",
        "blocks.{}.attn.weight",
        "layers.{}.self_attn.weight",
        "layers.{}.attn.matrix",
        "layers.{}.attn.base_layer.weight",
        "layers.{}.weight",
        "transformer.h.{}.attention.weight",
    ],
)
def test_the_suggested_rename_pairs_every_layer(template):
    baseline = {"head": W, **layers("layers.{}.attn.weight")}
    candidate = {"head": W, **layers(template)}
    failed = check(baseline, candidate)
    assert failed.verdict == "FAIL"
    flags = {finding.data["flag"] for finding in failed.findings}
    assert len(flags) == 1
    assert check(baseline, candidate, rename=shlex.split(flags.pop())[1]).verdict == "PASS"


def test_a_rename_applies_to_the_side_that_it_fits():
    old, new = layers("layers.{}.w"), layers("model.layers.{}.w")
    for sides in ((old, new), (new, old)):
        assert check(*sides, rename=r"layers\.(\d)=model.layers.\1").verdict == "PASS"
    on_baseline = {"renames": [{"pattern": "^model.", "to": "", "side": "baseline"}]}
    assert check(old, new, policy=on_baseline).verdict == "BLOCKED"


@pytest.mark.parametrize("rename", ["layers", "(=x", r"layers=\2", r"\d=0"])
def test_a_bad_rename_is_rejected(rename):
    with pytest.raises(UsageError, match="rename"):
        check(layers("layers.{}"), layers("layers.{}"), rename=rename)


def test_wrappers_are_dropped_and_reported():
    wrapped = layers("module._orig_mod.layers.{}._checkpoint_wrapped_module.w")
    result = check(layers("layers.{}.w"), wrapped)
    assert result.verdict == "PASS" and "'_orig_mod.' and 'module.'" in result.notes[0]


def test_dropping_a_wrapper_never_hides_a_tensor():
    assert found(check({"w": W}, {"w": W, "module.w": W + 1})) == [
        ("FAIL", "extra_tensor", "module.w")
    ]


QKV = ["*.q", "*.k", "*.v"]
PARTS = {"0.q": W[:4], "0.k": W[4:5], "0.v": W[5:]}
ROPE = [{"reshape": [3, 2, -1]}, {"permute": [1, 0, 2]}, {"reshape": [6, 4]}]


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    ("baseline", "candidate", "transforms"),
    [
        ({"w": W}, {"w": W.T}, [{"transpose": True}]),
        ({"w": W}, {"w": W.reshape(-1)}, [{"reshape": [-1, 4]}]),
        ({"w": W[:, :3]}, {"w": W}, [{"trim": 3, "axis": -1}]),
        ({"w": W}, {"w": W[:5]}, [{"trim": 5, "side": "baseline"}]),
        ({"w": W.reshape(3, 2, 4).swapaxes(0, 1).reshape(6, 4)}, {"w": W}, ROPE),
        (PARTS, {"0.qkv": W}, [{"match": "*.qkv", "split": QKV, "sizes": [4, 1, 1]}]),
        ({"0.qkv": W}, PARTS, [{"match": "*.qkv", "concatenate": QKV}]),
    ],
)
def test_a_transform_makes_layouts_agree_and_hides_no_fault(baseline, candidate, transforms):
    policy = {"transforms": [{"match": "*", **transform} for transform in transforms]}
    assert check(baseline, candidate).verdict != "PASS"
    assert check(baseline, candidate, policy=policy).verdict == "PASS"
    faulty = {name: np.where(array == 18, -1, array) for name, array in candidate.items()}
    finding = check(baseline, faulty, policy=policy).findings[0]
    assert baseline[finding.name][finding.data["index"]] == 18


@pytest.mark.parametrize(
    "transform",
    [
        {},
        {"reshape": [5, -1]},
        {"permute": [0, 0]},
        {"trim": 1, "axis": 2},
        {"split": list("abcd")},
    ],
)
def test_a_transform_that_does_not_fit_is_rejected(transform):
    with pytest.raises(UsageError, match="transform"):
        check(W, W, policy={"transforms": [{"match": "w", **transform}]})


@pytest.mark.parametrize(
    ("candidate", "advice"), [(W.T, "transpose"), (W[:5], "trim = 5"), (W[None], "reshape")]
)
def test_a_shape_mismatch_suggests_the_transform(candidate, advice):
    finding = check(W, candidate).findings[0]
    assert finding.code == "shape_mismatch" and advice in finding.details["next"]


FORWARD = ["embed", "layers.2.attn", "layers.2.mlp", "layers.2", "layers.10", "norm", "lm_head"]
ACTIVATIONS = [f"act/{module}" for module in FORWARD]
BACKWARD = [
    name
    for module in reversed(FORWARD)
    for name in (f"act_grad/{module}", f"grad/{module}.weight")
    if name != "grad/layers.2.weight"
]


def in_time(names, ordered):
    places = place_names(names, ordered=ordered, step=1, default=None)
    return sorted(names, key=lambda name: places[name].moment)


@pytest.mark.parametrize(
    ("names", "ordered"),
    [
        pytest.param([*ACTIVATIONS, "loss", *BACKWARD], True, id="as-computed"),
        pytest.param([*ACTIVATIONS, *BACKWARD[::-1], "loss"], True, id="as-listed"),
        pytest.param(sorted([*ACTIVATIONS, "loss", *BACKWARD]), False, id="no-order"),
    ],
)
def test_backward_runs_through_the_modules_in_reverse(names, ordered):
    assert in_time(names, ordered) == [*ACTIVATIONS, "loss", *BACKWARD]


def test_gradients_alone_are_put_in_backward_order():
    gradients = [name for name in BACKWARD if name.startswith("grad/")]
    assert in_time(gradients, True) == in_time(gradients[::-1], True) == gradients


def test_the_first_finding_is_the_earliest_and_the_last_agreement_precedes_it():
    result = check({"z": W, "y": W, "x": W}, {"x": W + 9, "y": W + 1, "z": W})
    assert ([f.name for f in result.findings], result.last_agreed.name) == (["y", "x"], "z")
