"""JUnit XML as GitLab and Jenkins read it: one test for each check, one suite for each case."""

from collections import Counter
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from parity_cli.model.report import CheckResult, Report
from parity_cli.model.verdict import Verdict
from parity_cli.model.wording import clipped
from parity_cli.reports import phrases
from parity_cli.reports.selection import own_checks
from parity_cli.reports.terminal import format_check, format_report, format_verdict
from parity_cli.reports.text import printable

_TAGS = {Verdict.FAIL: "failure", Verdict.BLOCKED: "error"}
_TALLIES = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def render_junit(report: Report) -> str:
    root = Element("testsuites", name="parity")
    if own_checks(report) or not report.cases:
        root.append(_suite(report, case=None))
    root.extend(_suite(case.report, case=printable(case.name)) for case in report.cases)
    _number_repeated_names(root)
    for group in (root, *root):
        for attribute, tag in _TALLIES.items():
            group.set(attribute, str(len(list(group.iter(tag)))))
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'


def _suite(report: Report, *, case: str | None) -> Element:
    suite = Element("testsuite", name="parity" if case is None else f"parity.{case}", time="0")

    def add_test(name: str) -> Element:
        name = printable(name) if case is None else f"{case}: {printable(name)}"
        return SubElement(suite, "testcase", classname=suite.attrib["name"], name=name, time="0")

    for check in own_checks(report):
        _add_outcome(add_test(check.name), check, report)
    explained = report.cases or any(check.verdict is report.verdict for check in report.checks)
    if report.verdict is not Verdict.PASS and not explained:
        message = printable(phrases.headline(report))
        outcome = SubElement(add_test("verdict"), _TAGS[report.verdict], message=message)
        outcome.text = format_verdict(report)
    SubElement(suite, "system-out").text = format_report(report)
    return suite


def _add_outcome(test: Element, check: CheckResult, report: Report) -> None:
    if phrases.standing(check) is None:
        SubElement(test, "skipped", message=printable(phrases.extent(check)))
    if check.verdict is Verdict.PASS:
        SubElement(test, "system-out").text = format_check(check)
        return
    first = next(iter(check.findings), None)
    outcome = SubElement(
        test,
        _TAGS[check.verdict],
        message=printable(clipped(first.message if first else phrases.headline(report))),
        type=printable(first.code if first else check.verdict),
    )
    # GitLab shows only the body, so the body stands alone.
    outcome.text = f"{format_check(check)}\n\n{format_verdict(report)}"


def _number_repeated_names(root: Element) -> None:
    """GitLab keeps only the first of two tests with one name."""
    seen: Counter[str] = Counter()
    for test in root.iter("testcase"):
        name = test.attrib["name"]
        seen[name] += 1
        if seen[name] > 1:
            test.set("name", f"{name} ({seen[name]})")
