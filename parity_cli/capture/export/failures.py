"""Failures to capture a model, as findings of four kinds."""

import linecache
import re
import traceback
from collections.abc import Sequence
from typing import Any

from parity_cli.capture.export.private import DraftFailure
from parity_cli.capture.ops.sites import is_user_file, source_line, user_line
from parity_cli.model.errors import UsageError, suggest
from parity_cli.model.finding import Finding, fail
from parity_cli.terms.rules import matches

MISSING_KERNEL = "missing_fake_kernel"
DATA_DEPENDENT = "data_dependent_error"
GUARD_ADDED = "guard_added"
MISMATCHED_KERNEL = "mismatched_fake_kernel"
_NEXT = {
    MISSING_KERNEL: "register one with torch.library.register_fake",
    DATA_DEPENDENT: "use torch.cond or torch.where, or state the assumption with torch._check",
    GUARD_ADDED: "change the model or the dynamic shapes; --apply-fixes tries torch's suggestion",
    MISMATCHED_KERNEL: "make the fake kernel give the real one's shapes, dtypes and aliasing",
}
_FIXES = "Suggested fixes:"


def located(source: str | None) -> dict[str, Any]:
    """The fields of a finding at `file:line`, with that line's text."""
    if source is None:
        return {"details": {}}
    file, _, line = source.rpartition(":")
    text = linecache.getline(file, int(line)).strip()
    return {"file": file, "line": int(line), "details": {"source": f"{source}  {text}".strip()}}


def _failure(kind: str, message: str, source: str | None, **fields: Any) -> Finding:
    found = fail(kind, message, **located(source), **fields)
    found.details["next"] = _NEXT[kind]
    return found


def summary(error: BaseException) -> str:
    first_line = next(filter(None, str(error).splitlines()), "")
    return f"{type(error).__name__}: {first_line[:400]}"


def error_source(error: BaseException) -> str | None:
    """Dynamo puts the user's stack in its message. Other errors pass through the user's code."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_user_file(f.filename)]
    quoted = user_line(str(error).partition("from user code")[2])
    return quoted or (source_line(frames[-1].filename, frames[-1].lineno or 0) if frames else None)


def suggested_fixes(error: Exception | None) -> str | None:
    """torch's suggestions for the dynamic shapes, without the advice that follows them."""
    _, marker, rest = str(error).partition(_FIXES)
    return marker + re.split(r"\n\s*\n", rest)[0] if marker else None


def from_error(error: Exception, doing: str = "capturing") -> Finding:
    text = f"{type(error).__name__} {error}"
    kind = DATA_DEPENDENT  # whatever else stops a trace needs the tensors' real values
    if re.search(r"no fake impl|UnsupportedOperator|Meta kernel|fake kernel", text):
        kind = MISSING_KERNEL
    elif re.search(r"Constraints violated|ConstraintViolation|Guard failed", text):
        kind = GUARD_ADDED
    found = _failure(kind, f"{doing} raised {summary(error)}", error_source(error))
    if kind == DATA_DEPENDENT and not re.search(r"data.?dependent", text, re.IGNORECASE):
        found.details["next"] = "write this with torch operators, or wrap it in a custom operator"
    return found


def invalid_graph(error: Exception) -> Finding:
    return _failure(MISMATCHED_KERNEL, f"the captured graph is not valid: {summary(error)}", None)


def from_draft(failure: DraftFailure, program: Any) -> Finding:
    data = failure.data
    frames = [source_line(*frame) for frame in failure.stack if is_user_file(frame[0])]
    source = frames[-1] if frames else None
    if failure.kind in (MISSING_KERNEL, MISMATCHED_KERNEL):
        operator = str(data["op"])
        calls = (node for node in program.graph.nodes if operator in node.format_node())
        source = next(filter(None, (user_line(n.meta.get("stack_trace")) for n in calls)), None)
        problem = "has no fake kernel"
        if failure.kind == MISMATCHED_KERNEL:
            problem = f"has a fake kernel that disagrees with the real one: {data['reason']}"
        return _failure(failure.kind, f"{operator} {problem}", source, name=operator)
    if failure.kind == GUARD_ADDED:
        message = f"the graph holds only where {_in_input_names(data)}"
    else:
        message = f"the code depends on a tensor's values: {data['expr']} was {data['result']}"
    return _failure(failure.kind, message, source, data={"expression": str(data["expr"])})


def _in_input_names(guard: dict[str, Any]) -> str:
    """`x.size()[0] <= 16` for torch's `s77 <= 16`."""
    sources = {str(symbol): str(source) for symbol, source in guard["symbol_to_sources"].items()}
    text = re.sub(r"\w+", lambda word: sources.get(word[0], word[0]), str(guard["expr"]))
    return re.sub(r"\bL\['(\w+)'\]", r"\1", text)


class Expectations:
    """Failures that the user accepts: `KIND`, or `KIND:GLOB` on the operator or `file:line`."""

    def __init__(self, declared: str | Sequence[str]) -> None:
        self._declared = [declared] if isinstance(declared, str) else list(declared)
        self._met: set[str] = set()
        for item in self._declared:
            if (kind := item.partition(":")[0].lower()) not in _NEXT:
                raise UsageError(f"--expect does not know {kind!r}. {suggest(kind, _NEXT)}")

    def accepts(self, found: Finding) -> bool:
        places = found.name or "", f"{found.file}:{found.line}"
        met = set()
        for item in self._declared:
            kind, _, glob = item.partition(":")
            if kind.lower() == found.code and any(matches(at, glob or "*") for at in places):
                met.add(item)
        self._met |= met
        return bool(met)

    def unmet(self) -> list[str]:
        return [item for item in self._declared if item not in self._met]
