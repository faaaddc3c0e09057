import json
import math

import numpy as np
import pytest
from safetensors.numpy import save_file

import parity_cli
from parity_cli import testing
from tests.cases.evidence import write_json, write_rows

VALUES = [[-0.5, -1.25, -2.0], [-0.25], [-3.0, -0.75]]
TOKENS = [[5, 6, 7], [8], [9, 10]]


def rows(values=VALUES, tokens=TOKENS):
    return [{"logprobs": v, "token_ids": t} for v, t in zip(values, tokens, strict=True)]


def padded(values, fill, left=False):
    pads = ([fill] * (4 - len(row)) for row in values)
    return np.array(
        [pad + row if left else row + pad for row, pad in zip(values, pads, strict=True)]
    )


def arrays(values, left=False):
    mask = padded([[1] * len(row) for row in values], 0, left)
    return {
        "log_probs": padded(values, math.nan, left),
        "response_mask": mask,
        "responses": padded(TOKENS, 0, left),
    }


def responses(values, of_choice):
    return [
        {"id": f"cmpl-{id(row)}", "choices": [{"index": 0, "logprobs": of_choice(row, tokens)}]}
        for row, tokens in zip(values, TOKENS, strict=True)
    ]


def completion(row, tokens):
    return {"token_logprobs": row, "tokens": [f"token_id:{token}" for token in tokens]}


def chat(row, tokens):
    return {
        "content": [{"token": "x", "id": t, "logprob": v} for v, t in zip(row, tokens, strict=True)]
    }


def npz(file, values):
    with file.open("wb") as stream:
        np.savez(stream, **arrays(values, left=True))


def by_token_id(row):
    pairs = zip(row["token_ids"], row["logprobs"], strict=True)
    return row | {"logprobs": [{"99": {"logprob": -0.1}, str(t): {"logprob": v}} for t, v in pairs]}


def verl(file, values):
    batch = arrays(values)
    batch["attention_mask"] = np.hstack([np.ones((3, 5), int), batch.pop("response_mask")])
    save_file({f"batch.{key}": array for key, array in batch.items()}, file)


WRITERS = {
    "lines": lambda file, values: write_rows(file, rows(values)),
    "list": lambda file, values: write_json(file, rows(values)),
    "wrapped": lambda file, values: write_json(file, {"model": "m", "sequences": rows(values)}),
    "columns": lambda file, values: write_json(
        file, {"token_logprobs": values, "token_ids": TOKENS}
    ),
    "bare": lambda file, values: file.write_text(json.dumps(values)),
    "completions": lambda file, values: write_rows(file, responses(values, completion)),
    "chats": lambda file, values: write_json(file, responses(values, chat)),
    "safetensors": lambda file, values: save_file(arrays(values), file),
    "npz": npz,
    "vllm chats": lambda file, values: write_rows(
        file, [answer | {"prompt_logprobs": None} for answer in responses(values, chat)]
    ),
    "choices": lambda file, values: write_rows(
        file, [answer["choices"][0] for answer in responses(values, chat)]
    ),
    "by token id": lambda file, values: write_rows(file, list(map(by_token_id, rows(values)))),
    "verl": verl,
}


@pytest.fixture
def files(tmp_path):
    return tmp_path / "a", tmp_path / "b"


def place(report):
    found = report.findings[0]
    return found.verdict, found.code, found.name, found.data.get("position")


@pytest.mark.parametrize("theirs", WRITERS)
@pytest.mark.parametrize("ours", ["lines", "safetensors"])
def test_any_format_stands_against_any_other(files, ours, theirs):
    WRITERS[ours](files[0], VALUES)
    WRITERS[theirs](files[1], VALUES)
    report = parity_cli.compare_logprobs(*files)
    assert (report.verdict, report.checks[0].data["tokens"]) == ("PASS", 6)
    WRITERS[theirs](files[1], [*VALUES[:2], [-3.0, -1.0]])
    assert place(parity_cli.compare_logprobs(*files, atol=0.2499)) == (
        "FAIL",
        "out_of_tolerance",
        "2",
        1,
    )
    assert parity_cli.compare_logprobs(*files, atol=0.25).passed


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"token_ids": [5, 0, 7]}, ("BLOCKED", "sequences_differ", "0", 1)),
        ({"logprobs": [-0.5, -1.25], "token_ids": [5, 6]}, ("BLOCKED", "sequences_differ", "0", 2)),
        ({"mask": [1, 0, 1]}, ("BLOCKED", "sequences_differ", "0", 1)),
        ({"logprobs": [-0.5, math.nan, -2.0]}, ("FAIL", "non_finite", "0", 1)),
        ({"logprobs": [-0.5, -1.25, None]}, ("FAIL", "non_finite", "0", 2)),
        ({"mask": [1, 1]}, ("BLOCKED", "damaged", None, None)),
    ],
)
def test_other_tokens_block_and_nan_fails(files, change, expected):
    write_rows(files[0], rows())
    write_rows(files[1], [rows()[0] | change, *rows()[1:]])
    assert place(parity_cli.compare_logprobs(*files, atol=9)) == expected


def test_sequences_pair_by_id_in_any_order(files):
    named = [row | {"id": f"q{index}"} for index, row in enumerate(rows())]
    write_rows(files[0], named)
    assert parity_cli.compare_logprobs(files[0], write_rows(files[1], named[::-1])).passed
    report = parity_cli.compare_logprobs(files[0], write_rows(files[1], named[::2]))
    assert place(report) == ("BLOCKED", "sequences_differ", "q1", None)


