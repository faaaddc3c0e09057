def failed(report):
    assert report.verdict == "FAIL"
    return {finding.name for check in report.checks for finding in check.findings}


def said(report):
    findings = (finding for check in report.checks for finding in check.findings)
    notes = [note for check in report.checks for note in check.notes]
    return "\n".join([*notes, *(f"{found.message} {found.details}" for found in findings)])


def assert_passes(report):
    assert report.verdict == "PASS", said(report)
