"""The page in headless Chromium. `scripts/install-browser.sh` installs one."""

import math
import os
import shutil
import warnings

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect, sync_playwright

import parity_cli
from parity_cli.reports.text import printable
from tests.reports import samples


@pytest.fixture(scope="module")
def browser():
    names = (os.environ.get("PARITY_BROWSER", ""), "chromium", "chromium-browser", "google-chrome")
    executable = next(filter(None, map(shutil.which, names)), None)
    if executable is None:
        message = "NO BROWSER: the HTML report is not tested. Run scripts/install-browser.sh."
        if os.environ.get("CI"):
            pytest.fail(message)
        warnings.warn(message, stacklevel=1)
        pytest.skip(message)
    expect.set_options(timeout=60_000)  # a busy machine is slow, not wrong
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable).new_context(offline=True)


@pytest.fixture
def opened(browser, tmp_path):
    """Open a report. Any console message, script error, dialog or request fails the test."""
    page = browser.new_page()
    file = tmp_path / "report.html"
    trouble = []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda happening: trouble.append(happening))
    page.on("request", lambda sent: sent.url == file.as_uri() or trouble.append(sent.url))

    def open_report(report):
        parity_cli.report(report, html=file)
        page.goto(file.as_uri())
        return page

    yield open_report
    page.close()
    assert trouble == []


def names(page):
    return [text.split()[0] for text in page.locator(".tensors td.name").all_inner_texts()]


@pytest.mark.parametrize(
    "make", [samples.passing, samples.failing, samples.blocked_report, samples.matrix]
)
def test_a_report_opens_with_its_verdict_and_fits_a_phone(opened, make):
    page = opened(make())

    expect(page.locator("h1 .badge")).to_have_text(make().verdict)
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_table_folds_filters_and_sorts(opened):
    page = opened(samples.failing())
    assert (len(names(page)), names(page)[0]) == (4, "model.layers.11.mlp.down.weight")

    page.get_by_role("button", name="worst of 12, 7 failing").first.click()
    assert len(names(page)) == 4 + 11

    page.get_by_label("Fold layers").uncheck()
    page.get_by_role("searchbox").fill("MLP.up")
    page.get_by_label("Hide passing").check()
    page.get_by_role("button", name="Tensor", exact=True).click()
    ascending = [f"model.layers.{layer}.mlp.up.weight" for layer in range(5, 12)]
    assert names(page) == ascending

    page.get_by_role("button", name="Rel. L2").click()
    assert names(page) == ascending[::-1]
    page.get_by_role("button", name="Rel. L2").click()
    assert names(page) == ascending


def test_charts_show_values_on_hover_and_zoom_together(opened):
    page = opened(samples.report_of(samples.curves_check(bad_from=41)))
    values, gaps = page.locator(".u-over").all()
    step = page.locator(".u-legend").last.locator(".u-value").first

    def step_at_left_edge():
        gaps.hover(position={"x": 2, "y": 60})
        expect(step).not_to_have_text("–")
        return int(step.inner_text())

    assert step_at_left_edge() <= 2
    middle = values.bounding_box()["width"] / 2
    values.hover(position={"x": middle, "y": 60})
    page.mouse.down()
    values.hover(position={"x": middle * 1.5, "y": 60})
    page.mouse.up()
    assert 98 <= step_at_left_edge() <= 103


def test_the_map_names_the_cell_under_the_pointer(opened):
    page = opened(samples.failing())

    page.locator(".heat .shade-3").first.hover()

    expect(page.locator(".readout")).to_contain_text("mlp.up.weight, layer 5: error over limit 77")


def test_the_grid_leads_to_each_case(opened):
    page = opened(samples.matrix())
    expect(page.locator("canvas")).to_have_count(0)

    page.locator("#cases tr", has_text="tp2").get_by_role("link").nth(2).click()

    expect(page.locator("#case-2 canvas").first).to_be_in_viewport()
    assert page.locator("#case-2 canvas").first.bounding_box()["width"] > 300


def test_a_hostile_name_is_shown_as_text(opened):
    page = opened(samples.failing(samples.HOSTILE))

    expect(page.locator("img")).to_have_count(0)
    for place in (".conclusions", ".u-title", ".tabs", ".heat", ".tensors td.name"):
        expect(page.locator(place).first).to_contain_text(printable(samples.HOSTILE)[:60])


def test_curves_with_odd_values_are_drawn(opened):
    odd = [[math.nan, math.inf, 1.0], [math.nan] * 3, [0.0] * 3, [1e-320, 1e308, -1e308], [2.0]]
    odd += [[1.0, math.nextafter(1.0, 2)], [1e-30, 2e-30]]
    curves = [
        replace(samples.curve(f"odd{number}", steps=len(v)), baseline=v, candidate=v, gap=v)
        for number, v in enumerate(odd)
    ]
    page = opened(samples.report_of(replace(samples.curves_check(), curves=curves)))

    expect(page.locator(".curves")).to_contain_text("not finite, first at step 1")
    for curve in curves:
        page.get_by_role("button", name=curve.name).click()
        expect(page.locator(".u-title").first).to_have_text(curve.name)
