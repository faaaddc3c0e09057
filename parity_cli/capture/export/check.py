"""`check_export`: capture a model, and compare it with eager."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from parity_cli.api.assembly import assemble
from parity_cli.capture.export import capturing, private, sizes
from parity_cli.capture.export.capturing import Capture
from parity_cli.capture.export.failures import Expectations
from parity_cli.capture.export.session import Session
from parity_cli.capture.export.subject import Case, Subject, as_module, example_case
from parity_cli.model.errors import UsageError
from parity_cli.model.finding import Finding
from parity_cli.model.report import NotChecked, Report
from parity_cli.model.verdict import Verdict
from parity_cli.terms.options import Options
from parity_cli.terms.terms import load_terms

_MOST_RETRIES = 3


class ExportError(RuntimeError):
    """What `raise_on_failure` raises."""


@dataclass(frozen=True)
class ExportResult:
    report: Report
    program: Any  # the ExportedProgram or the compiled model; None where capture failed
    dynamic_shapes: Any  # with the fixes that were applied
    expected: list[Finding]  # failures that `expect` accepted
    _retry: Callable[..., "ExportResult"] = field(repr=False)

    @property
    def verdict(self) -> Verdict:
        return self.report.verdict

    @property
    def findings(self) -> list[Finding]:
        return self.report.findings

    def raise_on_failure(self) -> None:
        """Raise ExportError, which lists the findings, unless the verdict is PASS."""
        if self.verdict is not Verdict.PASS:
            lines = [f"{self.verdict}: eager against {self.report.candidate}"]
            for found in self.findings:
                lines.append(f"{found.code}: {found.message}")
                lines += [f"  {label}  {text}" for label, text in found.details.items()]
            raise ExportError("\n".join(lines))

    def apply_suggested_fixes(self) -> "ExportResult":
        """Check again, with the dynamic shapes refined as torch suggests."""
        return self._retry(apply_fixes=True)


def check_export(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    compile: str | private.Backend | None = None,
    strict: bool = False,
    expect: str | Sequence[str] = (),
    apply_fixes: bool = False,
    **options: Any,
) -> ExportResult:
    """Capture `model` with `torch.export`, or with the backend `compile`, and compare with eager.

    Outputs and changed inputs or buffers are compared, and under `compile` gradients too: on the
    example inputs, and at other sizes of each dynamic dimension. The model is left as it was.
    Failures are findings; only a bad argument raises, with UsageError.

    `expect` accepts capture failures, as `KIND` or `KIND:GLOB`. `options` are those of
    `parity_cli.compare_tensors` that set limits, such as `rtol`, `atol` and `policy`.
    """
    if compile is not None and (strict or apply_fixes):
        raise UsageError("--strict and --apply-fixes are for torch.export, not for --compile.")
    retry = partial(check_export, model, args, kwargs, dynamic_shapes=dynamic_shapes, **options)
    retry = partial(retry, compile=compile, strict=strict, expect=expect)
    chosen, expectations = Options(**options), Expectations(expect)
    session = Session(Subject(as_module(model)), load_terms(chosen), chosen)
    example = example_case(args, kwargs)
    capture = (
        Capture("exported") if compile is None else capturing.compile_with(session.subject, compile)
    )
    expected: list[Finding] = []
    eager = session.eager(example)
    if isinstance(eager, Exception):
        session.block_on_eager(eager)
        return ExportResult(_report(session, capture), None, dynamic_shapes, expected, retry)
    shapes = sizes.plain_shapes(session.subject.model, example, dynamic_shapes)
    if compile is None:
        capture, shapes = _export(session, example, shapes, strict, _MOST_RETRIES * apply_fixes)
    dimensions = sizes.dimensions(session.subject.model, example, shapes)
    session.findings += capture.failures
    session.not_checked += capture.not_checked
    with private.compiling_faithfully() if capture.compiles else nullcontext():
        runs = capture.function is not None
        if runs and (case := session.check_example(capture, example, eager)):
            for dimension in dimensions:
                session.check_dimension(capture, case, dimension)
    expected = _set_aside_expected(session, expectations)
    return ExportResult(_report(session, capture), capture.program, shapes, expected, retry)


def _export(
    session: Session, example: Case, shapes: Any, strict: bool, retries: int
) -> tuple[Capture, Any]:
    capture = capturing.export(session.subject, example, shapes, strict=strict)
    if not retries or not capture.fixes:
        return capture, shapes
    fixes = capturing.fixes_text(capture.fixes)
    if (refined := capturing.refined_shapes(capture.fixes, shapes)) is None:
        session.notes.append(f"torch cannot apply its suggestion: {fixes}")
        return capture, shapes
    session.notes.append(f"applied the suggested fixes: {fixes}")
    for name, size in capturing.fixed_sizes(capture.fixes):
        session.not_checked.append(
            NotChecked(f"other sizes of {name}", f"it is no longer dynamic, but always {size}")
        )
    return _export(session, example, refined, strict, retries - 1)


def _set_aside_expected(session: Session, expectations: Expectations) -> list[Finding]:
    expected = [found for found in session.findings if expectations.accepts(found)]
    session.findings = [found for found in session.findings if found not in expected]
    session.notes += [f"expected {found.code}: {found.message}" for found in expected]
    session.notes += [f"expected {item}, which did not occur" for item in expectations.unmet()]
    return expected


def _report(session: Session, capture: Capture) -> Report:
    return assemble(
        [session.result()],
        session.terms,
        baseline="eager",
        candidate=capture.label,
        first_divergence=session.divergence,
    )
