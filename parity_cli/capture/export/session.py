"""Running eager and the captured model on each case, and gathering the findings."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import structs

from parity_cli.capture.export import failures, judging, private
from parity_cli.capture.export.capturing import Capture
from parity_cli.capture.export.sizes import Dimension
from parity_cli.capture.export.subject import Case, Subject
from parity_cli.model.exhibits import OperatorContext
from parity_cli.model.finding import Finding, blocked, fail
from parity_cli.model.names import GRAD
from parity_cli.model.report import CheckResult, Divergence, NotChecked, conclude
from parity_cli.model.verdict import Verdict
from parity_cli.model.wording import count, some
from parity_cli.terms.options import Options
from parity_cli.terms.terms import Terms

Results = tuple[dict[str, Any], set[str]]


@dataclass
class Session:
    subject: Subject
    terms: Terms
    options: Options
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    not_checked: list[NotChecked] = field(default_factory=list)
    divergence: Divergence | None = None
    _results: list[CheckResult] = field(default_factory=list)
    _operators: list[OperatorContext] = field(default_factory=list)

    def eager(self, case: Case) -> Results | Exception:
        return self._attempt(self.subject.model, case)

    def block_on_eager(self, error: Exception) -> None:
        self.findings.append(
            blocked(
                "eager_failed",
                f"the model fails without being captured: {failures.summary(error)}",
                "make the model run on its example inputs",
                **failures.located(failures.error_source(error)),
            )
        )

    def check_example(self, capture: Capture, example: Case, eager: Results) -> Case | None:
        """The case that other sizes derive from. None if the captured model does not run."""
        if error := self._compare(capture, example, eager):
            self.findings.append(_did_not_run(capture, error, "the example inputs"))
            return None
        if not capture.compiles:
            return example
        training = replace(example, label="the example inputs with gradients", gradients=True)
        expected = self.eager(training)
        if isinstance(expected, Exception):
            reason = f"eager raises {failures.summary(expected)}"
            message = f"gradients cannot be compared: {reason}"
            self.findings.append(blocked("eager_failed", message, "make the backward pass run"))
            return example
        if not any(name.startswith(GRAD) for name in expected[0]):
            self.not_checked.append(NotChecked("gradients", "no output is differentiable"))
            return example
        if error := self._compare(capture, training, expected):
            self.findings.append(_did_not_run(capture, error, training.label))
            return example
        return training

    def check_dimension(self, capture: Capture, example: Case, dimension: Dimension) -> None:
        tried = []
        cases = {size: dimension.resized(example, size) for size in dimension.other_sizes()}
        weights_and_inputs = *self.subject.model.parameters(), *example.tensors().values()
        if far := dimension.far_size(sum(tensor.numel() for tensor in weights_and_inputs)):
            # Gradients are sums over the dimension, whose rounding would outgrow the limit.
            cases[far] = replace(dimension.resized(example, far), gradients=False)
        for size, case in cases.items():
            expected = self.eager(case)
            if isinstance(expected, Exception):
                self._skip(case, f"eager raises {failures.summary(expected)}")
            elif (error := self._compare(capture, case, expected)) is None:
                tried.append(size)
            elif not capture.compiles and (capture.failures or not dimension.declared or size == 1):
                # It was captured under assumptions, or for a range that torch chose.
                self._skip(case, "the exported program refuses it")
            else:
                self.findings.append(_did_not_run(capture, error, case.label))
                return
        if tried:
            self.notes.append(
                f"{dimension.name} is {dimension.size}; also ran {some(sorted(tried), len(tried))}"
            )
        elif dimension.declared and dimension.other_sizes() and not capture.failures:
            message = f"eager runs at no other size of {dimension.name} than {dimension.size}"
            next_step = "declare the sizes that the model takes, such as 4 * Dim('n')"
            self.findings.append(blocked("sizes_untested", message, next_step, name=dimension.name))

    def result(self) -> CheckResult:
        results = self._results
        numeric = [f for result in results for f in result.findings if f.code != "nothing_compared"]
        findings = [*self.findings, *numeric]
        if not findings and not any(result.compared for result in results):
            next_step = "return the model's results as tensors, and check --ignore and --expect"
            findings = [blocked("nothing_compared", "nothing was compared", next_step)]
        # In the order found, which is the order in which to fix them.
        ordered = sorted(findings, key=lambda found: -found.verdict.severity)
        result = conclude(
            judging.CHECK,
            findings,
            compared=sum(result.compared for result in results),
            unlisted=sum(result.findings_total - len(result.findings) for result in results),
            unit="results",
            limits=list(dict.fromkeys(limit for result in results for limit in result.limits)),
            notes=list(dict.fromkeys([*self.notes, *(n for r in results for n in r.notes)])),
            not_checked=[*self.not_checked, *(item for r in results[:1] for item in r.not_checked)],
            tensors=[row for result in results for row in result.tensors],
            operators=self._operators,
        )
        return structs.replace(result, findings=ordered[: len(result.findings)] or result.findings)

    def _skip(self, case: Case, reason: str) -> None:
        self.not_checked.append(NotChecked(case.label, reason))

    def _attempt(self, function: Any, case: Case) -> Results | Exception:
        try:
            with self.subject.undisturbed(), private.quietly():
                return self.subject.run(function, case)
        except Exception as error:
            return error

    def _compare(self, capture: Capture, case: Case, eager: Results) -> Exception | None:
        """Returns what the captured model raised, if it did."""
        runs_before = capture.graph_runs
        captured = self._attempt(capture.function, case)
        if isinstance(captured, Exception):
            return captured
        graphs = capture.graph_runs - runs_before
        if capture.compiles and not graphs:
            message = f"torch.compile ran no graph for {case.label or 'the example inputs'}"
            next_step = "check for torch.compiler.disable and TORCHDYNAMO_DISABLE"
            self.findings.append(blocked("not_compiled", message, next_step))
            return None
        if graphs > 1:
            self.notes.append(f"graph breaks split a call into {count(graphs, 'graph')}")
        untouched = eager[1] & captured[1]
        ours, theirs = (
            {name: value for name, value in side.items() if name not in untouched}
            for side in (eager[0], captured[0])
        )
        if ours or theirs:
            result = judging.judge(ours, theirs, case.label, self.terms, self.options)
            if result.verdict is Verdict.FAIL and self.divergence is None:
                result = self._located(result, capture, case, ours)
            self._results.append(result)
        return None

    def _located(
        self, result: CheckResult, capture: Capture, case: Case, eager: dict[str, Any]
    ) -> CheckResult:
        from parity_cli.capture.export.locating import first_differing_operator

        findings = sorted(result.findings, key=lambda f: (-f.verdict.severity, f.moment))
        first = place = findings[0]
        rtol = self.options.rtol
        if rtol is None:
            dtype = getattr(eager.get(first.name or ""), "dtype", None)
            rtol = (judging.relative_bound(dtype) or 0.0) / 10  # in L2, which averages errors
        located = None
        assert capture.function is not None
        # The mismatch stands whether or not the model can be traced.
        with suppress(Exception), private.quietly():
            located = first_differing_operator(
                self.subject, capture.function, case, rtol=rtol, same_operators=not capture.compiles
            )
        if located:
            place, self._operators = located
            # Eager knows the innermost line. A graph only knows lines of `forward` methods.
            source = failures.located(
                place.data.get("baseline_source", place.details.get("source"))
            )
            source["details"] = {"cause": place.message, **source["details"], **first.details}
            findings[0] = structs.replace(
                first,
                message=f"{first.message}; the runs first part at {place.name}",
                data={
                    **first.data,
                    "operator": place.data["operator"],
                    "module": place.data["module"],
                },
                **source,
            )
        self.divergence = Divergence(
            stage=place.stage, name=place.name, check=judging.CHECK, message=place.message
        )
        return structs.replace(result, findings=findings)


def _did_not_run(capture: Capture, error: Exception, inputs: str) -> Finding:
    if "InvalidCxxCompiler" in f"{type(error).__name__} {error}":
        message = "the backend needs a C++ compiler, and found none"
        return blocked("no_compiler", message, "install one, or use --compile aot_eager")
    cause = getattr(error, "inner_exception", None)
    if isinstance(cause, Exception):
        message = f"the backend fails on {inputs}: {failures.summary(cause)}"
        return fail("backend_error", message, **failures.located(failures.error_source(cause)))
    return failures.from_error(error, f"on {inputs}, the {capture.label.split()[0]} model")
