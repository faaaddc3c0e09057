"""Log-probabilities of SmolLM2-135M, from transformers and from llama.cpp's server."""

import json
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress

import pytest
import torch

import parity_cli
from integration.gguf_models import convert
from parity_cli.testing import compare_logprobs
from tests.cases.evidence import write_rows
from tests.logprobs.engines import Rollout, chosen

PROMPTS = [
    "The history of the city",
    "In this paper we show",
    "Once upon a time there",
    "To bake good bread you",
    "The main function of the",
    "She looked at him and",
    "A prime number is a",
    "Last year the company said",
]


@pytest.fixture(scope="module")
def folder(pretrained):
    return pretrained("HuggingFaceTB/SmolLM2-135M")


@pytest.fixture(scope="module")
def rollout(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompts = torch.tensor([tokenizer(prompt).input_ids[:4] for prompt in PROMPTS])
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    return Rollout(model, len(prompts), 48, prompts)


def show(label, report):
    figures = report.checks[0].data
    print(
        label,
        {key: f"{figures[key]:.2g}" for key in ("tokens", "kl", "bias", "mean_abs", "max_abs")},
    )


def test_each_fault_gets_its_cause_and_rounding_none(rollout):
    for label, values in {
        "cached": rollout.cached,
        "bfloat16": rollout.score(rollout.logits_16),
    }.items():
        report = compare_logprobs(rollout.scored, values)
        show(label, report)
        assert (report.verdict, report.causes) == ("FAIL", [])
    for cause, values in rollout.faults().items():
        report = compare_logprobs(rollout.scored, values, max_kl=3e-3)
        show(cause, report)
        assert [found.code for found in report.causes] == [cause]


def test_a_temperature_inside_the_spread_of_a_control_fails(rollout, tmp_path):
    sides = {"a": rollout.logits, "control": rollout.logits_16, "b": rollout.logits_16 / 0.95}
    files = {
        name: write_rows(tmp_path / name, rollout.score(x).tolist()) for name, x in sides.items()
    }
    report = parity_cli.compare_logprobs(files["a"], files["b"], control=files["control"])
    show("temperature 0.95", report)
    assert [found.message.split()[0] for found in report.findings] == ["slope"]
    assert [cause.code for cause in report.causes] == ["temperature"]


@pytest.fixture
def ask(folder, llama_cpp, tmp_path):
    program, model = llama_cpp("llama-server"), tmp_path / "model.gguf"
    convert(folder, model)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def request(path, body=None):
        sent = urllib.request.Request(
            f"http://127.0.0.1:{port}{path}",
            body and json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with opener.open(sent, timeout=120) as response:
            return json.load(response)

    flags = ["-m", model, "--host", "127.0.0.1", "--port", str(port), "-c", "512", "-t", "1"]
    with subprocess.Popen(
        [program, *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            for _ in range(300):
                with suppress(OSError):
                    request("/health")
                    break
                time.sleep(0.2)
            yield request
        finally:
            server.kill()


def test_llama_cpp_agrees_until_a_temperature_is_on_one_side(rollout, ask, tmp_path):
    sampling = {
        "max_tokens": 32,
        "logprobs": 1,
        "seed": 1,
        "temperature": 1,
        "top_k": 0,
        "top_p": 1,
        "min_p": 0,
    }
    responses, rows = [], {1.0: [], 0.7: []}
    for prompt in rollout.prompts[:4].tolist():
        responses.append(ask("/v1/completions", {"prompt": prompt, **sampling}))
        tokens = [entry["id"] for entry in responses[-1]["choices"][0]["logprobs"]["content"]]
        if len(tokens) != responses[-1]["usage"]["completion_tokens"]:
            responses.pop()  # the server leaves out a token that ends within a character
            continue
        with torch.no_grad():
            logits = rollout.model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        for temperature, own in rows.items():
            own.append(
                {
                    "logprobs": chosen(logits / temperature, torch.tensor(tokens)).tolist(),
                    "token_ids": tokens,
                }
            )
    assert len(responses) >= 3
    served = write_rows(tmp_path / "responses.jsonl", responses)
    sound, faulty = (
        parity_cli.compare_logprobs(
            served, write_rows(tmp_path / "trainer.jsonl", own), max_kl=1e-3
        )
        for own in rows.values()
    )
    show("llama.cpp", sound)
    assert sound.passed
    assert [cause.code for cause in faulty.causes] == ["temperature"]
