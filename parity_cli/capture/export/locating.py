"""Finding the operator behind a numerical mismatch, by op traces of both runs."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from parity_cli.api.commands import COMMANDS
from parity_cli.capture.export.subject import Case, Subject
from parity_cli.capture.ops.tracer import record_ops
from parity_cli.model.exhibits import OperatorContext
from parity_cli.model.finding import Finding
from parity_cli.model.verdict import Verdict


def first_differing_operator(
    subject: Subject,
    captured: Callable[..., Any],
    case: Case,
    *,
    rtol: float,
    same_operators: bool,
) -> tuple[Finding, list[OperatorContext]] | None:
    """`same_operators`: a faithful capture would run just the operators that eager does."""
    with tempfile.TemporaryDirectory() as folder:
        traces = []
        for side, function in (("eager", subject.model), ("captured", captured)):
            with subject.undisturbed(), record_ops(Path(folder, side), subject.model) as tracer:
                subject.run(function, case)
            traces.append(tracer.path)
        for allow_structure in (True, False) if same_operators else (True,):
            policy = {"ops": {"ignore_views": True, "allow_structure": allow_structure}}
            result = COMMANDS["ops"](traces[0], traces[1], policy=policy, rtol=rtol).check("ops")
            if any("inductor" in item.name for item in result.not_checked):
                return None  # a fused kernel is all that could be named
            if result.verdict is Verdict.FAIL:
                return result.findings[0], result.operators[:1]
    return None
