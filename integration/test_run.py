"""`parity run` on unedited scripts of the Trainer, Lightning, Accelerate and DeepSpeed."""

from pathlib import Path

import pytest

import parity_cli
from benchmarks.faults.forking import forked_commands
from tests.launch.commands import place

SCRIPT = f"python {Path(__file__).parent / 'launch/frameworks.py'}"
LIBRARIES = ("transformers.trainer", "transformers.models.llama.modeling_llama", "lightning")


@pytest.fixture
def trial(tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.chdir(tmp_path)

    def run(baseline, candidate):
        with forked_commands(*LIBRARIES, "deepspeed"):
            commands = f"{SCRIPT} {baseline}", f"{SCRIPT} {candidate}"
            return parity_cli.run(*commands, max_steps=2, out=tmp_path / "out", reuse=True)

    return run


@pytest.mark.parametrize(
    ("loop", "found", "layer"),
    [
        ("trainer", "Hugging Face Trainer", "model.layers.1.self_attn.o_proj"),
        ("lightning", "Lightning", "net.model.layers.1.self_attn.o_proj"),
        ("accelerate", "clipping: clip_grad", "model.layers.1.self_attn.o_proj"),
        ("deepspeed", "DeepSpeed", "model.layers.1.self_attn.o_proj"),
    ],
)
def test_a_benign_change_passes_and_a_small_fault_is_placed(trial, loop, found, layer):
    sound = trial(loop, f"{loop} --attention eager --micro 2")
    faulty = trial(loop, f"{loop} --attention eager --scale 1.01")

    assert (sound.verdict, sound.check("float32").verdict) == ("PASS", "PASS"), sound.findings
    assert found in " ".join(sound.notes)
    assert place(faulty) == ("FAIL", 1, "forward", layer)
