import json

from hypothesis import given
from hypothesis import strategies as st

import parity_cli
from parity_cli.model.strict_json import dumps
from parity_cli.readers.stores.local import MemoryLocation
from tests.curves.runs import case_rows, digest, jsonl

FINITE = st.floats(allow_nan=False, allow_infinity=False)
BOUND = st.floats(0, 1e3)
COLUMNS = ("loss", "grad_norm_pre_clip", "grad_norm_post_clip", "lr")


@st.composite
def runs(draw, values=FINITE):
    steps = sorted(draw(st.sets(st.integers(0, 10**9), min_size=1, max_size=8)))
    return [
        {"step": step, "global_input_sha256": digest(step), **{k: draw(values) for k in COLUMNS}}
        for step in steps
    ]


@st.composite
def pairs(draw):
    baseline = draw(runs(st.floats(-10, 10)))
    return baseline, [{**row, "loss": row["loss"] + draw(st.floats(-1, 1))} for row in baseline]


def compare(*sides, **options):
    files = [
        MemoryLocation("metrics.jsonl", (jsonl(side) if isinstance(side, list) else side).encode())
        for side in sides
    ]
    return parity_cli.compare_curves(*files, **{"policy": {}, **options}).check("curves")


@given(runs(), st.integers(1, 4))
def test_a_complete_finite_run_equals_itself_and_its_snapshot(rows, window):
    stored = dumps(parity_cli.snapshot(MemoryLocation("run", jsonl(rows).encode()))).decode()
    policy = {"curves": {"window": window}}
    for other in (rows, stored):
        result = compare(rows, other, policy=policy)
        assert (result.verdict, result.compared) == ("PASS", len(rows))


@given(pairs(), BOUND, BOUND, BOUND, st.sampled_from(["all", "any"]))
def test_a_looser_bound_never_turns_pass_into_fail(sides, absolute, relative, more, combination):
    def verdicts(slack):
        atol, rtol = absolute / 1e3 + slack, relative / 1e3 + slack
        tier = {"loss_max_abs": atol, "loss_max_rel": rtol, "combination": combination}
        return [
            compare(*sides, atol=atol, rtol=rtol).verdict,
            compare(*sides, policy={"acceptance": {"same_topology": tier}}).verdict,
        ]

    assert ("PASS", "FAIL") not in zip(verdicts(0), verdicts(more / 1e3), strict=True)


@given(pairs(), st.randoms(use_true_random=False))
def test_reordering_rows_changes_nothing(sides, random):
    shuffled = [random.sample(rows, len(rows)) for rows in sides]
    assert dumps(compare(*shuffled, atol=0.5)) == dumps(compare(*sides, atol=0.5))


def test_a_cut_anywhere_never_crashes_and_half_a_record_never_passes():
    whole = jsonl(case_rows([1, 2]))
    for end in range(len(whole) - 1):
        cut = whole[:end]
        if cut and _is_json(cut.splitlines()[-1]):
            assert compare(whole, cut).verdict == "FAIL"
        else:
            assert compare(whole, cut).verdict == compare(cut, cut).verdict == "BLOCKED"


def _is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