def test_two_keys_of_one_file(files):
    file = write_rows(files[0], [{"old_log_probs": [-1.0], "rollout_log_probs": [-1.5]}])
    assert parity_cli.compare_logprobs(file, file).findings[0].code == "ambiguous"
    report = parity_cli.compare_logprobs(file, file, metric="old_log_probs=rollout_log_probs")
    assert (report.verdict, report.checks[0].data["bias"]) == ("FAIL", -0.5)


def test_the_figures_and_their_bounds():
    gaps = np.array([[0.5, -0.25], [0.0, 0.0]])
    sides = np.full((2, 2), -2.0), gaps - 2
    data = testing.compare_logprobs(*sides).checks[0].data
    kl = float(np.mean(np.exp(gaps) - 1 - gaps))
    assert [data[key] for key in ("bias", "mean_abs", "max_abs", "kl")] == pytest.approx(
        [0.0625, 0.1875, 0.5, kl]
    )
    assert data["ratio_quantiles"]["p99"] == pytest.approx(math.exp(0.5))
    assert data["sequences"]["max_abs"] == 0.25
    for key, value in {
        "max_kl": kl,
        "max_bias": 0.0625,
        "max_abs": 0.5,
        "max_sequence_abs": 0.25,
    }.items():
        assert testing.compare_logprobs(*sides, policy={"logprobs": {key: value * 1.001}}).passed
        assert not testing.compare_logprobs(
            *sides, policy={"logprobs": {key: value * 0.999}}
        ).passed


def test_a_mask_in_memory_is_for_the_padded_side():
    given = arrays(VALUES)
    assert testing.compare_logprobs(given["log_probs"], VALUES, given["response_mask"]).passed


def test_compare_finds_the_files_and_no_other_check_takes_them(files, parity, tmp_path):
    write_rows(files[0] / "logprobs.jsonl", rows())
    files[1].mkdir()
    save_file(arrays([*VALUES[:2], [-3.0, -1.0]]), files[1] / "logprobs.safetensors")
    for sides in (files, (files[0] / "logprobs.jsonl", files[1] / "logprobs.safetensors")):
        report = parity_cli.compare(*sides, max_kl=0.1)
        assert (report.verdict, [check.name for check in report.checks]) == ("PASS", ["logprobs"])
    run = parity("compare", *files, "--html", tmp_path / "page.html")
    assert run.code == 1
    assert "worst sequences" in run.out
    assert "by position" in (tmp_path / "page.html").read_text()
    assert "logprobs.jsonl" in parity("inspect", files[0]).out


@pytest.mark.parametrize("prompt", [0, 1])
def test_input_ids_are_the_tokens_of_an_array(files, prompt):
    for file, last in zip(files, (7, 8), strict=True):
        ids = np.array([[4] * prompt + [5, 6, last]])
        save_file({"logprobs": np.array(VALUES[:1]), "input_ids": ids}, file)
    assert place(parity_cli.compare_logprobs(*files)) == ("BLOCKED", "sequences_differ", "0", 2)


def test_float32_equals_its_shortest_text_but_not_its_neighbour(files):
    write_rows(files[0], [{"logprobs": [-0.1]}])
    for value, passes in (
        (np.float32(-0.1), True),
        (np.nextafter(np.float32(-0.1), np.float32(0)), False),
    ):
        save_file({"logprobs": np.array([[value]])}, files[1])
        assert parity_cli.compare_logprobs(*files).passed == passes


@pytest.mark.parametrize("gathered", [["log_probs"], ["log_probs", "response_mask", "responses"]])
@pytest.mark.parametrize("last", [-0.75, -0.5])
def test_the_axis_that_gather_leaves_is_dropped(tmp_path, gathered, last):
    values = [*VALUES[:2], [-3.0, last]]
    batch = {key: a[..., None] if key in gathered else a for key, a in arrays(values).items()}
    ragged = [np.array(row)[:, None] for row in values]
    for side in "ab":
        (tmp_path / side).mkdir()
    write_rows(tmp_path / "a/logprobs.jsonl", rows())
    write_rows(tmp_path / "rows.jsonl", rows([row.tolist() for row in ragged]))
    save_file(batch, tmp_path / "b/logprobs.safetensors")

    for report in (
        parity_cli.compare(tmp_path / "a", tmp_path / "b"),
        parity_cli.compare_logprobs(tmp_path / "a", tmp_path / "rows.jsonl"),
        testing.compare_logprobs(VALUES, batch),
        testing.compare_logprobs(VALUES, batch["log_probs"], batch["response_mask"]),
        testing.compare_logprobs(VALUES, ragged),
    ):
        places = [(found.name, found.data["position"]) for found in report.findings]
        assert (report.checks[0].compared, places) == (6, [] if last == -0.75 else [("2", 1)])


def test_a_folder_of_rows_is_found_and_another_format_is_named(tmp_path):
    sides = tmp_path / "a", tmp_path / "b"
    for side in sides:
        write_json(side / "config.json", {"lr": 1})
        (side / "logprobs.parquet").write_bytes(b"PAR1")
    assert "logprobs.parquet was not read" in str(parity_cli.compare(*sides).not_checked)
    for side, last in zip(sides, (-0.75, -0.5), strict=True):
        write_rows(side / "logprobs/step1.jsonl", rows())
        write_rows(side / "logprobs/step2.jsonl", rows([*VALUES[:2], [-3.0, last]]))
    assert [found.name for found in parity_cli.compare(*sides).findings] == ["logprobs/step2:2"]
