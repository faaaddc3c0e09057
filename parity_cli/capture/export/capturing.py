"""The two ways to capture a model: `torch.export`, and `torch.compile`."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export.dynamic_shapes import refine_dynamic_shapes_from_suggested_fixes

from parity_cli.capture.export import failures, private
from parity_cli.capture.export.subject import Case, Subject
from parity_cli.model.errors import UsageError
from parity_cli.model.finding import Finding
from parity_cli.model.report import NotChecked


@dataclass
class Capture:
    label: str
    program: Any = None  # an ExportedProgram, or what torch.compile returned
    function: Callable[..., Any] | None = None
    failures: list[Finding] = field(default_factory=list)
    not_checked: list[NotChecked] = field(default_factory=list)
    fixes: str | None = None
    # Under torch.compile only, which does its work at the first call.
    compiles: bool = False
    graph_runs: int = 0


def export(subject: Subject, example: Case, shapes: Any, *, strict: bool) -> Capture:
    """Plain export tells whether it works. A draft tells why not, and tests fake kernels."""
    capture = Capture("exported")

    def attempt(exporter: Callable[..., Any]) -> Any:
        inputs = example.copy()
        with subject.undisturbed(), private.quietly():
            return exporter(
                subject.model, inputs.args, inputs.kwargs, dynamic_shapes=shapes, strict=strict
            )

    error = None
    try:
        capture.program = attempt(torch.export.export)
    except Exception as raised:
        if private.is_bad_request(raised):
            raise UsageError(f"torch.export refuses the request: {raised}") from raised
        error = raised
    try:
        draft, drafted = attempt(private.draft_export)
    except Exception as raised:
        if error is None:
            capture.not_checked.append(NotChecked("fake kernels", failures.summary(raised)))
    else:
        capture.failures = [failures.from_draft(failure, draft) for failure in drafted]
        capture.program = draft if drafted or error else capture.program
    if error is not None:
        _explain(capture, error)
    if capture.program is not None:
        _validate(capture)
    return capture


def _explain(capture: Capture, error: Exception) -> None:
    direct = failures.from_error(error)
    capture.fixes = failures.suggested_fixes(error) if direct.code == failures.GUARD_ADDED else None
    if not capture.failures or (capture.fixes and not _guards(capture)):
        capture.failures.append(direct)
    for found in _guards(capture) if capture.fixes else ():
        advice = found.details.pop("next")
        found.details.update(fix=fixes_text(capture.fixes or ""), next=advice)


def _guards(capture: Capture) -> list[Finding]:
    return [found for found in capture.failures if found.code == failures.GUARD_ADDED]


def _validate(capture: Capture) -> None:
    try:
        capture.program.validate()
        capture.program.graph.lint()
        capture.function = capture.program.module()
    except Exception as error:
        capture.failures.append(failures.invalid_graph(error))


def fixes_text(fixes: str) -> str:
    return "; ".join(line.strip() for line in fixes.splitlines()[1:] if line.strip())


def fixed_sizes(fixes: str) -> list[tuple[str, str]]:
    """The dimensions that a suggestion turns into constants."""
    return re.findall(r"^\s*(\w+) = (\d+)\s*$", fixes, re.MULTILINE)


def refined_shapes(fixes: str, shapes: Any) -> Any:
    """None where torch cannot apply its own suggestion."""
    try:
        return refine_dynamic_shapes_from_suggested_fixes(fixes, shapes)
    except Exception:
        return None


def compile_with(subject: Subject, backend: str | private.Backend) -> Capture:
    """Counts the graphs that run, since torch.compile may quietly run none."""
    compiler = private.find_backend(backend)
    name = backend if isinstance(backend, str) else getattr(backend, "__name__", "a backend")
    capture = Capture(f"compiled with {name}", compiles=True)

    def counting(graph: torch.fx.GraphModule, inputs: Any) -> Callable[..., Any]:
        compiled = compiler(graph, inputs)

        def run(*arguments: Any) -> Any:
            capture.graph_runs += 1
            return compiled(*arguments)

        return run

    capture.program = capture.function = torch.compile(subject.model, backend=counting)
    return capture
