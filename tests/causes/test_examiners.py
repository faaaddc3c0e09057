"""How a check takes part in diagnosis, and what becomes of a fault in it."""

import pytest

from parity_cli.checks.registry import CHECKS
from parity_cli.diagnose import causes, registry
from parity_cli.diagnose.curves.examiner import CurveExaminer
from parity_cli.model.report import Cause
from parity_cli.model.run_curves import CurveEvidence
from tests.causes.runs import changed, compared, curves, write_rows

PARTS = [
    (CurveExaminer, "causes"),
    (CurveExaminer, "is_faint"),
    (CurveExaminer, "agreements"),
    (CurveExaminer, "record_next"),
    (CurveExaminer, "opens_its_stage"),
    (causes, "changed_settings"),
]


@pytest.fixture
def runs(tmp_path):
    write_rows(tmp_path / "a", curves())
    write_rows(tmp_path / "b", changed(curves(), "loss", lambda step, x: x + 0.01 * step, 7))
    return tmp_path / "a", tmp_path / "b"


def raising(error):
    def part(*_, **__):
        raise error

    return part


@pytest.mark.parametrize(("owner", "part"), PARTS)
def test_a_fault_in_diagnosis_is_a_note_unless_debugging(parity, runs, monkeypatch, owner, part):
    monkeypatch.setattr(owner, part, raising(KeyError("planted")))
    with pytest.raises(KeyError):
        compared(runs[0].parent)

    monkeypatch.delenv("PARITY_DEBUG")
    debugged, plain = parity("compare", *runs, "--debug"), parity("compare", *runs)
    report = compared(runs[0].parent)

    assert (debugged.code, "Traceback" in debugged.err) == (4, True)
    assert (plain.code, "planted" in plain.out, plain.err) == (1, True, "")
    assert (report.verdict, len(report.notes)) == ("FAIL", 1)
    assert part == "opens_its_stage" or report.first_divergence.step == 7


def test_lack_of_memory_in_diagnosis_is_no_internal_error(runs, monkeypatch):
    monkeypatch.setattr(CurveExaminer, "causes", raising(MemoryError()))

    report = compared(runs[0].parent)

    assert (report.verdict, "not enough memory" in report.notes[0]) == ("FAIL", True)


def test_a_check_that_diagnosis_does_not_know_brings_its_own_causes(runs, monkeypatch):
    def causes_of(self, finding):
        yield Cause(code="stale", name=finding.name, step=finding.step, message="a stale cache")

    monkeypatch.delitem(registry.EXAMINERS, "curves")
    monkeypatch.setattr(CurveEvidence, "causes_of", causes_of)

    report = compared(runs[0].parent)

    assert [(cause.code, cause.step) for cause in report.causes] == [("stale", 7)]
    assert (report.first_divergence.check, report.first_divergence.step) == ("curves", 7)


def test_every_examiner_speaks_for_a_check_that_exists():
    assert set(registry.EXAMINERS) <= set(CHECKS)
