"""`parity run` on ranks that torchrun starts."""

import pytest

import parity_cli
from parity_cli.launch.recording import launch
from parity_cli.model.attachment import Plan
from tests.launch.commands import LOOP, place, torchrun


@pytest.mark.parametrize(("layout", "fault"), [("ddp", "flip"), ("fsdp", "other-start")])
def test_ranks_under_torchrun_match_one_process(tmp_path, layout, fault):
    options = {"max_steps": 2, "out": tmp_path, "same_start": layout == "fsdp"}
    report = parity_cli.run(LOOP, torchrun(f"{LOOP} {layout} {fault}"), **options)

    assert f"2 of 2 ranks, by {layout.upper()}" in " ".join(report.notes)
    assert "Traceback" not in (tmp_path / "candidate.log").read_text()
    if fault == "flip":
        assert place(report) == ("FAIL", 2, "backward", "head.weight")
    else:
        assert report.verdict == "PASS", report.findings


@pytest.mark.parametrize(("broadcast", "verdict"), [("broadcast", "PASS"), ("", "FAIL")])
def test_alike_seeds_do_not_hide_a_missing_broadcast(tmp_path, broadcast, verdict):
    candidate = torchrun(f"{LOOP} average-by-hand {broadcast}")
    report = parity_cli.run(LOOP, candidate, max_steps=1, out=tmp_path, rtol=1e-3, atol=1e-5)

    assert [report.check(name).verdict for name in ("probes", "replicas")] == ["PASS", verdict]
    assert broadcast or place(report) == ("FAIL", 1, "start", "embed.weight")


def test_the_float32_step_turns_off_fsdp2s_mixed_precision(tmp_path):
    command, plan = torchrun(f"{LOOP} fsdp mixed"), Plan(max_steps=1, float32=True)

    seen = launch(command, tmp_path, plan, timeout=None, announce=None)

    assert (seen.steps, seen.narrow, seen.narrow_result) == (1, ["bfloat16"], None)
