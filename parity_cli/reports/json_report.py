"""The JSON report. Rows of tensors, which may be very many, are encoded as the records they are."""

from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from parity_cli.model.exhibits import TensorRow
from parity_cli.model.report import Report
from parity_cli.model.strict_json import indented, to_strict

_FIGURES = [name for name, kind in TensorRow.__annotations__.items() if "float" in str(kind)]
_figures_of = attrgetter(*_FIGURES)


def render_json(report: Report) -> bytes:
    return indented(_strict_report(report))


def _strict_report(report: Report) -> Any:
    checks = [
        to_strict(replace(check, tensors=[])) | {"tensors": list(map(_strict_row, check.tensors))}
        for check in report.checks
    ]
    cases = [replace(case, report=_strict_report(case.report)) for case in report.cases]
    return to_strict(replace(report, checks=[], cases=[])) | {"checks": checks, "cases": cases}


def _strict_row(row: TensorRow) -> TensorRow:
    for name, figure in zip(_FIGURES, _figures_of(row)):  # noqa: B905
        if type(figure) is not float:
            row = replace(row, **{name: to_strict(figure)}) if figure else row
        elif figure - figure:  # not finite
            row = replace(row, **{name: str(figure)})
    return row
