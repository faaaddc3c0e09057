from parity_cli.reports.terminal import format_report


def passes(report):
    assert report.verdict == "PASS", format_report(report)
    return " ".join(note for check in report.checks for note in check.notes)


def blames(report, *modules, cause=None):
    shown = format_report(report)
    assert report.verdict == "FAIL", shown
    assert [found.name for found in report.findings] == list(modules), shown
    assert report.first_divergence.name == modules[0]
    if cause is not None:
        assert [found.code for found in report.causes] == [cause] * len(modules), shown
    return report.findings[0]
