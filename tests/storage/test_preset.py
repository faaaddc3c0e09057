"""`--preset storage` passes a right rounding, and fails small damage where it lies."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
import safetensors
from safetensors.numpy import save_file

from parity_cli import compare_checkpoints
from parity_cli.numerics import tiling
from tests.command import FIXTURES
from tests.storage.files import by_storage, findings, notes, weights, write_gguf

MODEL = {"a.weight": weights(0), "b.weight": weights(1), "c.weight": weights(2)}
QUANTISED = FIXTURES / "quantised"
REAL = sorted(path.parent.name for path in QUANTISED.glob("*/config.json"))
FP8 = ml_dtypes.float8_e4m3fn


def saved(path, tensors):
    path.parent.mkdir(exist_ok=True)
    save_file({name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}, path)
    return path


@pytest.fixture
def plain(tmp_path):
    return saved(tmp_path / "plain.safetensors", MODEL)


def scale_by(factor, where=(20, 3)):
    def damage(blocks):
        blocks[where][..., :2].view("f2")[...] *= factor

    return damage


def shuffle(blocks):
    blocks[20, 3, -16:] = blocks[20, 4, -16:]


def coarse_and_empty(blocks):
    blocks[20, 3] = 0
    blocks[20, 3, :2].view("f2")[...] = 100


DAMAGE = {
    "a zeroed row": lambda blocks: blocks[20].fill(0),
    "a zeroed block": lambda blocks: blocks[20, 3].fill(0),
    "a scale too large": scale_by(1.15),
    "a scale too small": scale_by(0.85),
    "a scale of the other sign": scale_by(-1),
    "other codes": shuffle,
    "a huge scale": coarse_and_empty,
}


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q5_0", "Q5_1", "Q4_0", "Q4_1", "MXFP4"])
def test_a_right_gguf_file_passes_and_is_ranked(tmp_path, plain, kind):
    path = write_gguf(tmp_path / "m.gguf", MODEL, kind)
    report = by_storage(plain, path)
    errors = [row["rel_l2"] for row in report.checks[0].data["ranking"]]
    assert report.verdict == "PASS"
    assert len(errors) == 3 and errors == sorted(errors, reverse=True)
    assert "did more than round" not in notes(report)
    assert compare_checkpoints(plain, path).verdict == "FAIL"


@pytest.mark.parametrize("kind", ["Q8_0", "Q5_1", "Q4_0"])
@pytest.mark.parametrize("fault", DAMAGE)
def test_local_damage_fails_at_its_row(tmp_path, plain, kind, fault, monkeypatch):
    monkeypatch.setattr(tiling, "TILE_BYTES", 1 << 16)

    def damage(name, blocks):
        if name == "b.weight":
            DAMAGE[fault](blocks)

    report = by_storage(plain, write_gguf(tmp_path / "m.gguf", MODEL, kind, damage=damage))
    assert findings(report) == [("out_of_tolerance", "b.weight")]
    assert report.checks[0].findings[0].data["index"][0] == 20


@pytest.mark.parametrize("damaged", [["b.weight"], list(MODEL)])
@pytest.mark.parametrize(("kind", "factor"), [("Q8_0", 1.01), ("Q4_0", 1.07), ("Q4_0", 0.88)])
def test_damage_all_over_is_not_taken_for_a_clever_quantiser(
    tmp_path, plain, damaged, kind, factor
):
    def damage(name, blocks):
        if name in damaged:
            scale_by(factor, ...)(blocks)

    report = by_storage(plain, write_gguf(tmp_path / "m.gguf", MODEL, kind, damage=damage))
    assert [name for _, name in findings(report)] == damaged


def test_an_importance_matrix_widens_the_limit_and_the_report_says_so(tmp_path, plain):
    def judged(damage):
        imatrix = {"quantize.imatrix.file": "imatrix.gguf"}
        path = write_gguf(
            tmp_path / "m.gguf", MODEL, "Q4_0", damage=lambda _, b: damage(b), metadata=imatrix
        )
        return by_storage(plain, path)

    assert judged(scale_by(0.85)).verdict == "PASS"
    assert "did more than round" in notes(judged(scale_by(0.85)))
    for damage in (DAMAGE["a zeroed block"], scale_by(2), scale_by(0.6, 20), coarse_and_empty):
        assert judged(damage).verdict == "FAIL"


def test_blocks_of_zeros_constants_and_dust_pass(tmp_path):
    odd = np.zeros((32, 256), "f4")
    odd[1], odd[2], odd[3, ::32], odd[4:20] = 0.37, weights()[0] * 1e-6, 900, weights()[:16] * 1e-3
    baseline = saved(tmp_path / "odd.safetensors", {"w": odd})
    for kind in ("Q8_0", "Q4_0", "Q4_1", "F16"):
        assert (
            by_storage(baseline, write_gguf(tmp_path / "m.gguf", {"w": odd}, kind)).verdict
            == "PASS"
        )


def test_the_limit_follows_a_transposed_view(tmp_path):
    baseline = saved(tmp_path / "b.safetensors", {name: w.T for name, w in MODEL.items()})
    policy = {"transforms": [{"match": "*", "transpose": True}]}
    right = write_gguf(tmp_path / "right.gguf", MODEL, "Q4_0")
    wrong = write_gguf(tmp_path / "wrong.gguf", MODEL, "Q4_0", damage=lambda _, b: scale_by(1.2)(b))
    assert by_storage(baseline, right, policy=policy).verdict == "PASS"
    assert by_storage(baseline, wrong, policy=policy).checks[0].findings[0].data["index"][1] == 20


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, FP8])
def test_a_cast_must_give_the_nearest_value(tmp_path, plain, dtype):
    cast = {name: tensor.astype(dtype) for name, tensor in MODEL.items()}
    right = saved(tmp_path / "right.safetensors", cast)
    assert by_storage(plain, right).verdict == "PASS"
    cast["c.weight"].view(f"u{np.dtype(dtype).itemsize}")[4, 4] += 2
    wrong = saved(tmp_path / "wrong.safetensors", cast)
    assert findings(by_storage(plain, wrong)) == [("out_of_tolerance", "c.weight")]
    assert findings(by_storage(right, wrong)) == [("out_of_tolerance", "c.weight")]


def load(folder):
    dtypes = {"F16": "f2", "F32": "f4", "I8": "i1", "I32": "i4", "I64": "i8", "F8_E4M3": FP8}
    stored = safetensors.deserialize((folder / "model.safetensors").read_bytes())
    return {n: np.frombuffer(t["data"], dtypes[t["dtype"]]).reshape(t["shape"]) for n, t in stored}


def edited(tmp_path, name, edit):
    folder = shutil.copytree(QUANTISED / name, tmp_path / name, dirs_exist_ok=True)
    tensors = {key.removeprefix("layer."): tensor.copy() for key, tensor in load(folder).items()}
    edit(tensors)
    saved(folder / "model.safetensors", {f"layer.{key}": t for key, t in tensors.items()})
    return folder


@pytest.mark.parametrize("name", REAL)
def test_what_each_library_wrote_passes_until_one_scale_is_wrong(tmp_path, name, monkeypatch):
    def one_scale(tensors):
        scales = tensors.get("scales", tensors.get("weight_scale"))
        scales.flat[scales.size // 3] *= 2 if "gptq" in name else 1.25

    assert by_storage(QUANTISED / "plain", QUANTISED / name).verdict == "PASS"
    monkeypatch.setattr(tiling, "TILE_BYTES", 40_000)  # tiles that start inside a word or a block
    report = by_storage(QUANTISED / "plain", QUANTISED / name)
    assert report.verdict == "PASS"
    assert ("did more than round" in notes(report)) == ("gptq" in name)
    report = by_storage(QUANTISED / "plain", edited(tmp_path, name, one_scale))
    assert findings(report) == [("out_of_tolerance", "layer.weight")]


def test_gptq_zeros_that_are_off_by_one_fail(tmp_path):
    def second_version(tensors):
        tensors["qzeros"].view("u4")[...] += 0x11111111

    folder = edited(tmp_path, "gptq-4", second_version)
    assert by_storage(QUANTISED / "plain", folder).verdict == "FAIL"
    config = {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    assert by_storage(QUANTISED / "plain", folder).verdict == "PASS"
    assert compare_checkpoints(QUANTISED / "gptq-4", folder).verdict == "PASS"


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("gptq-4", lambda tensors: tensors.pop("scales")),
        ("gptq-4", lambda tensors: tensors["g_idx"].fill(9)),
        ("packed-4", lambda tensors: tensors["weight_shape"].fill(7)),
        ("packed-4", lambda tensors: tensors.update(weight_global_scale=np.ones(1, "f4"))),
        ("int8", lambda tensors: tensors.update({"weight.absmax": np.ones(1, "f4")})),
    ],
)
def test_an_unknown_packing_is_blocked_but_compares_with_its_like(tmp_path, name, edit):
    folder = edited(tmp_path, name, edit)
    assert findings(by_storage(QUANTISED / "plain", folder)) == [("unsupported", "layer.weight")]
    assert compare_checkpoints(folder, folder).verdict == "PASS"


def test_fp8_experts_with_short_last_blocks_and_activation_scales(tmp_path):
    experts = np.stack([weights(seed, (192, 160)) for seed in range(2)])
    padded = np.pad(abs(experts), ((0, 0), (0, 64), (0, 96))).reshape(2, 2, 128, 2, 128)
    scales = padded.max(axis=(2, 4)) / 448
    codes = (experts / scales.repeat(128, 1).repeat(128, 2)[:, :192, :160]).astype(FP8)
    baseline = saved(tmp_path / "b.safetensors", {"mlp.up": experts})

    def judged():
        tensors = {"mlp.up": codes, "mlp.up_scale_inv": scales, "mlp.input_scale": np.ones(1, "f4")}
        return by_storage(baseline, saved(tmp_path / "c.safetensors", tensors))

    assert judged().verdict == "PASS"
    assert judged().checks[0].not_checked[0].name == "mlp.input_scale"
    scales[1, 1, 0] *= 1.04
    assert judged().checks[0].findings[0].data["index"][0] == 1


def test_a_scale_far_too_coarse_does_not_excuse_its_own_error(tmp_path, plain):
    tensors = {}
    for name, weight in MODEL.items():
        scale = abs(weight).max(axis=1, keepdims=True) / 127 * 8
        tensors |= {name: (weight / scale).round().astype("i1"), f"{name}_scale": scale}
    assert by_storage(plain, saved(tmp_path / "c.safetensors", tensors)).verdict == "FAIL"


def test_scaled_channels_pass_only_if_both_places_got_each_factor(tmp_path):
    attention = [f"self_attn.{kind}_proj" for kind in "qkvo"]
    mlp = [f"mlp.{kind}_proj" for kind in ("gate", "up", "down")]
    random = np.random.default_rng(0)
    layer = {name: weights(at, (128, 128)) for at, name in enumerate(attention + mlp)}
    layer |= {f"{name}_layernorm": np.ones(128, "f4") for name in ("input", "post_attention")}
    baseline = saved(tmp_path / "b.safetensors", {f"0.{n}.weight": w for n, w in layer.items()})
    readers = {"input_layernorm": attention[:3], "post_attention_layernorm": mlp[:2]}
    for writer, names in (readers | {attention[2]: attention[3:], mlp[1]: mlp[2:]}).items():
        factors = np.exp(random.normal(size=128) * 0.4).astype("f4")
        layer[writer] = (layer[writer].T / factors).T
        layer |= {name: layer[name] * factors for name in names}
    tensors = {f"0.{name}.weight": weight for name, weight in layer.items()}
    for name in (f"0.{name}.weight" for name in attention + mlp):
        scale = tensors[f"{name}_scale"] = abs(tensors[name]).max(axis=1, keepdims=True) / 127
        tensors[name] = (tensors[name] / scale).round().astype("i1")

    def failed(name, factor):
        wrong = tensors[name].copy()
        wrong[5] *= factor
        report = by_storage(baseline, saved(tmp_path / "c.safetensors", tensors | {name: wrong}))
        return {name.split(".", 1)[1].removesuffix(".weight") for _, name in findings(report)}

    assert failed("0.input_layernorm.weight", 1) == set()
    assert failed("0.input_layernorm.weight", 1.3) == set(attention[:3])
    assert "input_layernorm" in failed("0.input_layernorm.weight", 0)
    assert failed("0.mlp.up_proj.weight_scale", 1.3) == {"mlp.down_proj"}
    assert "mlp.up_proj" in failed("0.mlp.up_proj.weight_scale", 0)


@pytest.mark.parametrize(("kind", "moved"), [("Q8_0", 0.004), ("Q5_1", 0.02), ("Q4_0", 0.05)])
def test_the_rounding_of_slightly_different_weights_fails(tmp_path, plain, kind, moved):
    noise = np.random.default_rng(3).normal(size=(48, 256)).astype("f4") * moved
    other = {name: w + noise * w.std(axis=1, keepdims=True) for name, w in MODEL.items()}
    assert by_storage(plain, write_gguf(tmp_path / "m.gguf", other, kind)).verdict == "FAIL"
    halved = {name: w.astype(ml_dtypes.bfloat16).astype("f4") for name, w in MODEL.items()}
    assert by_storage(plain, write_gguf(tmp_path / "m.gguf", halved, kind)).verdict == "PASS"


def flip_the_sign_of_a_large_value(blocks):
    codes = blocks[20, 3, 2:]
    at = np.argsort(abs((codes & 15).astype(int) - 8))[-2]
    codes[at] = codes[at] & 0xF0 | 16 - (codes[at] & 15)


@pytest.mark.parametrize("damage", [scale_by(0.5), flip_the_sign_of_a_large_value])
def test_an_importance_matrix_excuses_no_halved_scale_or_wrong_value(tmp_path, plain, damage):
    path = write_gguf(
        tmp_path / "m.gguf",
        MODEL,
        "Q4_0",
        damage=lambda name, blocks: name == "b.weight" and damage(blocks),
        metadata={"quantize.imatrix.file": "imatrix.gguf"},
    )
    report = by_storage(plain, path)
    assert findings(report) == [("out_of_tolerance", "b.weight")]
    row, column = report.checks[0].findings[0].data["index"]
    assert (row, column // 32) == (20, 3)


def test_a_quantiser_that_clips_is_held_to_the_nearest_value_elsewhere(tmp_path, plain):
    tensors = {}
    for name, weight in MODEL.items():
        scale = 0.95 * abs(weight).max(axis=1, keepdims=True) / 127
        codes = (weight / scale).round().clip(-127, 127).astype("i1")
        tensors |= {name: codes, f"{name}_scale": scale}
    report = by_storage(plain, saved(tmp_path / "c.safetensors", tensors))
    assert report.verdict == "PASS" and "did more than round" in notes(report)
    tensors["b.weight"][20, 7] += 2
    report = by_storage(plain, saved(tmp_path / "c.safetensors", tensors))
    assert [found.data["index"] for found in report.checks[0].findings] == [(20, 7)]
