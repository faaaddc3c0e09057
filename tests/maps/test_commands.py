import re
import shlex

import numpy as np
import pytest

import parity_cli
from tests.command import ROOT
from tests.maps.conftest import CONFIG
from tests.maps.layouts import interleaved, llama, meta, phi, save, unknown
from tests.maps.reading import assert_passes, failed, said

PAGE = (ROOT / "docs/conversion.md").read_text()
HF = llama()


@pytest.fixture
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "hf", HF, **CONFIG)
    save(tmp_path / "meta", meta(HF))
    save(tmp_path / "meta-broken", meta(HF, kv_heads=4))
    save(tmp_path / "port", unknown(phi(HF)))
    return tmp_path


def test_the_manuals_commands_end_as_it_says(parity, models):
    shown = ""
    for arguments, code in re.findall(r"^parity (.*?)(?:  # exit (\d))?$", PAGE, re.M):
        run = parity(*shlex.split(arguments))
        assert run.code == int(code or 0), run.out
        shown += run.out
    assert " ".join(re.search(r"```text\n(.*?)```", PAGE, re.S)[1].split()) in " ".join(
        shown.split()
    )


def test_the_manuals_map_pairs_what_it_says(judge, tmp_path):
    (tmp_path / "map.toml").write_text(re.search(r"```toml\n(.*?)```", PAGE, re.S)[1])
    q, gate, up = np.random.default_rng(0).normal(size=(3, 16, 16))
    names = "self_attn.q_proj", "gate", "up", "experts.0"
    ours = {f"layers.0.{name}.weight": w for name, w in zip(names, (q, gate, up, up), strict=True)}
    theirs = {
        "blocks.1.query.weight": interleaved(q, 4),
        "blocks.1.in.kernel": np.concatenate([gate, up]).T,
        "blocks.1.experts": up[None],
    }
    assert_passes(judge(ours, theirs, config={}, map=tmp_path / "map.toml"))


def test_the_map_of_a_known_layout_keeps_the_head_counts(parity, models):
    assert parity("map", "hf", "meta", "-o", "map.toml").code == 0
    (models / "hf/config.json").unlink()
    assert parity("compare", "hf", "meta", "--map", "map.toml").code == 0
    assert parity("compare", "hf", "meta-broken", "--map", "map.toml").code == 1
    assert parity("map", "hf", "meta-broken", "--map", "map.toml").code == 1


def test_no_map_is_written_for_unrelated_models(parity, models):
    save(models / "other", {"w": np.arange(6.0)})
    assert parity("map", "hf", "other", "-o", "map.toml").code == 3
    assert not (models / "map.toml").exists()


def test_a_lost_shard_is_blocked_and_not_failed(parity, models):
    file = models / "meta/model.safetensors"
    file.write_bytes(file.read_bytes()[:-5000])
    assert parity("compare-checkpoints", "hf", "meta", "--map", "auto").code == 3


def test_taps_follow_their_weights_rules(models):
    q, attention, down, gradient = np.random.default_rng(0).normal(size=(4, 32, 32))
    ours = {
        "act/model.layers.0.self_attn.q_proj": q,
        "act/model.layers.0.self_attn": attention,
        "act/model.layers.0.mlp.down_proj": down,
        "grad/model.layers.0.self_attn.q_proj.weight": gradient,
    }
    theirs = {
        "act/layers.0.attention.wq": interleaved(q.T, 4).T,
        "act/layers.0.attention": attention,
        "act/layers.0.feed_forward.w2": down,
        "grad/layers.0.attention.wq.weight": interleaved(gradient, 4),
    }
    np.savez("hf/taps.npz", **ours)
    np.savez("right.npz", **theirs)
    np.savez("wrong.npz", **theirs | {"act/layers.0.attention": 2 * attention})
    assert_passes(parity_cli.compare_tensors("hf/taps.npz", "right.npz", map="auto"))
    wrong = parity_cli.compare_tensors("hf/taps.npz", "wrong.npz", map="auto")
    assert failed(wrong) == {"act/model.layers.0.self_attn"}


def record(folder, *, attention, projections, scale=1.0):
    """Two steps of one function, whose projections are separate or fused."""
    import torch

    from parity_cli.capture import Recorder

    class Attention(torch.nn.ModuleDict):
        def forward(self, x):
            q, k, v = torch.cat([layer(x) for layer in self.values()], -1).chunk(3, -1)
            return scale * q * k + v

    model = torch.nn.Sequential()
    for at in range(2):
        layers = {name: torch.nn.Linear(8, 1, bias=False) for name in projections}
        weights = torch.randn(24, 8, generator=torch.Generator().manual_seed(at)).double() / 4
        for layer, rows in zip(layers.values(), weights.chunk(len(layers)), strict=True):
            layer.weight.data = rows.clone()
        model.add_module(f"{attention}_{at}", Attention(layers))
    optimizer = torch.optim.AdamW(model.parameters())
    with Recorder(folder, model, optimizer, steps=[1, 2]) as recorder:
        for _ in range(2):
            model(torch.ones(2, 8).double()).square().mean().backward()
            optimizer.step()
            recorder.step()
            optimizer.zero_grad()
    return folder


@pytest.mark.parametrize(
    ("attention", "projections", "how"),
    [("attn", ["qkv_proj"], "fused-projections"), ("mixer", ["a", "b", "c"], "by content")],
)
def test_probes_pair_by_a_layout_or_by_content(tmp_path, attention, projections, how):
    baseline = record(tmp_path / "a", attention="attn", projections=["q_proj", "k_proj", "v_proj"])
    right = record(tmp_path / "b", attention=attention, projections=projections)
    wrong = record(tmp_path / "c", attention=attention, projections=projections, scale=1.01)
    report = parity_cli.compare_probes(baseline, right, map="auto", rtol=1e-9)
    assert_passes(report)
    assert how in said(report)
    assert parity_cli.compare_probes(baseline, right, rtol=1e-9).verdict == "FAIL"
    first = parity_cli.compare_probes(baseline, wrong, map="auto", rtol=1e-9).first_divergence
    assert (first.step, first.stage) == (1, "forward")
    assert first.name.startswith("attn_")
