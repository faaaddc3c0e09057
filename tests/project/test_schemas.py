import json
import math
import tomllib

import pytest
from jsonschema import Draft202012Validator

import parity_cli
from parity_cli.api.schemas import schema_names
from scripts.make_schemas import schemas
from tests.cases.evidence import metric, probe, write_case, write_rows
from tests.command import FIXTURES

CASES = FIXTURES / "cases"


def errors(name, document):
    validator = Draft202012Validator(parity_cli.schema(name))
    return [error.message for error in validator.iter_errors(document)]


def test_the_shipped_schemas_are_those_of_the_code():
    shipped = {name: parity_cli.schema(name) for name in schema_names()}
    assert shipped == json.loads(json.dumps(schemas())), "run `make schemas`"
    for document in shipped.values():
        Draft202012Validator.check_schema(document)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("config", "trainer_config.resolved.json"),
        ("metrics", "metrics.jsonl"),
        ("performance", "performance.jsonl"),
        ("probes", "parameter_probes/rank0.jsonl"),
        ("layouts", "checkpoint/*.json"),
        ("recording", "recording.json"),
    ],
)
def test_real_evidence_fits_its_schema(name, pattern):
    [file] = (CASES / "resumed").glob(pattern)
    texts = file.read_text().splitlines() if file.suffix == ".jsonl" else [file.read_text()]
    assert [error for text in texts for error in errors(name, json.loads(text))] == []
    assert errors(name, [1]) != []


def test_the_schemas_refuse_what_the_readers_refuse():
    assert errors("policy", tomllib.loads((FIXTURES / "policy.toml").read_text())) == []
    assert errors("policy", {"acceptance": {"same_topology": {"loss_max_ab": 1}}}) != []
    assert errors("probes", probe() | {"step": "one"}) != []
    assert errors("config", {"training": {}}) != []


@pytest.mark.parametrize("candidate", ["rerun", "faulty", "other_data", "non_finite"])
def test_reports_are_strict_json_that_fits_the_schema(parity, tmp_path, candidate):
    sides = CASES / "baseline", CASES / candidate
    if candidate == "non_finite":
        sides = write_case(tmp_path / "b"), write_case(tmp_path / "c")
        write_rows(
            sides[1] / "metrics.jsonl", [metric(1, math.nan), metric(2, math.inf), metric(3)]
        )
    report = json.loads(parity("compare", *sides, "--json", "-").out, parse_constant=pytest.fail)
    assert errors("report", report) == []


def test_the_command_prints_a_schema_or_suggests_one(parity):
    assert parity("schema", "policy").json == parity_cli.schema("policy")
    assert parity("schema").out.split() == schema_names()
    run = parity("schema", "reprot")
    assert (run.code, "'report'" in run.err) == (2, True)
