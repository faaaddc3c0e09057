import json
import math
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from msgspec.structs import replace

from parity_cli.model.exhibits import CurvePlot, ErrorCell
from parity_cli.model.finding import fail
from parity_cli.model.report import Case, Report, conclude
from parity_cli.model.verdict import Verdict
from parity_cli.reports.error_map import error_map
from parity_cli.reports.formats import OPENING_BYTES, is_report, render
from parity_cli.reports.page_data import Allowance
from parity_cli.reports.text import printable
from tests.reports import samples
from tests.reports.samples import HOSTILE

FORMATS = ("json", "junit", "markdown", "html")


class Markup(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(source)

    def handle_starttag(self, tag, _):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


def junit(report):
    return ElementTree.fromstring(render(report, "junit"))


def markdown(report):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    return Markup(parser.render(render(report, "markdown").decode()))


def embedded(page):
    return [json.loads(data) for data in re.findall('application/json">(.*?)</script>', page)]


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_known_by_its_opening(format):
    assert is_report(render(samples.failing(), format)[:OPENING_BYTES])


@pytest.mark.parametrize(
    ("report", "tag", "said"),
    [
        (samples.report_of(samples.curves_check(bad_from=41)), "failure", "outside tolerance"),
        (samples.blocked_report(), "error", "line 7: cut short"),
        (Report(verdict=Verdict.BLOCKED), "error", "cannot settle"),
    ],
)
def test_junit_fills_the_message_and_the_body(report, tag, said):
    root = junit(report)

    (outcome,) = [*root.iter("failure"), *root.iter("error")]
    assert outcome.tag == tag
    assert said in outcome.get("message") and said in outcome.text
    assert root.get(f"{tag}s") == root[0].get(f"{tag}s") == "1"


def test_junit_does_not_count_ungated_figures_as_passed():
    root = junit(samples.report_of(samples.performance_check()))

    assert (root.get("tests"), root.get("skipped")) == ("1", "1")


def test_junit_names_are_unique_in_a_matrix():
    root = junit(samples.matrix("rerun"))

    names = [test.get("name") for test in root.iter("testcase")]
    assert len(set(names)) == len(names) == int(root.get("tests")) == 9
    assert (root.get("failures"), root.get("errors")) == ("3", "1")


def test_a_hostile_name_stays_text_in_junit():
    assert printable(HOSTILE) in next(junit(samples.failing(HOSTILE)).iter("failure")).text
    assert printable(HOSTILE) in junit(samples.matrix(HOSTILE))[1].get("name")


@pytest.mark.parametrize("make", [samples.failing, samples.matrix])
@pytest.mark.parametrize("name", [HOSTILE, "__init__ ~~a~~ \\| x\\", "</pre>```", "- 1. a"])
def test_a_hostile_name_adds_nothing_to_markdown(make, name):
    rendered = markdown(make(name))

    assert rendered.tags == markdown(make("plain")).tags
    assert printable(name) in rendered.texts


def test_markdown_keeps_ordinary_names_searchable():
    assert b"| q_proj.weight |" in render(samples.failing("q_proj.weight"), "markdown")


@pytest.mark.parametrize("make", [samples.failing, samples.matrix])
def test_a_hostile_name_adds_nothing_to_the_page(make):
    page = render(make(HOSTILE), "html").decode()

    assert Markup(page).tags == Markup(render(make("plain"), "html").decode()).tags
    assert "<" not in "".join(re.findall('application/json">(.*?)</script>', page))
    assert not {"\x1b", "\x00", "\u202e"} & set(page)


def test_a_million_steps_and_20000_tensors_stay_small_and_keep_what_matters():
    steps = list(range(1_000_000))
    baseline, gap = [math.pi] * len(steps), [1e-5 / 3] * len(steps)
    candidate = baseline.copy()
    gap[333_333], gap[333_334], gap[777_777] = 2e-3, 3e-3, 5.0
    baseline[555_555], candidate[777_777] = -9.0, 8.0
    curve = CurvePlot(
        name="loss",
        verdict=Verdict.FAIL,
        points=len(steps),
        first_failure=333_333,
        steps=steps,
        baseline=baseline,
        candidate=candidate,
        gap=gap,
        allowed=[1e-3] * len(steps),
    )
    report = samples.report_of(
        replace(samples.curves_check(bad_from=41), curves=[curve]),
        samples.tensors_check(layers=5_000, prefix="model.language_model.decoder.layers"),
    )

    page = render(report, "html")

    curves, _, tensors = embedded(page.decode())
    assert len(page) < 5_000_000
    assert {0, 333_333, 555_555, 777_777, 999_999} <= set(curves["curves"][0]["steps"])
    assert len(tensors["rows"]) == 20_000


def test_tensors_that_do_not_fit_the_page_leave_the_worst():
    check = samples.tensors_check(layers=1_500, bad_from=1_499, prefix="<" * 400 + ".layers")

    page = render(samples.report_of(check), "html")

    tensors = embedded(page.decode())[-1]
    assert len(page) < 5_000_000
    assert len(tensors["rows"]) < tensors["total"] == 6_000
    assert tensors["rows"][0][0].endswith("layers.1499.mlp.down.weight")


def test_markdown_fits_a_comment_and_says_when_it_was_cut():
    case = samples.report_of(conclude("curves", [fail("differs", "é" * 5_000)], compared=1))
    cases = [Case(name=f"case{number}", kind="same", report=case) for number in range(300)]

    text = render(Report(verdict=Verdict.FAIL, cases=cases), "markdown")

    assert len(text) <= 65_536
    assert b"300 FAIL" in text and b"Cut short" in text


@settings(max_examples=20)
@given(st.lists(st.tuples(st.floats(), st.floats(min_value=0)), max_size=8))
@example([(1e-5, 0.0), (math.nextafter(1e-5, 1), 0.0), (5e-324, 0.0)])
@example([(1e-5, 0.0), (math.nextafter(1e-5, 1), 0.0)])
def test_any_numbers_render_in_every_format(pairs):
    errors, limits = [error for error, _ in pairs], [limit for _, limit in pairs]
    curve = replace(samples.curve(steps=len(pairs), bad_from=1), gap=errors, allowed=limits)
    tensors = samples.tensors_check(layers=8, bad_from=0)
    rows = [
        replace(row, rel_l2=error, max_abs=error, over_limit=limit)
        for row, (error, limit) in zip(tensors.tensors[2::4], pairs, strict=False)
    ]
    report = samples.report_of(replace(tensors, curves=[curve], tensors=rows, error_map=[]))

    assert all(b"FAIL" in render(report, format) for format in FORMATS)


def test_a_crowded_map_merges_cells_and_keeps_the_one_failure():
    cells = [
        ErrorCell(name=f"h.{layer}.{part}", step=step, over_limit=0.5)
        for step in range(150)
        for layer in range(40)
        for part in samples.PARTS
    ]
    cells.append(ErrorCell(name="h.17.mlp.up.weight", step=77, over_limit=1.001))
    check = conclude("probes", [], compared=1, error_map=cells)

    drawn = error_map(check, Allowance.of(samples.report_of(check)))

    over = [
        (module, steps)
        for module, row in zip(drawn["rows"], drawn["cells"], strict=True)
        for steps, (shade, _) in zip(drawn["columns"], row, strict=True)
        if shade > 1
    ]
    assert over == [("h.17.mlp", "76 … 77")]
