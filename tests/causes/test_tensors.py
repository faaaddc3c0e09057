import ml_dtypes
import numpy as np
import pytest

from parity_cli import compare
from parity_cli.diagnose import fetch_limit
from parity_cli.diagnose.tensors import examiner as tensors
from parity_cli.numerics import samples
from tests.causes.runs import compare_tensors, compared, found, noisy, save, through, weights
from tests.tensor_files.servers import web_server

Q, UP, CONV, BIAS = (
    f"layers.1.{name}" for name in ("attn.q.weight", "mlp.up.weight", "conv.weight", "attn.q.bias")
)
NOISE = pytest.mark.parametrize("noise", [0, 1e-7, 4e-3], ids=["exact", "fp32", "bf16"])


def with_part(tensor, part, value):
    tensor = tensor.copy()
    tensor[part] = value
    return tensor


def regrouped(tensor, *sizes):
    return tensor.reshape(*sizes, -1).swapaxes(1, 2).reshape(tensor.shape)


UNDOABLE = {
    "square": (Q, "transposed", lambda t: t.T),
    "oblong": (UP, "transposed", lambda t: t.T),
    "old shape": (UP, "transposed", lambda t: t.T.reshape(t.shape)),
    "column-major": (UP, "transposed", lambda t: t.reshape(t.shape[::-1]).T),
    "channels": (CONV, "transposed", lambda t: t.swapaxes(0, 1)),
    "channels last": (CONV, "transposed", lambda t: t.transpose(2, 3, 1, 0)),
    "gate and up": (UP, "permuted", lambda t: regrouped(t, 1, 2, 48)),
    "rope": (Q, "permuted", lambda t: regrouped(t, 4, 8, 2)),
    "rope bias": (BIAS, "permuted", lambda t: regrouped(t, 4, 8, 2)),
    "qkv heads": (UP, "permuted", lambda t: regrouped(t, 1, 3, 4)),
    "columns": (UP, "permuted", lambda t: regrouped(t.T, 1, 32, 2).T),
    "shards": (UP, "permuted", lambda t: np.concatenate([np.split(t, 4)[i] for i in (2, 0, 3, 1)])),
    "uneven shards": (UP, "permuted", lambda t: np.roll(t, 7, axis=1)),
    "padded": ("embed.weight", "localized", lambda t: np.pad(t, [(0, 28), (0, 0)])),
    "trimmed": ("embed.weight", "localized", lambda t: t[:97]),
}
FINAL = {
    "shuffled rows": (UP, "permuted", lambda t: np.random.default_rng(0).permutation(t)),
    "shuffled": (
        Q,
        "permuted",
        lambda t: np.random.default_rng(0).permutation(t.ravel()).reshape(t.shape),
    ),
    "zeros": (Q, "zeroed", np.zeros_like),
    "zero shard": (UP, "zeroed", lambda t: with_part(t, np.s_[72:], 0)),
    "zero box": (UP, "zeroed", lambda t: with_part(t, np.s_[8:24, 16:32], 0)),
    "element": (UP, "localized", lambda t: with_part(t, (5, 7), 0.5)),
    "nan": (UP, "localized", lambda t: with_part(t, (5, 7), np.nan)),
    "row": (UP, "localized", lambda t: with_part(t, 9, weights(seed=7)[Q][0])),
    "one shard": (UP, "localized", lambda t: with_part(t, np.s_[:, 32:], 2 * t[:, 32:])),
    "doubled": (Q, "scaled", lambda t: 2 * t),
    "slightly scaled": (Q, "scaled", lambda t: 1.05 * t),
    "negated": (BIAS, "scaled", lambda t: -t),
    "plus one": (BIAS, "offset", lambda t: t + 1),
}


@NOISE
@pytest.mark.parametrize(("name", "code", "fault"), FINAL.values(), ids=FINAL)
def test_a_fault_is_named_under_noise(tmp_path, name, code, fault, noise):
    baseline = weights()
    candidate = noisy(baseline | {name: fault(baseline[name])}, noise)

    report = compare_tensors(tmp_path, baseline, candidate)

    assert found(report) == [(code, name)]
    assert report.causes[0].rule is None


