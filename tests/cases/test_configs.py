import copy
import gzip
import json
import math

import pytest

from parity_cli import compare, compare_configs, inspect
from parity_cli.model.configs import CASE_INVARIANTS
from parity_cli.terms.config_keys import KEY_GROUPS
from tests.cases.evidence import INVARIANTS, write_case, write_json
from tests.command import ROOT

GONE = object()


def changed(document, **changes):
    document = copy.deepcopy(document)
    for path, value in changes.items():
        *parents, key = path.split(".")
        table = document
        for parent in parents:
            table = table.setdefault(parent, {})
        if value is GONE:
            del table[key]
        else:
            table[key] = value
    return document


def compared(folder, baseline, candidate, name="config.json", **options):
    for side, document in (("b", baseline), ("c", candidate)):
        write_json(folder / side / name, document)
    return compare_configs(folder / "b", folder / "c", **options)


def cases(folder, baseline, candidate, **options):
    return compared(folder, baseline, candidate, "trainer_config.resolved.json", **options)


def outcome(report):
    return report.verdict, [found.name for found in report.findings]


@pytest.mark.parametrize("path", CASE_INVARIANTS)
def test_each_invariant_fails_by_name(tmp_path, path):
    report = cases(tmp_path, INVARIANTS, changed(INVARIANTS, **{path: "other"}))
    assert outcome(report) == ("FAIL", [path])


@pytest.mark.parametrize("ours", [GONE, None, 7])
def test_an_absent_invariant_is_blocked(tmp_path, ours):
    sides = (changed(INVARIANTS, **{"training.seed": seed}) for seed in (ours, GONE))
    assert outcome(cases(tmp_path, *sides)) == ("BLOCKED", ["training.seed"])


@pytest.mark.parametrize("name", ["config.json", "trainer_config.resolved.json"])
def test_empty_configs_are_blocked(tmp_path, name):
    assert compared(tmp_path, {}, {}, name).verdict == "BLOCKED"


def test_other_settings_of_a_case_are_listed_until_the_policy_makes_them_invariants(tmp_path):
    other = changed(INVARIANTS, **{"optimizer.name": "SGD", "training.max_grad_norm": 1})
    report = cases(tmp_path, INVARIANTS, other)
    assert report.verdict == "PASS"
    assert [item.path for item in report.checks[0].differences] == ["optimizer.name"]

    for glob, verdict in (("optimizer", "FAIL"), ("training.*", "PASS"), ("optimiser", "BLOCKED")):
        policy = {"configs": {"invariants": [glob]}}
        assert cases(tmp_path, INVARIANTS, other, policy=policy).verdict == verdict


@pytest.mark.parametrize(("glob", "verdict"), [("training.*", "FAIL"), ("training.seed", "PASS")])
def test_only_its_full_name_waives_an_invariant(tmp_path, glob, verdict):
    other = changed(INVARIANTS, **{"training.seed": 8})
    assert cases(tmp_path, INVARIANTS, other, ignore=glob).verdict == verdict


@pytest.mark.parametrize(
    ("changes", "topology"),
    [
        ({"accelerator.tp_size": 2}, "cross"),
        ({"fsdp_config.dp_shard_size": 1}, "cross"),
        ({"accelerator.sequence_parallel": True}, "cross"),
        ({"accelerator.cp_size": 1, "optimizer.name": "SGD"}, "same"),
    ],
)
def test_the_configs_tell_the_topology(tmp_path, changes, topology):
    assert cases(tmp_path, INVARIANTS, changed(INVARIANTS, **changes)).topology == topology


@pytest.mark.parametrize(
    ("key", "ours", "theirs", "verdict"),
    [
        ("lr", 1e-5, "1e-5", "PASS"),
        ("lr", 1e-5, math.nextafter(1e-5, 1), "FAIL"),
        ("eps", math.nan, math.nan, "PASS"),
        ("bias", True, 1, "FAIL"),
        ("seed", 2**53, 2**53 + 1, "FAIL"),
        ("betas", [0.9, 0.95], [0.95, 0.9], "FAIL"),
        ("target_modules", ["q", "v"], ["v", "q"], "PASS"),
        ("rope_scaling", None, {}, "FAIL"),
        ("trainer.output_dir", "a", "b", "PASS"),
        ("logging.every", 1, 2, "PASS"),
        ("log_softmax", True, False, "FAIL"),
        ("drop_path", 0.1, 0.2, "FAIL"),
        ("optimizer.name", "Adam", "SGD", "FAIL"),
        ("transformers_version", "4.26.0.dev0", "5.1.0", "PASS"),
        ("rope_version", 1, 2, "FAIL"),
        ("dataset.version", "1.0", "2.0", "FAIL"),
        ("data_path", "/a/c4/", "/a/c4", "PASS"),
        ("data_path", "/a/c4/", "/b/c4", "FAIL"),
        ("data_path", "/a/c4", "/a/pile", "FAIL"),
        ("resume_from_checkpoint", None, "step-5", "FAIL"),
    ],
)
def test_every_key_counts_unless_it_cannot_change_the_mathematics(
    tmp_path, key, ours, theirs, verdict
):
    sides = (changed({"width": 8}, **{key: value}) for value in (ours, theirs))
    assert outcome(compared(tmp_path, *sides)) == (verdict, [key] * (verdict == "FAIL"))