@pytest.mark.parametrize("noise", [0, 4e-3], ids=["exact", "bf16"])
@pytest.mark.parametrize(("name", "code", "fault"), UNDOABLE.values(), ids=UNDOABLE)
def test_the_printed_rule_undoes_a_converters_fault(tmp_path, name, code, fault, noise):
    baseline = weights()
    candidate = noisy(baseline | {name: fault(baseline[name])}, noise)
    limit = {"rtol": 10 * noise} if noise else {}

    report = compare_tensors(tmp_path, baseline, candidate, **limit)

    assert found(report) == [(code, name)]
    assert compared(tmp_path, report.causes[0].rule, **limit).verdict == "PASS"


@pytest.mark.parametrize("layers", [(0, 1, 2), (0, 2)], ids=["all", "some"])
def test_one_rule_covers_just_the_layers_that_need_it(tmp_path, layers):
    baseline = weights()
    names = [f"layers.{layer}.attn.q.weight" for layer in layers]
    candidate = baseline | {name: regrouped(baseline[name], 4, 8, 2) for name in names}

    (cause,) = compare_tensors(tmp_path, baseline, candidate).causes

    assert (cause.data["tensors"], "layers.*." in cause.rule) == (len(layers), len(layers) == 3)
    assert compared(tmp_path, cause.rule).verdict == "PASS"


def test_several_faults_of_one_conversion_each_get_their_rule(tmp_path):
    baseline = weights()
    candidate = {n: t.T if "up" in n else t for n, t in baseline.items()}
    candidate["embed.weight"] = np.pad(baseline["embed.weight"], [(0, 4), (0, 0)])
    candidate = {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in candidate.items()}

    report = compare_tensors(tmp_path, baseline, candidate)

    assert sorted(cause.code for cause in report.causes) == ["cast", "localized", "transposed"]
    assert compared(tmp_path, "\n".join(cause.rule for cause in report.causes)).verdict == "PASS"


@pytest.mark.parametrize("before", [0, 1e-7])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e5m2"])
def test_a_cast_is_named_and_allowed_by_its_rule(tmp_path, dtype, before):
    baseline = weights()
    candidate = {name: through(t, dtype) for name, t in noisy(baseline, before).items()}

    (cause,) = compare_tensors(tmp_path, baseline, candidate).causes

    assert (cause.code, cause.data["dtype"]) == ("cast", dtype)
    assert compared(tmp_path, cause.rule).verdict == "PASS"


def test_swapped_layers_are_undone_by_renames(tmp_path):
    baseline = weights()
    candidate = {
        name.replace("s.0.", "s.x.").replace("s.2.", "s.0.").replace("s.x.", "s.2."): tensor
        for name, tensor in baseline.items()
    }

    (cause,) = compare_tensors(tmp_path, baseline, candidate).causes

    assert (cause.code, cause.data["misplaced"]) == ("swapped", 8)
    assert compared(tmp_path, cause.rule).verdict == "PASS"


@NOISE
def test_an_overwritten_tensor_is_swapped_and_has_no_rule(tmp_path, noise):
    baseline, source = weights(), "layers.0.attn.q.weight"

    report = compare_tensors(tmp_path, baseline, noisy(baseline | {Q: baseline[source]}, noise))

    assert found(report) == [("swapped", Q)]
    assert (report.causes[0].data["holds"], report.causes[0].rule) == (source, None)


@pytest.mark.parametrize(
    "other",
    [
        pytest.param(lambda b: noisy(b, 1e-7), id="fp32"),
        pytest.param(lambda b: noisy(b, 4e-3), id="bf16"),
        pytest.param(lambda b: noisy(b, 0.3), id="drifted"),
        pytest.param(lambda b: weights(seed=5), id="another seed"),
        pytest.param(lambda b: b | {Q: weights(seed=5)[Q]}, id="one drawn again"),
        pytest.param(lambda b: b | {UP: b[UP].reshape(64, 96)}, id="reshaped only"),
        pytest.param(lambda b: b | {UP: weights(seed=5)[UP][:90]}, id="shorter and unrelated"),
        pytest.param(lambda b: b | {Q: np.maximum(b[Q], 0)}, id="relu"),
        pytest.param(lambda b: b | {Q: b[Q] * np.linspace(0.6, 0.7, 64, dtype="f4")[:, None]}),
        pytest.param(
            lambda b: {
                n: with_part(t, (0,) * t.ndim, np.nextafter(t.flat[0], 1)) for n, t in b.items()
            },
            id="one ulp in each",
        ),
    ],
)
def test_noise_and_unrelated_values_get_no_cause(tmp_path, other):
    report = compare_tensors(tmp_path, weights(), other(weights()))

    assert (report.verdict, report.causes) == ("FAIL", [])


@pytest.mark.parametrize(("moves", "codes"), [(0, ["frozen"]), (0.5, [])])
def test_a_weight_that_stays_from_step_to_step_is_frozen(tmp_path, moves, codes):
    start, update = weights(), weights(seed=2)
    trained = {name: start[name] + 0.1 * update[name] for name in start}
    compare_tensors(tmp_path, start, start, "step1.safetensors")

    candidate = trained | {Q: start[Q] + 0.1 * moves * update[Q]}
    report = compare_tensors(tmp_path, trained, candidate, "step2.safetensors")

    assert [cause.code for cause in report.causes] == codes


@pytest.mark.parametrize(("tied", "codes"), [(True, ["replica_drift"]), (False, [])])
def test_tied_weights_that_part(tmp_path, tied, codes):
    baseline = weights()
    baseline["head.weight"] = weights(seed=0 if tied else 3)["embed.weight"]
    candidate = baseline | noisy({"head.weight": baseline["head.weight"]}, 0.1)

    assert [c.code for c in compare_tensors(tmp_path, baseline, candidate).causes] == codes


def test_a_transposed_weight_is_still_seen_after_training(tmp_path):
    start, ours, theirs = weights(), weights(seed=2), weights(seed=3)
    baseline = {name: start[name] + 0.4 * ours[name] for name in start}
    start[Q] = start[Q].T
    candidate = {name: start[name] + 0.4 * theirs[name] for name in start}

    report = compare_tensors(tmp_path, baseline, candidate)

    assert (found(report), report.causes[0].rule) == ([("transposed", Q)], None)


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ("transposed", lambda t: t.T),
        ("permuted", lambda t: regrouped(t, 32, 64, 2)),
        ("localized", lambda t: with_part(t, 3000, 9)),
        ("zeroed", lambda t: with_part(t, np.s_[3072:], 0)),
    ],
)
def test_a_large_tensor_is_never_loaded_whole(tmp_path, monkeypatch, code, fault):
    tensor = np.random.default_rng(0).random((4096, 256), np.float32) - 0.5
    save(tmp_path / "a", {"w": tensor})
    save(tmp_path / "b", {"w": fault(tensor)})
    monkeypatch.setattr(samples, "LONGEST_BAND", 1 << 16)
    largest, load = [], samples.load
    monkeypatch.setattr(samples, "load", lambda part: largest.append(part.elements) or load(part))

    assert found(compared(tmp_path)) == [(code, "w")]
    assert max(largest) <= tensor.size / 8


def test_only_so_many_tensors_are_examined(tmp_path, monkeypatch):
    baseline = {f"part{n}x": np.arange(32.0) + n for n in range(100)}
    examined = []
    monkeypatch.setattr(tensors, "examine", examined.append)

    compare_tensors(tmp_path, baseline, noisy(baseline, 1e-3))

    assert len(examined) == tensors.MOST_IN_VAIN