def test_the_list_of_harmless_keys_can_be_extended_and_turned_off(tmp_path):
    sides = {"width": 8, "run_name": "a", "mine": 1}, {"width": 8, "run_name": "b", "mine": 2}
    for table, failing in (
        ({}, ["mine"]),
        ({"ignore": ["mine"]}, []),
        ({"ignore": ["mine"], "default_ignores": False}, ["run_name"]),
        ({"ignore": ["mine"], "invariants": ["run_name"]}, ["run_name"]),
    ):
        assert outcome(compared(tmp_path, *sides, policy={"configs": table}))[1] == failing
    assert compared(tmp_path, {"run_name": "a"}, {"run_name": "a"}).verdict == "BLOCKED"


@pytest.mark.parametrize(
    ("changes", "options", "failing"),
    [
        ({"tensor_parallel_size": 2}, {}, []),
        ({"tensor_parallel_size": 2}, {"topology": "same"}, ["tensor_parallel_size"]),
        ({"micro_batch_size": 2, "grad_accum": 2}, {}, []),
        ({"micro_batch_size": 2, "dp_size": 2}, {}, []),
        ({"micro_batch_size": 2}, {"topology": "cross"}, ["micro_batch_size"]),
        ({"resume": True}, {"resume": True}, []),
    ],
)
def test_the_layout_may_differ_across_topologies(tmp_path, changes, options, failing):
    config = {"tensor_parallel_size": 1, "micro_batch_size": 4, "grad_accum": 1, "width": 8}
    assert outcome(compared(tmp_path, config, config | changes, **options))[1] == failing


def test_credentials_stay_out_of_the_report(tmp_path, parity):
    compared(tmp_path, *({"width": 8, "hub_token": f"secret{n}"} for n in (1, 2)))
    run = parity("compare-configs", tmp_path / "b", tmp_path / "c", "--json", "-")
    assert (run.code, "hub_token" in run.out, "secret" in run.out) == (0, True, False)


@pytest.mark.parametrize("key", ["client_secret", "github_token", "private_key"])
def test_whatever_looks_like_a_secret_is_compared_but_never_shown(tmp_path, key):
    report = compared(tmp_path, *({"store": {key: f"hunter{n}"}} for n in (1, 2)))
    assert report.verdict == "FAIL"
    assert "hunter" not in repr(report)


def megatron_block(arguments, prefix="host-1: "):
    lines = [f"  {name} {'.' * (48 - len(name))} {value}" for name, value in arguments.items()]
    lines = [
        "-" * 24 + " arguments " + "-" * 24,
        *lines,
        "-" * 20 + " end of arguments " + "-" * 21,
    ]
    return "".join(f"{prefix}{line}\n" for line in ["starting", *lines, "done"])


LONG = "a" * 50
FORMATS = {
    "c.json": json.dumps({"lr": 0.00001, "betas": [0.9, 0.95], "name": "é", LONG: True}),
    "c.yaml": f"lr: 1e-5\nbetas: !!python/tuple [0.9, 0.95]\nname: é\n{LONG}: true\n",
    "c.toml": f'lr = 1e-5\nbetas = [0.9, 0.95]\nname = "é"\n{LONG} = true\n',
    "wandb.yaml": "_wandb:\n  value: {cli_version: 0.18.3}\nlr:\n  value: 1.0e-05\n"
    f"betas:\n  value: [0.9, 0.95]\nname:\n  value: é\n{LONG}:\n  value: true\n",
    "train.log": megatron_block({"lr": 1e-5, "betas": (0.9, 0.95), "name": "é", LONG: True}),
}
SAVED_AS = {
    "plain": str.encode,
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("name", FORMATS)
def test_any_format_against_any_other(tmp_path, name, saved_as):
    (tmp_path / "b").write_text(FORMATS["c.json"])
    for text, failing in ((FORMATS[name], []), (FORMATS[name].replace("0.95", "0.99"), ["betas"])):
        (tmp_path / name).write_bytes(SAVED_AS[saved_as](text))
        report = compare_configs(tmp_path / "b", tmp_path / name)
        assert outcome(report) == ("FAIL" if failing else "PASS", failing)


def test_python_tags_are_compared_and_never_run(tmp_path):
    for side in "bc":
        text = f"call: !!python/object/apply:os.mkdir ['{tmp_path / ('made-' + side)}']\n"
        (tmp_path / f"{side}.yaml").write_text(text)
    assert outcome(compare(tmp_path / "b.yaml", tmp_path / "c.yaml")) == ("FAIL", ["call.args"])
    assert not list(tmp_path.glob("made-*"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "empty"),
        ('{"lr": 1,\n "eps', "line 2"),
        ("[1]", "table of keys"),
        ('{"lr": 1, "lr": 2}', "two values"),
        ('{"a.b": 1, "a": {"b": 2}}', "two values"),
        (megatron_block({"lr": 1})[:130], "end of arguments"),
    ],
)
def test_a_damaged_config_is_blocked_by_name(tmp_path, text, words):
    (tmp_path / "c.json").write_text(text)
    [found] = compare_configs(
        write_json(tmp_path / "b.json", {"lr": 1}), tmp_path / "c.json"
    ).findings
    assert (found.verdict, "c.json" in found.message, words in found.message) == (
        "BLOCKED",
        True,
        True,
    )


def test_every_config_of_a_directory_counts_but_never_the_environment(tmp_path):
    for side in "bc":
        write_json(tmp_path / side / "environment.json", {"torch": side})
    assert compared(tmp_path, {"width": 8}, {"width": 8}).verdict == "PASS"
    assert list(inspect(tmp_path / "b")["configs"]) == ["config.json"]

    (tmp_path / "b/hparams.yaml").write_text("lr: 1\n")
    assert compare_configs(tmp_path / "b", tmp_path / "c").verdict == "BLOCKED"
    (tmp_path / "c/hparams.yaml").write_text("lr: 2\n")
    assert outcome(compare_configs(tmp_path / "b", tmp_path / "c")) == ("FAIL", ["lr"])


def test_another_file_cannot_stand_in_for_a_lost_resolved_config(tmp_path):
    write_case(tmp_path / "b")
    write_json(tmp_path / "c/config.json", INVARIANTS)
    assert compare_configs(tmp_path / "b", tmp_path / "c").verdict == "BLOCKED"


@pytest.mark.parametrize(
    ("key", "values", "verdict"),
    [
        ("rank", (8, 16), "FAIL"),
        ("rank", (0, 3), "FAIL"),
        ("local_rank", (0, 3), "PASS"),
        ("lora.rank", (0, 16), "FAIL"),
        ("task_name", ("mrpc", "sst2"), "FAIL"),
        ("data.tags", (["code"], ["math"]), "FAIL"),
        ("tags", (["old"], ["new"]), "PASS"),
        ("model.dp", (0.1, 0.2), "FAIL"),
        ("model_parallel.tp", (1, 2), "PASS"),
        ("parallelism.mixed_precision", ("bf16", "fp32"), "FAIL"),
        ("loss_version", ("1.0", "2.0"), "FAIL"),
        ("checkpointer.checkpoint_dir", ("/models/base", "/models/instruct"), "FAIL"),
        ("checkpointer.checkpoint_dir", ("/old/base", "/new/base"), "FAIL"),
    ],
)
def test_a_well_known_word_may_stand_for_mathematics(tmp_path, key, values, verdict):
    sides = (changed({"lr": 0.1}, **{key: value}) for value in values)
    assert compared(tmp_path, *sides).verdict == verdict


@pytest.mark.parametrize("name", ["empty.yaml", "empty.toml"])
def test_an_empty_file_is_lost_evidence_and_not_a_difference(tmp_path, name):
    write_json(tmp_path / "config.json", {"lr": 0.1})
    (tmp_path / name).write_text("\n")
    report = compare_configs(tmp_path / "config.json", tmp_path / name)
    assert (report.verdict, report.findings[0].code) == ("BLOCKED", "empty")


@pytest.mark.parametrize("wrap", [str, lambda url: [url]])
def test_credentials_in_a_url_are_compared_but_never_shown(tmp_path, wrap):
    urls = ("s3://key:hunter2@bucket/a", "https://example.org/b?token=hunter2")
    report = compared(tmp_path, *({"source": wrap(url)} for url in urls))
    assert report.verdict == "FAIL"
    assert "s3://bucket/a" in report.findings[0].message
    assert "hunter2" not in repr(report)


def test_the_manual_lists_every_well_known_key():
    listed = (ROOT / "docs/config-keys.md").read_text()
    patterns = {glob for globs in KEY_GROUPS.values() for glob in globs.split()}
    assert {glob for glob in patterns if f"`{glob}`" not in listed} == set()