@pytest.mark.parametrize(
    "pair",
    [
        (np.float32(1), np.float32(1.3)),
        (np.zeros((0, 3)), np.zeros((3, 0))),
        (np.zeros(9), np.arange(9.0) % 2),
        (np.ones((4, 4)), np.ones((2, 2, 4))),
        (np.array([True, False] * 8), np.array([True] * 16)),
        (np.arange(20) * 1j, np.arange(20) * 2j),
        (np.full(20, 1e308), np.full(20, -1e308)),
        (np.full(20, 5e-324), np.zeros(20)),
        (np.full((5, 5), np.inf), np.full((5, 5), np.nan)),
        (np.arange(20) + 2**62, np.arange(20) + 2**62 + 1),
    ],
)
def test_odd_tensors_are_diagnosed_without_a_fault(tmp_path, pair):
    report = compare_tensors(tmp_path, {"x": pair[0]}, {"x": pair[1]}, "taps.npz")

    assert (report.verdict, report.first_divergence.name) == ("FAIL", "x")


def test_outputs_that_are_left_at_their_bias_point_to_zero_weights(tmp_path):
    output = weights()[UP]
    candidate = with_part(output, np.s_[:, 32:], weights()[BIAS][32:])

    report = compare_tensors(tmp_path, {"act/up": output}, {"act/up": candidate}, "step1.npz")

    assert found(report) == [("zeroed", "act/up")]


@pytest.mark.parametrize(("ration", "causes"), [(1 << 20, [("transposed", Q)]), (100, [])])
def test_remote_tensors_are_fetched_again_only_within_a_ration(
    tmp_path, monkeypatch, ration, causes
):
    monkeypatch.setattr(fetch_limit, "LEAST_BYTES", ration)
    save(tmp_path / "a", weights())
    save(tmp_path / "b", weights() | {Q: weights()[Q].T})
    with web_server(tmp_path) as server:
        report = compare(tmp_path / "a", f"{server.url}/b/model.safetensors", policy={})

    assert (report.verdict, found(report)) == ("FAIL", causes)
    assert any("fetched all that it may" in note for note in report.notes) == (not causes)


def test_one_offset_in_every_layer_is_one_cause(tmp_path):
    candidate = {name: t + 1 if name.endswith("bias") else t for name, t in weights().items()}

    (cause,) = compare_tensors(tmp_path, weights(), candidate).causes

    assert (cause.code, cause.data["tensors"]) == ("offset", 3)


@pytest.mark.parametrize(("factor", "question"), [(8, "folded"), (1.01, "weight decay")])
def test_a_scaled_weight_is_not_blamed_on_a_reduction(tmp_path, factor, question):
    report = compare_tensors(tmp_path, weights(), weights() | {Q: factor * weights()[Q]})

    assert question in report.causes[0].message


@pytest.mark.parametrize(("value", "codes"), [(0, []), (9, ["localized"])])
def test_a_relu_that_falls_the_other_way_is_no_corrupt_write(tmp_path, value, codes):
    baseline = {"act_grad/conv": weights()[Q]}
    candidate = {"act_grad/conv": with_part(weights()[Q], (5, 7), value)}

    report = compare_tensors(tmp_path, baseline, candidate, "step1.npz")

    assert [cause.code for cause in report.causes] == codes


@pytest.mark.parametrize(("size", "codes"), [(1e-3, []), (1, ["localized"])])
def test_patchy_rounding_in_a_tiny_gradient_has_no_cause(tmp_path, size, codes):
    baseline = {f"grad/layers.{n}.bias": weights(n)[BIAS] for n in range(4, -1, -1)}
    baseline["grad/layers.0.bias"] *= size
    candidate = noisy(baseline, 3e-3)
    candidate["grad/layers.0.bias"][32:60] = noisy(baseline, 0.2)["grad/layers.0.bias"][32:60]

    report = compare_tensors(tmp_path, baseline, candidate, "step1.npz")

    assert [cause.code for cause in report.causes] == codes
